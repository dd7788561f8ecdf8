"""`turnledger doctor`: what would fail for the first customer, and how to put each right."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

import httpx2
import stripe
from sqlalchemy import func, select

from engine.core.periods import utcnow
from engine.errors import Misconfigured, Problem
from engine.payments import rehearsal
from portal.accounts import oidc, sso, vault
from portal.notifications import smtp
from portal.notifications.outbox import Undelivered
from portal.runtime import Runtime

# Stripe's webhooks are refused at 300 seconds. Holds and months go by the clock long before that.
_CLOCK_TOLERANCE = timedelta(seconds=30)


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    verdict: Literal["ok", "note", "fix"]
    words: str


class Note(Exception):
    """Worth knowing, though nothing will fail."""


def examine(runtime: Runtime) -> Iterator[Finding]:
    """Every check, whatever those before it found. Stripe is called only with a key of its mode."""
    yield _try("Database roles", _roles, runtime)
    yield _try("Secret key", _secret_key, runtime)
    yield _try("Durability", _durability, runtime)
    yield _try("Database clock", _database_clock, runtime)
    yield (key := _try("Stripe key", _key, runtime))
    if key.verdict != "fix":
        yield _try("Key's permissions", _permissions, runtime)
        yield _try("Webhook endpoint", _endpoint, runtime)
        yield _try("Checkout", _checkout, runtime)
        yield _try("Promotion codes", _codes, runtime)
        yield _try("Clock against Stripe", _stripe_clock, runtime)
    yield _try("Public URL", _public_url, runtime)
    yield _try("Mail", _mail, runtime)
    yield _try("Single sign-on", _single_sign_on, runtime)


def _try(name: str, check: Callable[[Runtime], str], runtime: Runtime) -> Finding:
    try:
        return Finding(name, "ok", check(runtime))
    except Note as note:
        return Finding(name, "note", str(note))
    except Problem as problem:
        return Finding(name, "fix", str(problem))


def _roles(runtime: Runtime) -> str:
    runtime.check_roles()
    return "each has its own rights and no more"


def _secret_key(runtime: Runtime) -> str:
    with runtime.portal.transaction(read_only=True) as tx:
        key = runtime.vault.key_of(vault.deployment_secret(tx))
    place = "TURNLEDGER_SECRET_KEY" if key in runtime.vault.given else runtime.vault.file
    return f"{vault.fingerprint(key)}, from {place}, opens the stored secrets"


def _durability(runtime: Runtime) -> str:
    """`synchronous_commit` is not among these, because each transaction turns it on itself."""
    with runtime.ingest.transaction(read_only=True) as tx:
        names = "fsync", "full_page_writes"
        off = [name for name in names if tx.scalar(select(func.current_setting(name))) != "on"]
    if off:
        raise Misconfigured(
            f"turn on {' and '.join(off)} in PostgreSQL, or a power cut can lose committed debits"
        )
    return "commits reach the disk"


def _check_clock(ahead: timedelta, other: str) -> str:
    if abs(ahead) > _CLOCK_TOLERANCE:
        way = "ahead of" if ahead > timedelta() else "behind"
        seconds = round(abs(ahead.total_seconds()))
        raise Misconfigured(f"this machine is {seconds:,} seconds {way} {other}; run NTP")
    return f"this machine agrees with {other}"


def _database_clock(runtime: Runtime) -> str:
    with runtime.ingest.transaction(read_only=True) as tx:
        return _check_clock(utcnow() - tx.scalars(select(func.now())).one(), "the database")


def _stripe_clock(runtime: Runtime) -> str:
    return _check_clock(rehearsal.clock_difference(runtime.stripe_account), "Stripe")


def _key(runtime: Runtime) -> str:
    runtime.stripe_settings().check(runtime.deployment)
    if runtime.deployment.sandbox:
        return "this is a sandbox, so the checks of Stripe go to the stand-in"
    return f"it suits a database stamped {runtime.deployment.payments}"


def _permissions(runtime: Runtime) -> str:
    rehearsal.check_permissions(runtime.stripe_account)
    if not runtime.deployment.sandbox and rehearsal.can_write_coupons(runtime.stripe_account):
        raise Note("it can also write coupons, which the service never needs: use a restricted key")
    return "it has all that are needed"


def _endpoint(runtime: Runtime) -> str:
    if runtime.deployment.sandbox:
        return "the stand-in sends every event to `serve`"
    url = f"{runtime.settings.base_url}/webhooks/stripe"
    if not rehearsal.check_endpoint(runtime.stripe_account, url):
        raise Note("not checked, because the key may not read Webhook Endpoints")
    return f"{url} gets every event that is needed"


def _checkout(runtime: Runtime) -> str:
    rehearsal.check_checkout(runtime.stripe_account, runtime.settings.base_url)
    return "one was opened and expired"


def _codes(runtime: Runtime) -> str:
    rehearsal.check_codes(runtime.stripe_account)
    codes = runtime.stripe_account.settings.promotion_codes
    return f"{', '.join(codes)} can be used" if codes else "none is listed"


def _public_url(runtime: Runtime) -> str:
    """Send it an empty event, signed as Stripe would."""
    url, deployment = runtime.settings.public_url, runtime.deployment
    if url is None and deployment.sandbox:
        return "a sandbox needs none"
    if url is None or (deployment.live and not url.startswith("https://")):
        raise Misconfigured("set TURNLEDGER_PUBLIC_URL to the portal's https:// address")
    body, secret = json.dumps({"object": "event"}), runtime.stripe_settings().webhook_secret
    signed = {"Stripe-Signature": stripe.WebhookSignature.generate_signature_header(body, secret)}
    try:
        reply = httpx2.post(f"{url}/webhooks/stripe", content=body, headers=signed, timeout=10)
    except httpx2.HTTPError as error:
        raise Misconfigured(f"start `serve`, and make {url} lead to it: {error}") from None
    if reply.status_code == 400:
        raise Misconfigured(f"restart {url} with this TURNLEDGER_STRIPE_WEBHOOK_SECRET")
    if reply.status_code != 200 or "received" not in reply.text:
        raise Misconfigured(
            f"make {url}/webhooks/stripe lead straight to `serve`; it answered {reply.status_code}"
        )
    return f"{url} takes a signed webhook"


def _mail(runtime: Runtime) -> str:
    if runtime.settings.smtp_url is None:
        if runtime.deployment.sandbox:
            return "a sandbox keeps its mail in the portal"
        raise Misconfigured("set TURNLEDGER_SMTP_URL, or no invitation, reset or alert is sent")
    try:
        with smtp.connected(runtime.settings.smtp_url):
            return "the mail server took the connection and any login; nothing was sent"
    except Undelivered as error:
        raise Misconfigured(f"check TURNLEDGER_SMTP_URL: {error}") from None


def _single_sign_on(runtime: Runtime) -> str:
    """Only a sign-in can prove the client's id and secret."""
    with runtime.portal.transaction(staff=True, read_only=True) as tx:
        required = sso.required(tx)
    if (settings := runtime.settings.oidc) is None:
        if required:
            raise Misconfigured(
                "it is required, so set TURNLEDGER_OIDC_ISSUER or run `turnledger sso optional`"
            )
        return "it is off"
    try:
        oidc.check(settings)
    except Problem as problem:
        raise Misconfigured(f"check TURNLEDGER_OIDC_ISSUER: {problem}") from None
    return (
        f"{settings.issuer} publishes its keys; it must allow the redirect address "
        f"{runtime.settings.base_url}/login/sso/callback"
    )
