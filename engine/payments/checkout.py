"""Starting a top-up: our row first, then its Checkout session."""

from collections.abc import Callable

from engine.core import ids
from engine.core.models.tenants import Tenant
from engine.errors import Conflict, Invalid, Unavailable
from engine.money import Nanos
from engine.payments import settlement
from engine.payments import topups as topup_rows
from engine.payments.topups import Topup
from engine.stripe_api.account import TOPUP_TAG, Object, StripeAccount, calling_stripe, every, once


def start(
    account: StripeAccount,
    tenant: Tenant,
    amount: Nanos,
    return_url: Callable[[str], str],
    *,
    idempotency_key: str | None = None,
    promotion_code: str | None = None,
    save_card: bool = False,
) -> Topup:
    """A top-up with its `checkout_url`. The same key gives the same top-up."""
    account.currency.check_payable(amount, "amount")
    code = promotion_code.strip().upper() or None if promotion_code else None
    topup = _repeated(account, tenant, idempotency_key)
    if topup is None:
        promotion = _promotion(account, tenant, code, amount) if code else (None, 0)
        save_card = save_card and promotion[1] < amount
        topup_id = ids.new_topup(tenant.key)
        with account.database.transaction() as tx:
            tx.plain.run(
                """INSERT INTO topups (tenant, id, amount, idempotency_key, promotion_code,
                                       promotion_id, discount, save_card)
                   VALUES (%s, %s, %s, %s, %s, %s, %s, %s) ON CONFLICT DO NOTHING""",
                [tenant.key, topup_id, amount, idempotency_key, code, *promotion, save_card],
            )
            topup = topup_rows.find(tx, topup_id)
        topup = topup or _repeated(account, tenant, idempotency_key)
    if topup is None:
        raise _used(code)
    if (topup.amount, topup.promotion_code) != (amount, code):
        field = "amount" if topup.amount != amount else "promotion_code"
        raise Conflict(f"this Idempotency-Key was used with another {field}", field)
    if topup.session is None and topup.status == "open":
        return _open_session(account, tenant, topup, return_url(topup.id))
    return topup


def _repeated(account: StripeAccount, tenant: Tenant, key: str | None) -> Topup | None:
    if key is None:
        return None
    with account.database.transaction(read_only=True) as tx:
        return tx.plain.find(Topup, "WHERE tenant = %s AND idempotency_key = %s", [tenant.key, key])


def _used(code: str | None) -> Invalid:
    return Invalid(f"the code {code} has already been used", "promotion_code")


def _promotion(
    account: StripeAccount, tenant: Tenant, code: str, amount: Nanos
) -> tuple[str, Nanos]:
    """The Stripe id and worth of a code. The customer picks the face value, so a percentage
    would be a discount of any size."""
    currency, unknown = account.currency, Invalid("that code is not valid", "promotion_code")
    if code not in account.settings.promotion_codes:
        raise unknown
    with calling_stripe():
        found = next(every(account.api.promotion_codes, code=code, active=True), None)
        if found is None:
            raise unknown
        coupon = account.api.coupons.retrieve(found["promotion"]["coupon"]).to_dict()
    if (
        not coupon["valid"]
        or not coupon["amount_off"]
        or coupon["currency"] != currency.code.lower()
    ):
        raise unknown
    discount = min(coupon["amount_off"] * currency.minor, amount)
    if 0 < amount - discount < currency.smallest_payment:
        raise Invalid(
            f"with this code, top up {currency.say(discount)} or at least "
            f"{currency.say(discount + currency.smallest_payment)}",
            "amount",
        )

    with account.database.transaction() as tx:
        # A top-up that never got a session can no longer get one, and frees the code.
        tx.plain.run(
            """UPDATE topups SET status = 'expired'
               WHERE tenant = %s AND promotion_code = %s AND status = 'open' AND session IS NULL""",
            [tenant.key, code],
        )
        earlier = tx.plain.find(
            Topup,
            "WHERE tenant = %s AND promotion_code = %s AND status NOT IN ('failed', 'expired')",
            [tenant.key, code],
        )
    if earlier and earlier.status == "open":
        # An abandoned checkout must be unpayable before the code can be used again.
        earlier = settlement.settle(account, earlier.id)
        if earlier and earlier.status == "open":
            with calling_stripe():
                account.api.checkout.sessions.expire(earlier.session)
            earlier = settlement.settle(account, earlier.id)
    if earlier and earlier.status not in ("failed", "expired"):
        raise _used(code)
    return found["id"], discount


def _open_session(account: StripeAccount, tenant: Tenant, topup: Topup, return_url: str) -> Topup:
    customer, key = account.customer(tenant), [topup.tenant, topup.id]
    price: Object = {
        "currency": account.currency.code.lower(),
        "unit_amount": topup.amount // account.currency.minor,
        "product_data": {"name": "Wallet top-up"},
    }
    params: Object = {
        "mode": "payment",
        "customer": customer,
        "client_reference_id": topup.id,
        "metadata": {TOPUP_TAG: topup.id},
        "payment_intent_data": {"metadata": {TOPUP_TAG: topup.id}},
        "line_items": [{"quantity": 1, "price_data": price}],
        "success_url": return_url,
        "cancel_url": return_url,
    }
    if topup.save_card:
        params["payment_intent_data"]["setup_future_usage"] = "off_session"
        params["allowed_payment_method_types"] = ["card"]
    if topup.promotion_id:
        params["discounts"] = [{"promotion_code": topup.promotion_id}]
    if account.settings.automatic_tax:
        price["tax_behavior"] = "exclusive"
        params |= {"automatic_tax": {"enabled": True}, "customer_update": {"address": "auto"}}

    sessions = account.api.checkout.sessions
    existing = every(sessions, customer=customer, status="open")
    try:
        with calling_stripe():
            session = once(existing, (TOPUP_TAG, topup.id), topup.attempt, sessions.create, params)
    except Unavailable:
        with account.database.transaction() as tx:
            tx.plain.run(
                "UPDATE topups SET attempt = attempt + 1 WHERE tenant = %s AND id = %s", key
            )
        raise
    with account.database.transaction() as tx:
        # Only the stored session's address is ever given out, so no other can be paid.
        tx.plain.run(
            """UPDATE topups SET session = %s, checkout_url = %s, version = version + 1
               WHERE tenant = %s AND id = %s AND session IS NULL AND status = 'open'""",
            [session["id"], session["url"], *key],
        )
        return topup_rows.get(tx, topup.tenant, topup.id)
