"""Promotion codes: listed by the operator, for a fixed amount, and good once for each tenant."""

from dataclasses import dataclass

from sqlalchemy import select

from engine.core.models.payments import Topup
from engine.core.models.tenants import Tenant
from engine.errors import Invalid
from engine.money import Nanos
from engine.payments import settlement
from engine.stripe_api.account import StripeAccount
from engine.stripe_api.objects import every

_ENDED = ("failed", "expired")


@dataclass(frozen=True, slots=True)
class Promotion:
    stripe_id: str
    discount: Nanos


def already_used(code: str | None) -> Invalid:
    return Invalid(f"the code {code} has already been used", "promotion_code")


def look_up(account: StripeAccount, code: str, amount: Nanos) -> Promotion:
    """The customer picks the face value, so a percentage would be a discount of any size."""
    currency, unknown = account.currency, Invalid("that code is not valid", "promotion_code")
    if code not in account.settings.promotion_codes:
        raise unknown
    with account.calling():
        found = next(every(account.api.promotion_codes, code=code, active=True), None)
        if found is None:
            raise unknown
        coupon = account.api.coupons.retrieve(found["promotion"]["coupon"]).to_dict()
    if not (
        coupon["valid"] and coupon["amount_off"] and coupon["currency"] == currency.code.lower()
    ):
        raise unknown
    if amount < (least := (found["restrictions"]["minimum_amount"] or 0) * currency.minor):
        raise Invalid(f"this code needs a top-up of at least {currency.say(least)}", "amount")
    discount = min(coupon["amount_off"] * currency.minor, amount)
    if 0 < amount - discount < currency.smallest_payment:
        raise Invalid(
            f"with this code, top up {currency.say(discount)} or at least "
            f"{currency.say(discount + currency.smallest_payment)}",
            "amount",
        )
    return Promotion(found["id"], discount)


def take_back(account: StripeAccount, tenant: Tenant, code: str, for_key: str | None) -> None:
    """Free a code from the tenant's abandoned Checkout, by first making that unpayable."""
    holding = select(Topup).where(
        Topup.tenant_key == tenant.key, Topup.promotion_code == code, Topup.status.not_in(_ENDED)
    )
    with account.database.transaction(read_only=True) as tx:
        earlier = tx.scalar(holding)
    if earlier is None or (for_key and earlier.idempotency_key == for_key):
        return
    if earlier.status == "open":
        settlement.give_up(account, earlier, "expired", "Its code was used for another top-up.")
        earlier = settlement.settle(account, earlier.id) or earlier
    if earlier.status == "open" and earlier.session:
        with account.calling():
            account.api.checkout.sessions.expire(earlier.session)
        earlier = settlement.settle(account, earlier.id) or earlier
    if earlier.status not in _ENDED:
        raise already_used(code)
