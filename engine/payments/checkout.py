"""Paying a top-up on Stripe Checkout."""

from sqlalchemy import update

from engine.core.models.payments import Topup
from engine.core.models.tenants import Tenant
from engine.stripe_api import customers
from engine.stripe_api.account import StripeAccount
from engine.stripe_api.objects import TOPUP_TAG, Object, every, once


def session_params(account: StripeAccount, minor_units: int, return_url: str) -> Object:
    """Each setting that has a default in the account is stated. Managed Payments would refuse
    the session, inclusive tax would eat into the credit, and Adaptive Pricing would charge
    another currency than the one that a saved card is later charged in."""
    taxed = account.settings.automatic_tax
    price: Object = {
        "currency": account.currency.code.lower(),
        "unit_amount": minor_units,
        "product_data": {"name": "Wallet top-up"},
        "tax_behavior": "exclusive",
    }
    return {
        "mode": "payment",
        "line_items": [{"quantity": 1, "price_data": price}],
        "success_url": return_url,
        "cancel_url": return_url,
        "managed_payments": {"enabled": False},
        "adaptive_pricing": {"enabled": False},
        "automatic_tax": {"enabled": taxed},
    }


def open_session(account: StripeAccount, tenant: Tenant, topup: Topup, return_url: str) -> None:
    tag = {TOPUP_TAG: topup.id}
    params = session_params(account, topup.amount // account.currency.minor, return_url)
    params |= {
        "client_reference_id": topup.id,
        "metadata": tag,
        "payment_intent_data": {"metadata": tag},
    }
    if topup.save_card:
        params["payment_intent_data"]["setup_future_usage"] = "off_session"
        params["allowed_payment_method_types"] = ["card"]
    if topup.promotion_id:
        params["discounts"] = [{"promotion_code": topup.promotion_id}]
    if account.settings.automatic_tax:
        params["customer_update"] = {"address": "auto"}

    def create(customer: str) -> Object:
        sessions, attempt = account.api.checkout.sessions, f"{customer}:{topup.attempt}"
        existing = every(sessions, customer=customer, status="open")
        theirs = params | {"customer": customer}
        return once(existing, (TOPUP_TAG, topup.id), attempt, sessions.create, theirs)

    session = customers.using(account, tenant, create)
    # Only the stored session's address is ever given out, so no other can be paid.
    unopened = update(Topup).where(
        Topup.tenant_key == tenant.key,
        Topup.id == topup.id,
        Topup.session.is_(None),
        Topup.status.in_(("open", "failed")),
    )
    with account.database.transaction() as tx:
        tx.execute(
            unopened.values(
                session=session["id"],
                checkout_url=session["url"],
                status="open",
                problem=None,
                next_attempt_at=None,
                version=Topup.version + 1,
            )
        )
