"""A person's own password and two-step sign-in."""

import pyotp
import segno
from flask import Blueprint, Response, make_response, render_template, request
from markupsafe import Markup

from portal.accounts import two_factor, users
from portal.accounts.models import User
from portal.accounts.sessions import Visitor
from portal.actions import account
from portal.api.problems import Forbidden
from portal.context import runtime
from portal.web import access
from portal.web.access import across_tenants, actor, field, form_of
from portal.web.auth.auth import enter
from portal.web.formats import brand

blueprint = Blueprint("account", __name__, url_prefix="/account")


def _me() -> tuple[Visitor, User]:
    who = access.visitor(enrolling=True)
    if who.user_id is None:
        raise Forbidden("a portal link has no account of its own")
    with across_tenants(read_only=True) as tx:
        return who, users.get(tx, who.user_id)


def _current() -> str:
    return request.form.get("current", "")


def _show(codes: list[str]) -> Response:
    return make_response(render_template("account.html", secret=None, qr=None, codes=codes))


@blueprint.get("")
def page() -> str:
    who, user = _me()
    secret = qr = None
    if user.password_hash is None:
        return render_template("account.html", passwordless=True)
    if not who.has_totp:
        with across_tenants() as tx:
            secret = two_factor.offer(tx, runtime().vault, who.token)
        uri = pyotp.TOTP(secret).provisioning_uri(user.email, issuer_name=brand().name[:40])
        qr = Markup(segno.make(uri).svg_inline(omitsize=True, light="#fff", border=3))
    left = len(user.recovery_digests)
    return render_template("account.html", secret=secret, qr=qr, codes=None, codes_left=left)


@blueprint.post("/password")
@form_of("account.page")
def change_password() -> str:
    (who, user), new = _me(), request.form.get("password", "")
    enter(account.change_password(actor(), user, _current(), new, who.method))
    return "Your password is changed, and your other sessions have ended."


@blueprint.post("/two-step")
@form_of("account.page")
def enable_two_step() -> Response:
    who, user = _me()
    return _show(account.enable_two_step(actor(), user, _current(), who.token, field("code")))


@blueprint.post("/two-step/recovery-codes")
@form_of("account.page")
def renew_recovery_codes() -> Response:
    _, user = _me()
    return _show(account.renew_recovery_codes(actor(), user, _current()))


@blueprint.post("/two-step/remove")
@form_of("account.page")
def disable_two_step() -> str:
    _, user = _me()
    account.disable_two_step(actor(), user, _current())
    return "Two-step sign-in is off."
