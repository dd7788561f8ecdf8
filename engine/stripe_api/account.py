"""The connection to Stripe, and what the payment modules share."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, TypeAlias

import stripe

from engine.billing import Billing
from engine.core.database import Database
from engine.core.deployment import Deployment
from engine.core.models.tenants import Tenant
from engine.errors import Invalid, Misconfigured, Unavailable
from engine.money import Currency

Object: TypeAlias = dict[str, Any]

TIMEOUT_SECONDS = 15
TOPUP_TAG, INVOICE_TAG, TENANT_TAG = "turnledger_topup", "turnledger_invoice", "turnledger_tenant"


@dataclass(frozen=True, slots=True)
class StripeSettings:
    """`base_url` points the SDK at a stand-in."""

    api_key: str
    webhook_secret: str
    base_url: str | None = None
    automatic_tax: bool = False
    promotion_codes: tuple[str, ...] = ()

    def check(self, deployment: Deployment) -> None:
        mode = "live" if deployment.live else "test"
        if not self.api_key.startswith((f"sk_{mode}_", f"rk_{mode}_")):
            raise Misconfigured(
                f"this database is stamped {deployment.payments}, so TURNLEDGER_STRIPE_KEY must "
                f"be a {mode} key (sk_{mode}_… or rk_{mode}_…)"
            )
        if not self.webhook_secret.strip():
            raise Misconfigured("set TURNLEDGER_STRIPE_WEBHOOK_SECRET to the endpoint's secret")
        if deployment.sandbox != (self.base_url is not None):
            raise Misconfigured("a sandbox talks to the stand-in, and nothing else does")


class StripeAccount:
    """The operator's account at Stripe, and the `payments` role that records what it says.

    No call to Stripe is made inside a transaction."""

    def __init__(self, billing: Billing, deployment: Deployment, settings: StripeSettings) -> None:
        settings.check(deployment)
        self.billing, self.settings = billing, settings
        self.database: Database = billing.database
        self.currency: Currency = deployment.currency
        self.live = deployment.live
        stripe.enable_telemetry = False
        self.api: Any = stripe.StripeClient(
            settings.api_key,
            base_addresses={"api": settings.base_url} if settings.base_url else {},
            max_network_retries=2,
            http_client=stripe.RequestsClient(timeout=TIMEOUT_SECONDS),
        ).v1

    def verified_event(self, body: bytes, signature: str) -> Object:
        try:
            secret = self.settings.webhook_secret
            event = stripe.Webhook.construct_event(body, signature, secret)
        except (stripe.SignatureVerificationError, ValueError):
            raise Invalid("the Stripe signature does not match", "Stripe-Signature") from None
        verified: Object = event.to_dict()
        return verified

    def customer(self, tenant: Tenant) -> str:
        """The tenant's Stripe customer, made on first need."""
        key = [tenant.key]
        with self.database.transaction() as tx:
            row = tx.plain.row(
                """INSERT INTO stripe_customers AS c (tenant) VALUES (%s)
                   ON CONFLICT (tenant) DO UPDATE
                       SET attempt = c.attempt + (c.stripe_id IS NULL)::int
                   RETURNING stripe_id, attempt, requested_at""",
                key,
            )
        if row.stripe_id:
            return str(row.stripe_id)
        tag = f"{tenant.key:08x}"
        params: Object = {"name": tenant.name, "metadata": {TENANT_TAG: tag, "tenant": tenant.id}}
        with calling_stripe():
            made = once(
                every(self.api.customers, created=since(row.requested_at)) if row.attempt else (),
                (TENANT_TAG, tag),
                row.attempt,
                self.api.customers.create,
                params | ({"email": tenant.email} if tenant.email else {}),
            )
        with self.database.transaction() as tx:
            return str(
                tx.plain.value(
                    """UPDATE stripe_customers SET stripe_id = coalesce(stripe_id, %s)
                       WHERE tenant = %s RETURNING stripe_id""",
                    [made["id"], *key],
                )
            )


@contextmanager
def calling_stripe() -> Iterator[None]:
    try:
        yield
    except stripe.StripeError as error:
        # An authentication error quotes part of the key.
        hidden = isinstance(error, stripe.AuthenticationError)
        reason = "the API key was refused" if hidden else error.user_message or str(error)
        raise Unavailable(f"Stripe did not complete the request: {reason[:300]}") from error


def every(service: Any, **params: object) -> Iterator[Object]:
    """All of a list's pages. Nothing is fetched until it is read."""
    for item in service.list(params | {"limit": 100}).auto_paging_iter():
        yield item.to_dict()


def since(moment: datetime) -> dict[str, int]:
    """A `created` filter, with room for a difference between our clock and Stripe's."""
    return {"gte": int((moment - timedelta(minutes=10)).timestamp())}


def tagged(item: Object, tag: str) -> str | None:
    value: str | None = (item.get("metadata") or {}).get(tag)
    return value


def once(
    existing: Iterable[Object],
    tag: tuple[str, str],
    attempt: int,
    create: Callable[..., Any],
    params: Object,
) -> Object:
    """Create an object unless one with our tag exists.

    An idempotency key is not enough: Stripe forgets it after a day, and replays a stored 500
    for it until then. So each attempt looks first, and has a key of its own.
    """
    for item in existing:
        if tagged(item, tag[0]) == tag[1]:
            return item
    key = f"turnledger:{create.__qualname__}:{tag[1]}:{attempt}"
    made: Object = create(params, {"idempotency_key": key}).to_dict()
    return made
