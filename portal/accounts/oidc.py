"""The exchange with the OpenID provider: the authorization code flow, with PKCE.

Authlib keeps the state and the nonce in the session cookie, and checks them, the signature, the
issuer, the audience and the expiry.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import requests
lazy from authlib.common.errors import AuthlibBaseError
lazy from authlib.integrations.base_client import MismatchingStateError
lazy from authlib.integrations.flask_client import FlaskIntegration, FlaskOAuth2App
lazy from joserfc.errors import JoseError

from engine.core import waiting
from engine.errors import Problem
from portal.accounts.sso import Identity
from portal.settings import OidcSettings

_TIMEOUT_SECONDS = 10


class SsoRefused(Problem):
    code = "unauthorized"


@contextmanager
def _provider(settings: OidcSettings) -> Iterator[FlaskOAuth2App]:
    """Nothing is cached. Sign-ins are rare, and a key that the provider withdraws ends at once."""
    client = FlaskOAuth2App(
        FlaskIntegration("sso"),
        client_id=settings.client_id,
        client_secret=settings.client_secret,
        server_metadata_url=f"{settings.issuer.rstrip('/')}/.well-known/openid-configuration",
        client_kwargs={
            "scope": "openid email",
            "code_challenge_method": "S256",
            "default_timeout": _TIMEOUT_SECONDS,
        },
    )
    try:
        with waiting.aside():
            yield client
    except MismatchingStateError:
        raise SsoRefused(
            "this sign-in has expired, was already used, or began in another browser; start again"
        ) from None
    except (AuthlibBaseError, JoseError) as error:
        raise SsoRefused(f"single sign-on failed ({str(error)[:300]})") from None
    except requests.RequestException as error:
        raise SsoRefused(
            f"the sign-in provider did not answer properly ({type(error).__name__}); try again"
        ) from None


def check(settings: OidcSettings) -> None:
    """Fetch what the provider publishes about itself, as each sign-in does."""
    with _provider(settings) as client:
        client.fetch_jwk_set()


def begin(settings: OidcSettings, return_url: str) -> str:
    """Where to send the browser."""
    with _provider(settings) as client:
        return str(client.authorize_redirect(return_url).location)


def finish(settings: OidcSettings, answer: Mapping[str, str]) -> Identity:
    """`answer` is the query with which the browser came back."""
    # Anyone can write that query, so none of its words are shown.
    if answer.get("error") == "access_denied":
        raise SsoRefused("the sign-in was cancelled, or the provider does not let you use this app")
    if answer.get("error"):
        raise SsoRefused("the provider could not sign you in; its own log says why")
    with _provider(settings) as client:
        token = client.authorize_access_token()
        if not (claims := token.get("userinfo")):
            raise SsoRefused("the provider sent no ID token")
        # Okta leaves the address, or whether it is verified, to the UserInfo endpoint.
        whole = "email" in claims and ("email_verified" in claims or "xms_edov" in claims)
        if whole or "userinfo_endpoint" not in client.server_metadata:
            return _identity(claims, claims)
        return _identity(claims, client.userinfo(token=token))


def _identity(claims: Mapping[str, Any], profile: Mapping[str, Any]) -> Identity:
    """Entra has no `email_verified`. Its `xms_edov` says that the domain's owner is verified."""
    email, verified = profile.get("email"), profile.get("email_verified", profile.get("xms_edov"))
    address = email.strip().lower() if isinstance(email, str) else None
    return Identity(claims["iss"], str(claims["sub"]), address, verified in (True, "true", "1"))
