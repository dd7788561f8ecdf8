"""Asking Stripe what would fail for the first customer. Each check raises a `Problem` that names
the fix, and none leaves behind anything that can be paid."""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from email.utils import parsedate_to_datetime

import stripe

from engine.core.periods import utcnow
from engine.errors import Invalid, Misconfigured
from engine.payments import checkout, promotions
from engine.payments.stripe_events import EVENT_TYPES
from engine.stripe_api.account import StripeAccount
from engine.stripe_api.objects import every


def _allowed(call: Callable[[], object]) -> bool:
    """A write is tried on something that does not exist, so the most it can get is a refusal."""
    try:
        with suppress(stripe.InvalidRequestError):
            call()
    except stripe.PermissionError:
        return False
    return True


def check_permissions(account: StripeAccount) -> None:
    api, one = account.api, {"limit": 1}
    needed: dict[str, Callable[[], object]] = {
        "write Checkout Sessions": lambda: api.checkout.sessions.expire("cs_none"),
        "write Customers": lambda: api.customers.update("cus_none"),
        "write PaymentIntents": lambda: api.payment_intents.cancel("pi_none"),
        "write PaymentMethods": lambda: api.payment_methods.detach("pm_none"),
        "write Invoices": lambda: api.invoices.finalize_invoice("in_none"),
        "write Credit Notes": lambda: api.credit_notes.void_credit_note("cn_none"),
        "write Customer Portal": lambda: api.billing_portal.sessions.create(
            {"customer": "cus_none"}
        ),
        "read Charges": lambda: api.charges.list(one),
        "read Refunds": lambda: api.refunds.list(one),
        "read Disputes": lambda: api.disputes.list(one),
        "read Coupons": lambda: api.coupons.list(one),
        "read Promotion Codes": lambda: api.promotion_codes.list(one),
        "read Prices": lambda: api.prices.list(one),
        "read Events": lambda: api.events.list(one),
    }
    with account.calling():
        missing = [name for name, call in needed.items() if not _allowed(call)]
    if missing:
        raise Misconfigured(f"let TURNLEDGER_STRIPE_KEY {', '.join(missing)}")


def can_write_coupons(account: StripeAccount) -> bool:
    with account.calling():
        return _allowed(lambda: account.api.coupons.update("turnledger-none"))


def check_endpoint(account: StripeAccount, url: str) -> bool:
    """False if the key may not read the endpoints, which nothing else needs."""
    with account.calling():
        try:
            ours = [each for each in every(account.api.webhook_endpoints) if each["url"] == url]
        except stripe.PermissionError:
            return False
    if not ours:
        raise Misconfigured(f"in Stripe, add a webhook endpoint at {url}")
    sent = {name for each in ours if each["status"] == "enabled" for name in each["enabled_events"]}
    if not sent:
        raise Misconfigured(f"in Stripe, enable the webhook endpoint at {url}")
    if "*" not in sent and (missing := [name for name in EVENT_TYPES if name not in sent]):
        raise Misconfigured(f"in Stripe, add these events to the endpoint: {', '.join(missing)}")
    return True


def check_checkout(account: StripeAccount, return_url: str) -> None:
    """Open one, for the smallest of the amounts that the top-up page offers, and expire it."""
    amount = 20 * account.currency.smallest_payment // account.currency.minor
    with account.calling():
        sessions = account.api.checkout.sessions
        sessions.expire(sessions.create(checkout.session_params(account, amount, return_url)).id)


def check_codes(account: StripeAccount) -> None:
    for code in account.settings.promotion_codes:
        try:
            promotions.look_up(account, code, account.currency.largest_payment)
        except Invalid:
            raise Misconfigured(
                f"in Stripe, make {code} an active promotion code for a fixed amount of "
                f"{account.currency.code}, or take it out of TURNLEDGER_PROMOTION_CODES"
            ) from None


def clock_difference(account: StripeAccount) -> timedelta:
    """How far this machine's clock is ahead of Stripe's, to about a second."""
    with account.calling():
        answered = account.api.events.list({"limit": 1}).last_response.headers["Date"]
    return utcnow() - parsedate_to_datetime(answered)
