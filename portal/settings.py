"""Settings, from `TURNLEDGER_*` variables."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import platformdirs

from engine.core.roles import ROLES
from engine.errors import Misconfigured


@dataclass(frozen=True, slots=True)
class OidcSettings:
    issuer: str
    client_id: str
    client_secret: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class Settings:
    """`urls` has a database URL for each role that was given one, and `owner`'s."""

    home: Path
    urls: dict[str, str] = field(default_factory=dict, repr=False)
    replica_url: str | None = field(default=None, repr=False)
    public_url: str | None = None
    trusted_proxies: int = 0
    stripe_key: str = field(default="", repr=False)
    stripe_webhook_secret: str = field(default="", repr=False)
    stripe_tax: bool = False
    promotion_codes: tuple[str, ...] = ()
    smtp_url: str | None = field(default=None, repr=False)
    mail_from: str | None = None
    metrics_token: str | None = field(default=None, repr=False)
    oidc: OidcSettings | None = None
    secret_keys: tuple[str, ...] = field(default=(), repr=False)
    # `serve` fills these in for the processes that it starts.
    listen_url: str = "http://127.0.0.1:8000"
    stand_in_url: str | None = None

    @property
    def base_url(self) -> str:
        return self.public_url or self.listen_url

    def url(self, role: str) -> str:
        if role not in self.urls:
            advice = "the schema owner's URL" if role == "owner" else "the URL that `init` printed"
            raise Misconfigured(f"set {url_variable(role)} to {advice}")
        return self.urls[role]


def url_variable(role: str) -> str:
    return f"TURNLEDGER_{'DATABASE' if role == 'owner' else role.upper()}_URL"


def _check_smtp_url(url: str) -> None:
    """The message never quotes the URL, which holds a password."""
    try:
        parts = urlsplit(url)
        whole = parts.hostname and parts.port != 0 and parts.path in ("", "/")
        whole = whole and not (parts.query or parts.fragment)
    except ValueError:
        whole = False
    if not whole:
        raise Misconfigured(
            "TURNLEDGER_SMTP_URL must be like smtp://user:password@host:587; in the user and "
            "password, write / as %2F, ? as %3F and # as %23"
        )
    if parts.scheme not in ("smtp", "smtps", "smtp+plain"):
        raise Misconfigured("TURNLEDGER_SMTP_URL must start smtp://, smtps:// or smtp+plain://")


def _oidc(issuer: str | None, client_id: str | None, secret: str | None) -> OidcSettings | None:
    if not (issuer or client_id or secret):
        return None
    if not (issuer and client_id and secret):
        raise Misconfigured(
            "single sign-on needs all three of TURNLEDGER_OIDC_ISSUER, TURNLEDGER_OIDC_CLIENT_ID "
            "and TURNLEDGER_OIDC_CLIENT_SECRET"
        )
    issuer = issuer.removesuffix("/.well-known/openid-configuration")
    if not re.fullmatch(r"(https://[\w.-]+|http://(127\.0\.0\.1|localhost))(:\d+)?(/\S*)?", issuer):
        raise Misconfigured("TURNLEDGER_OIDC_ISSUER must be like https://accounts.google.com")
    return OidcSettings(issuer, client_id, secret)


def load(environ: Mapping[str, str] = os.environ) -> Settings:
    def get(name: str) -> str | None:
        return environ.get(f"TURNLEDGER_{name}", "").strip() or None

    urls = {role: environ.get(url_variable(role), "").strip() for role in (*ROLES, "owner")}
    proxies, tax = get("TRUSTED_PROXIES") or "0", (get("STRIPE_TAX") or "off").lower()
    if not (proxies.isascii() and proxies.isdigit()):
        raise Misconfigured("TURNLEDGER_TRUSTED_PROXIES must be the number of proxies in front")
    if tax not in ("on", "true", "yes", "1", "off", "false", "no", "0"):
        raise Misconfigured("TURNLEDGER_STRIPE_TAX must be on or off")
    if (public := get("PUBLIC_URL")) is not None:
        parts = urlsplit(public := public.rstrip("/"))
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.path:
            raise Misconfigured("TURNLEDGER_PUBLIC_URL must be like https://billing.example.com")
    if smtp := get("SMTP_URL"):
        _check_smtp_url(smtp)
        if not get("MAIL_FROM"):
            raise Misconfigured("set TURNLEDGER_MAIL_FROM to the address that email comes from")
    return Settings(
        home=Path(get("HOME") or platformdirs.user_data_dir("turnledger")).expanduser().resolve(),
        urls={role: url.replace("+psycopg://", "://", 1) for role, url in urls.items() if url},
        replica_url=get("REPLICA_URL"),
        public_url=public,
        trusted_proxies=int(proxies),
        stripe_key=get("STRIPE_KEY") or "",
        stripe_webhook_secret=get("STRIPE_WEBHOOK_SECRET") or "",
        stripe_tax=tax in ("on", "true", "yes", "1"),
        promotion_codes=tuple((get("PROMOTION_CODES") or "").upper().replace(",", " ").split()),
        smtp_url=smtp,
        mail_from=get("MAIL_FROM"),
        metrics_token=get("METRICS_TOKEN"),
        secret_keys=tuple((get("SECRET_KEY") or "").replace(",", " ").split()),
        oidc=_oidc(get("OIDC_ISSUER"), get("OIDC_CLIENT_ID"), get("OIDC_CLIENT_SECRET")),
    )
