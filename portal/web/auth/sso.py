"""Signing staff in through the OpenID provider, or by a rescue link when it is down."""

from dataclasses import dataclass

from flask import Blueprint, Response, render_template, request, session, url_for

from engine.errors import NotFound
from portal.accounts import links, oidc, sso
from portal.actions import sso as sso_actions
from portal.context import absolute, runtime
from portal.settings import OidcSettings
from portal.web import access
from portal.web.access import across_tenants, form_of, go, see
from portal.web.auth.auth import dead_link, go_on, onward, stranger

blueprint = Blueprint("sso", __name__, url_prefix="/login")
blueprint.register_error_handler(links.DeadLink, dead_link)

_ONWARD = "sso_onward"


@dataclass(frozen=True, slots=True)
class Standing:
    offered: bool
    required: bool


@blueprint.app_template_global()
def single_sign_on() -> Standing:
    with across_tenants(read_only=True) as tx:
        return Standing(runtime().settings.oidc is not None, sso.required(tx))


def _settings() -> OidcSettings:
    if (settings := runtime().settings.oidc) is None:
        raise NotFound("single sign-on is not set up here")
    return settings


@blueprint.get("/sso")
@form_of("auth.login")
def begin() -> Response:
    settings = _settings()
    sso_actions.count_attempt(stranger())
    # The cookie has room for 4,000 bytes.
    session[_ONWARD] = target if (target := onward()) and len(target) < 1000 else None
    return go(oidc.begin(settings, absolute(url_for("sso.finish"))))


@blueprint.get("/sso/callback")
@form_of("auth.login")
def finish() -> Response:
    settings = _settings()
    if _ONWARD not in session and access.anyone():
        # A reload, or the back button, after the sign-in succeeded.
        return see("auth.home")
    visitor = sso_actions.sign_in(stranger(), lambda: oidc.finish(settings, request.args))
    return go_on(visitor, session.get(_ONWARD))


@blueprint.get("/rescue/<token>")
def rescue(token: str) -> str:
    with across_tenants(read_only=True) as tx:
        link = links.read(tx, "rescue", token, use=False)
    return render_template("auth/rescue.html", email=link.email)


@blueprint.post("/rescue/<token>")
@form_of("sso.rescue")
def use_rescue(token: str) -> Response:
    return go_on(sso_actions.with_rescue_link(stranger(), token))
