"""Signing in and out, password resets, invitations and portal links."""

import re

from flask import Blueprint, Response, flash, render_template, request, session, url_for
from flask.typing import ResponseReturnValue
from flask_login import login_user

from engine.core.database import Tx
from engine.errors import NotFound, Problem
from engine.tenants import tenants
from portal.accounts import audit_log, links, sessions, throttle, two_factor, users
from portal.accounts.sessions import Visitor
from portal.context import absolute, runtime
from portal.notifications import outbox
from portal.web import access
from portal.web.access import across_tenants, field, form_of, go, see
from portal.web.formats import brand

blueprint = Blueprint("auth", __name__)


class WrongCredentials(Problem):
    code = "unauthorized"


def _note(tx: Tx, actor: str, action: str, tenant: int | None = None, detail: str = "") -> None:
    audit_log.record(tx, actor, action, tenant, detail, request.remote_addr)


def enter(tx: Tx, visitor: Visitor) -> None:
    """Whatever session the browser had ends, so none can be planted beforehand."""
    if previous := session.get("_user_id"):
        sessions.end(tx, previous)
    session.clear()
    login_user(visitor)


def _onward() -> str | None:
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
    return render_template("auth/login.html")


@blueprint.post("/login")
@form_of("auth.login")
def sign_in() -> Response:
    email, address = field("email").lower()[:255], request.remote_addr
    limits = {
        f"login {address} {email}": 8,
        f"logins from {address}": 100,
        f"logins as {email}": 50,
    }
    throttle.attempt(runtime().portal, limits)
    with across_tenants(read_only=True) as tx:
        user = users.find(tx, email)
    matches = users.password_matches(user, request.form.get("password", ""))
    with across_tenants() as tx:
        # The password may have been changed while it was being checked.
        same = "SELECT 1 FROM users WHERE id = %s AND password_hash = %s FOR SHARE"
        if user and matches and tx.plain.value(same, [user.id, user.password_hash]):
            throttle.forgive(tx, limits)
            enter(tx, sessions.start(tx, user_id=user.id, awaits_code=bool(user.totp_secret)))
            if user.totp_secret:
                return see("auth.code", next=_onward())
            _note(tx, user.email, "signed in")
            return go(_onward() or url_for("auth.home"))
        # What was typed for an unknown address may well be a password.
        _note(tx, user.email if user else "unknown address", "sign-in failed")
    raise WrongCredentials("that email and password do not match")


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
    limits = {f"codes of {who.user_id}": 6}
    throttle.attempt(runtime().portal, limits)
    with across_tenants() as tx:
        if two_factor.accept(tx, who.user_id, field("code")):
            throttle.forgive(tx, limits)
            enter(tx, sessions.start(tx, user_id=who.user_id))
            _note(tx, who.actor, "signed in", detail="with a code")
            return go(_onward() or url_for("auth.home"))
        _note(tx, who.actor, "sign-in failed", detail="wrong code")
    raise WrongCredentials("that code is wrong, or has been used", "code")


@blueprint.post("/logout")
def logout() -> Response:
    if who := access.anyone():
        with across_tenants() as tx:
            sessions.end(tx, who.token)
    session.clear()
    return see("auth.login")


@blueprint.get("/link/<token>")
def portal_link(token: str) -> Response:
    with across_tenants() as tx:
        # A HEAD is a link checker, not the customer, and must not use the link up.
        link = links.read(tx, "portal", token, use=request.method == "GET")
        if request.method == "GET":
            enter(tx, sessions.start(tx, tenant=link.tenant, role=link.role))
            _note(tx, "portal link", "signed in", link.tenant, link.role or "")
        return see("overview.page", tenant=tenants.by_key(tx, link.tenant or 0).id)


@blueprint.get("/forgot")
def forgot() -> str:
    return render_template("auth/forgot.html")


@blueprint.post("/forgot")
@form_of("auth.forgot")
def send_reset() -> str:
    email = tenants.clean_email(field("email"))
    throttle.attempt(
        runtime().portal, {f"resets from {request.remote_addr}": 20, f"reset {email}": 3}
    )
    name = brand().name
    with across_tenants() as tx:
        if user := users.find(tx, email):
            token, _ = links.create(tx, "reset", email=user.email)
            url = absolute(url_for("auth.reset", token=token))
            body = (
                f"Choose a new password here, within an hour:\n\n{url}"
                "\n\nIf you did not ask for this, nothing has changed.\n"
            )
            outbox.queue(tx, "email", user.email, f"Reset your {name} password", body)
    return "If that address has an account, a link is on its way to it."


@blueprint.get("/reset/<token>")
def reset(token: str) -> str:
    with across_tenants(read_only=True) as tx:
        link = links.read(tx, "reset", token, use=False)
    return render_template("auth/reset.html", email=link.email)


@blueprint.post("/reset/<token>")
@form_of("auth.reset")
def set_password(token: str) -> Response:
    with across_tenants() as tx:
        user = users.find(tx, links.read(tx, "reset", token, use=True).email or "")
        if user is None:
            raise NotFound("this account no longer exists")
        users.set_password(tx, user, users.hash_password(request.form.get("password", "")))
        _note(tx, user.email, "password reset")
    flash("Your password is changed. Sign in with it.")
    return see("auth.login")


@blueprint.get("/invitation/<token>")
def invitation(token: str) -> str:
    with across_tenants(read_only=True) as tx:
        link = links.read(tx, "invitation", token, use=False)
        known = users.find(tx, link.email or "") is not None
        team = tenants.by_key(tx, link.tenant).name if link.tenant else None
    return render_template("auth/invitation.html", link=link, known=known, team=team)


@blueprint.post("/invitation/<token>")
@form_of("auth.invitation")
def accept(token: str) -> Response:
    with across_tenants() as tx:
        link = links.read(tx, "invitation", token, use=True)
        email, role = link.email or "", link.role or ""
        known = users.find(tx, email)
        user = known or users.create(
            tx, email, users.hash_password(request.form.get("password", ""))
        )
        if user.id not in users.roster(tx, link.tenant):
            users.grant(tx, user, role, link.tenant)
        _note(tx, email, "invitation accepted", link.tenant, role)
        # The link proves an address. It never stands in for an existing account's password.
        if known is None:
            enter(tx, sessions.start(tx, user_id=user.id))
    flash("You have joined.")
    return see("auth.home")


@blueprint.get("/mailbox")
def mailbox() -> str:
    if not runtime().deployment.sandbox:
        raise NotFound("there is nothing at this address")
    with across_tenants(read_only=True) as tx:
        mail = tx.plain.select(outbox.Message, "WHERE channel = 'email' ORDER BY id DESC LIMIT 50")
    return render_template("auth/mailbox.html", mail=mail)
