"""The connection to Stripe, and what its errors mean to us."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import stripe

from engine.core import waiting
from engine.core.database import Database
from engine.core.deployment import Deployment
from engine.core.periods import utcnow
from engine.errors import Invalid, Misconfigured, Problem, Unavailable
from engine.money import Currency
from engine.stripe_api.errors import AddressNeeded, CustomerGone, StripeRefused
from engine.stripe_api.objects import Object
from engine.tenants import alerts

TIMEOUT_SECONDS = 15

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class StripeSettings:
    """`base_url` points the SDK at a stand-in."""

    api_key: str
    webhook_secret: str
    base_url: str | None = None
    automatic_tax: bool = False
    promotion_codes: tuple[str, ...] = ()

    def check(self, deployment: Deployment) -> None:
        check_key(self.api_key, deployment, "TURNLEDGER_STRIPE_KEY")
        if not self.webhook_secret.strip():
            raise Misconfigured("set TURNLEDGER_STRIPE_WEBHOOK_SECRET to the endpoint's secret")
        if deployment.sandbox != (self.base_url is not None):
            raise Misconfigured("a sandbox talks to the stand-in, and nothing else does")


def check_key(key: str, deployment: Deployment, variable: str) -> None:
    mode = "live" if deployment.live else "test"
    if not key.startswith((f"sk_{mode}_", f"rk_{mode}_")):
        raise Misconfigured(
            f"this database is stamped {deployment.payments}, so {variable} must "
            f"be a {mode} key (sk_{mode}_… or rk_{mode}_…)"
        )


class _Transport(stripe.RequestsClient):
    """While Stripe is slow, only payments wait. A 429 is retried with the SDK's own back-off."""

    def request_with_retries(self, *args: Any, **options: Any) -> Any:
        with waiting.aside():
            return super().request_with_retries(*args, **options)

    def request(self, *args: Any, **options: Any) -> Any:
        body, status, answered = super().request(*args, **options)
        # The SDK retries when this header says so, and Stripe leaves it off a plain 429.
        if status == 429:
            answered = {"stripe-should-retry": "true"} | {k.lower(): v for k, v in answered.items()}
        return body, status, answered


class StripeAccount:
    """The operator's account at Stripe, and the `payments` role that records what it says.

    No call to Stripe is made inside a transaction. `after_credit` is given a tenant's key once a
    credit to its wallet has been committed.
    """

    def __init__(
        self,
        database: Database,
        deployment: Deployment,
        settings: StripeSettings,
        after_credit: Callable[[int], object],
    ) -> None:
        settings.check(deployment)
        self.database, self.settings, self.after_credit = database, settings, after_credit
        self.deployment, self.live = deployment, deployment.live
        self.currency: Currency = deployment.currency
        stripe.enable_telemetry = False
        self.api: Any = stripe.StripeClient(
            settings.api_key,
            base_addresses={"api": settings.base_url} if settings.base_url else {},
            max_network_retries=2,
            http_client=_Transport(timeout=TIMEOUT_SECONDS),
        ).v1

    def verified_event(self, body: bytes, signature: str) -> Object:
        try:
            secret = self.settings.webhook_secret
            event = stripe.Webhook.construct_event(body, signature, secret)
        except stripe.SignatureVerificationError, ValueError:
            raise Invalid("the Stripe signature does not match", "Stripe-Signature") from None
        verified: Object = event.to_dict()
        return verified

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Wrap calls to Stripe in this. What only staff can put right is reported to them."""
        try:
            yield
        except stripe.StripeError as error:
            problem = meaning_of(error)
            if isinstance(problem, StripeRefused):
                self.tell_staff(problem.reason)
            raise problem from error

    def tell_staff(self, reason: str) -> None:
        """Once a day for each reason."""
        log.error("%s", reason)
        crossing = f"{utcnow():%Y-%m-%d} {reason[:100]}"
        with suppress(Unavailable), self.database.transaction() as tx:
            alerts.announce(tx, alerts.NO_TENANT, alerts.STRIPE_REFUSED, crossing, reason)


def meaning_of(error: stripe.StripeError) -> Problem:
    """Tell an outage, which passes, from a refusal, which somebody has to act on."""
    said = (error.user_message or str(error))[:300]
    if isinstance(error, stripe.AuthenticationError):
        # Stripe's own message quotes part of the key.
        return StripeRefused("Stripe refused the API key.")
    if isinstance(error, stripe.PermissionError):
        return StripeRefused(f"The Stripe key lacks a permission. {said}")
    if not isinstance(error, stripe.InvalidRequestError):
        return Unavailable(f"Stripe did not complete the request: {said}")

    code, about = error.code or "", f"{error.param} {said}".lower()
    if code == "resource_missing" and "customer" in about:
        return CustomerGone("Stripe has no such customer", "stripe_customer")
    if code == "customer_tax_location_invalid":
        return AddressNeeded()
    if code == "amount_too_small":
        return Invalid(f"Stripe will not take so small a payment. {said}", "amount")
    if code.startswith(("promotion_code", "coupon")) or "promotion code" in about:
        return Invalid(f"that code cannot be used here. {said}", "promotion_code")
    return StripeRefused(f"Stripe refused a request. {said}")
