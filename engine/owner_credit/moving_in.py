"""Opening balances: what a customer had left with the system that they are moved in from."""

from sqlalchemy import select

from engine.core.database import Tx
from engine.core.models.payments import Purpose, Topup
from engine.core.models.tenants import Tenant, Wallet
from engine.errors import Conflict, Invalid
from engine.money import Currency, Nanos
from engine.owner_credit import covered_topups
from engine.tenants import wallets


def check_balance(currency: Currency, balance: Nanos, *, postpaid: bool) -> None:
    if balance and postpaid:
        raise Invalid("a postpaid tenant cannot have a balance, because nothing would draw on it")
    if balance % currency.step:
        raise Invalid(f"balance must be a multiple of {currency.say(currency.step)}; round it")
    covered_topups.check_amount(currency, balance, "balance")


def earlier_opening(tx: Tx, currency: Currency, tenant: Tenant, balance: Nanos) -> Topup | None:
    """The opening top-up that an earlier run made. Raises if this balance cannot be opened."""
    theirs = select(Topup).where(Topup.tenant_key == tenant.key, Topup.purpose == Purpose.OPENING)
    if (topup := tx.scalar(theirs)) and topup.amount != balance:
        raise Conflict(f"tenant {tenant.id} was opened with {currency.say(topup.amount)} already")
    credited = topup is not None and topup.status == "paid"
    if balance and not credited and tx.get_one(Wallet, tenant.key).last_seq:
        raise Conflict(
            f"tenant {tenant.id} has ledger entries, so it cannot get an opening balance"
        )
    return topup


def opening(tx: Tx, currency: Currency, tenant: Tenant, balance: Nanos) -> tuple[Topup, bool]:
    """As the schema owner: the tenant's opening top-up, and whether it is new."""
    wallets.lock(tx, tenant.key)
    if topup := earlier_opening(tx, currency, tenant, balance):
        return topup, False
    return covered_topups.add(tx, tenant, Purpose.OPENING, balance), True
