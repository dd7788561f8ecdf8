"""Signing in and out, password resets, invitations and portal links."""

import re

from flask import (
    Blueprint,
    Response,
    flash,
    make_response,
    render_template,
    request,
    session,
    url_for,
)
from flask.typing import ResponseReturnValue
from flask_login import login_user

from engine.errors import NotFound
from engine.tenants import tenants
from portal.accounts import links, users
from portal.accounts.sessions import Visitor
from portal.actions import people
from portal.actions import sign_in as sign_in_actions
from portal.actions.actor import Actor
from portal.context import absolute, runtime
from portal.notifications import outbox
from portal.support import first_steps
from portal.web import access
from portal.web.access import across_tenants, field, form_of, go, see

blueprint = Blueprint("auth", __name__)


def stranger(name: str = "unknown address") -> Actor:
    return Actor(runtime(), name, request.remote_addr)


def enter(visitor: Visitor) -> None:
    """Whatever session the browser had ends, so none can be planted beforehand."""
    if previous := session.get("_user_id"):
        sign_in_actions.sign_out(stranger(), previous)
    session.clear()
    login_user(visitor)


def go_on(visitor: Visitor, target: str | None = None) -> Response:
    enter(visitor)
    target = target or onward()
    if visitor.awaits_code:
        return see("auth.code", next=target)
    return go(target or url_for("auth.home"))


def _password() -> str:
    return request.form.get("password", "")


@blueprint.errorhandler(links.DeadLink)
def dead_link(error: links.DeadLink) -> Response:
    return make_response(render_template("auth/dead_link.html", link=error), 404)


def onward() -> str | None:
    """Where the visitor was going, if that is on this site."""
    target = request.args.get("next", "")
    return target if re.fullmatch(r"/(?![/\\])[!-~]*", target) else None


@blueprint.get("/")
def home() -> ResponseReturnValue:
    who = access.visitor()
    if who.staff_role:
        return see("staff.home")
    with across_tenants(read_only=True) as tx:
        mine = list(tenants.by_keys(tx, who.roles).values())
    if len(mine) == 1:
        return see("overview.page", tenant=mine[0].id)
    return render_template("auth/choose.html", tenants=mine, roles=who.roles)


@blueprint.get("/login")
def login() -> str:
    with across_tenants(read_only=True) as tx:
        return render_template("auth/login.html", has_operator=first_steps.has_operator(tx))


@blueprint.post("/login")
@form_of("auth.login")
def sign_in() -> Response:
    return go_on(sign_in_actions.with_password(stranger(), field("email"), _password()))


@blueprint.get("/login/code")
def code() -> ResponseReturnValue:
    who = access.anyone()
    return render_template("auth/code.html") if who and who.awaits_code else see("auth.home")


@blueprint.post("/login/code")
@form_of("auth.code")
def check_code() -> Response:
    who = access.anyone()
    if who is None or who.user_id is None or not who.awaits_code:
        return see("auth.home")
    return go_on(
        sign_in_actions.with_code(stranger(who.actor), who.user_id, who.method, field("code"))
    )


@blueprint.post("/logout")
def logout() -> Response:
    if who := access.anyone():
        sign_in_actions.sign_out(stranger(who.actor), who.token)
    session.clear()
    return see("auth.login")


@blueprint.get("/link/<token>")
def portal_link(token: str) -> Response:
    if request.method == "HEAD":
        # A link checker, not the customer. It must not use the link up.
        return see("auth.home")
    visitor, tenant = sign_in_actions.with_portal_link(stranger(), token)
    enter(visitor)
    return see("overview.page", tenant=tenant.id)


@blueprint.get("/forgot")
def forgot() -> str:
    return render_template("auth/forgot.html")


@blueprint.post("/forgot")
@form_of("auth.forgot")
def send_reset() -> str:
    sign_in_actions.send_reset_link(
        stranger(), field("email"), lambda token: absolute(url_for("auth.reset", token=token))
    )
    return "If that address has an account, a link is on its way to it."


@blueprint.get("/reset/<token>")
def reset(token: str) -> str:
    with across_tenants(read_only=True) as tx:
        link = links.read(tx, "reset", token, use=False)
    return render_template("auth/reset.html", email=link.email)


@blueprint.post("/reset/<token>")
@form_of("auth.reset")
def set_password(token: str) -> Response:
    response = go_on(sign_in_actions.with_reset_link(stranger(), token, _password()))
    flash("Your password is changed.")
    return response


@blueprint.get("/invitation/<token>")
def invitation(token: str) -> str:
    with across_tenants(read_only=True) as tx:
        link = links.read(tx, "invitation", token, use=False)
        known = users.find(tx, link.email or "") is not None
        team = tenants.by_key(tx, link.tenant_key).name if link.tenant_key else None
    return render_template("auth/invitation.html", link=link, known=known, team=team)


@blueprint.post("/invitation/<token>")
@form_of("auth.invitation")
def accept(token: str) -> Response:
    joined = people.accept(stranger(), token, _password())
    if joined.new_account:
        enter(sign_in_actions.as_new_user(stranger(), joined.user))
    news, who = (
        f"{joined.user.email} has joined {people.team_name(joined.tenant)}.",
        access.anyone(),
    )
    if who is None:
        flash(f"{news} Sign in with that account's password.")
        return see("auth.login")
    if who.user_id != joined.user.id:
        news += f" You are still signed in as {who.email or 'a guest'}; sign out to switch."
    flash(news)
    if joined.tenant and who.user_id == joined.user.id:
        return see("overview.page", tenant=joined.tenant.id)
    return see("auth.home")


@blueprint.get("/mailbox")
def mailbox() -> str:
    if not runtime().deployment.sandbox:
        raise NotFound("there is nothing at this address")
    with across_tenants(read_only=True) as tx:
        mail = outbox.page(tx, access.window(), "email")
    bodies = {message.id: outbox.body_of(runtime().vault, message) for message in mail.rows}
    return render_template("auth/mailbox.html", page=mail, bodies=bodies)
