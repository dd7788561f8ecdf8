"""A person's own password and two-step sign-in."""

import pyotp
import segno
from flask import Blueprint, Response, make_response, render_template, request
from markupsafe import Markup

from engine.errors import Conflict, Invalid
from portal.accounts import sessions, throttle, two_factor, users
from portal.accounts.sessions import Visitor
from portal.api.problems import Forbidden
from portal.context import runtime
from portal.web import access
from portal.web.access import across_tenants, field, form_of
from portal.web.auth.auth import enter
from portal.web.formats import brand

blueprint = Blueprint("account", __name__, url_prefix="/account")


def _me() -> tuple[Visitor, users.User]:
    who = access.visitor(enrolling=True)
    if who.user_id is None:
        raise Forbidden("a portal link has no account of its own")
    with across_tenants(read_only=True) as tx:
        return who, users.get(tx, who.user_id)


def _confirm(user: users.User) -> None:
    limits = {f"confirmations of {user.id}": 8}
    throttle.attempt(runtime().portal, limits)
    if not users.password_matches(user, request.form.get("current", "")):
        raise Invalid("that is not your current password", "current")
    with across_tenants() as tx:
        throttle.forgive(tx, limits)


@blueprint.get("")
def page() -> str:
    who, user = _me()
    secret = qr = None
    if not who.has_totp:
        with across_tenants() as tx:
            secret = two_factor.offer(tx, who.token)
        uri = pyotp.TOTP(secret).provisioning_uri(user.email, issuer_name=brand().name[:40])
        qr = Markup(segno.make(uri).svg_inline(omitsize=True, light="#fff", border=3))
    return render_template("account.html", secret=secret, qr=qr, codes=None)


@blueprint.post("/password")
@form_of("account.page")
def change_password() -> str:
    _, user = _me()
    _confirm(user)
    password_hash = users.hash_password(request.form.get("password", ""))
    with across_tenants() as tx:
        users.set_password(tx, user, password_hash)
        access.record(tx, "password changed")
        enter(tx, sessions.start(tx, user_id=user.id))
    return "Your password is changed, and your other sessions have ended."


@blueprint.post("/two-step")
@form_of("account.page")
def enable_two_step() -> Response:
    who, user = _me()
    if who.has_totp:
        raise Conflict("two-step sign-in is already on")
    with across_tenants() as tx:
        if (codes := two_factor.enrol(tx, user.id, who.token, field("code"))) is None:
            raise Invalid("that code is wrong; check the time on your device", "code")
        access.record(tx, "two-step sign-in turned on")
    return make_response(render_template("account.html", secret=None, qr=None, codes=codes))


@blueprint.post("/two-step/remove")
@form_of("account.page")
def disable_two_step() -> str:
    _, user = _me()
    _confirm(user)
    with across_tenants() as tx:
        two_factor.remove(tx, user.id)
        access.record(tx, "two-step sign-in turned off")
    return "Two-step sign-in is off."
