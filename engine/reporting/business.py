"""The operator's list of tenants, with what each spends and owes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from heapq import nsmallest

from sqlalchemy import func, select

from engine.core.database import Tx
from engine.core.models.guard import UnpaidTurn
from engine.core.models.invoices import Collection, Invoice
from engine.core.models.payments import StripeCustomer, Topup
from engine.core.models.tenants import Tenant, Wallet
from engine.core.periods import previous_month
from engine.core.queries import among
from engine.money import Nanos
from engine.reporting.revenue import RevenueReader
from engine.tenants import wallets

ORDERS = ("id", "this_month", "last_month", "balance", "owed")
_BY_ID = select(Tenant.key).order_by(Tenant.id)


@dataclass(frozen=True, slots=True)
class Account:
    """`owed` can be paid now: open invoices, unpaid turns and a balance below zero."""

    tenant: Tenant
    wallet: Wallet
    this_month: Nanos
    last_month: Nanos
    unbilled: Nanos
    owed: Nanos


def tenants_after(tx: Tx, tenant_id: str | None, limit: int) -> Sequence[Tenant]:
    found = select(Tenant).where(Tenant.id > (tenant_id or ""))
    return tx.scalars(found.order_by(Tenant.id).limit(limit)).all()


def with_billing(tx: Tx, tenants: Sequence[Tenant]) -> list[tuple[Tenant, Wallet, str | None]]:
    """Each tenant with its wallet, and the id of its Stripe customer."""
    billing = select(Wallet, StripeCustomer.stripe_id).outerjoin_from(Wallet, StripeCustomer)
    theirs = billing.where(Wallet.tenant_key.in_([tenant.key for tenant in tenants]))
    found = {wallet.tenant_key: (wallet, customer) for wallet, customer in tx.execute(theirs)}
    return [(tenant, *found[tenant.key]) for tenant in tenants]


_DEBTS = [
    # Stripe's figure has tax and credit notes in it, but is known only once it has the invoice.
    select(Collection.tenant_key, func.coalesce(Collection.remaining, Invoice.amount_due))
    .join_from(Collection, Invoice)
    .where(Collection.status.not_in(("paid", "void"))),
    select(UnpaidTurn.tenant_key, func.sum(UnpaidTurn.charge)).group_by(UnpaidTurn.tenant_key),
]
# Usage never overdraws, so only a wallet with a refund or a dispute can be below zero.
_REVERSED = select(Topup.tenant_key).where((Topup.refunded > 0) | (Topup.disputed > 0))
_OVERDRAWN = select(Wallet.tenant_key, -Wallet.balance).where(Wallet.balance < 0)


def debts(tx: Tx) -> Counter[int]:
    """What each tenant owes now."""
    overdrawn = _OVERDRAWN.where(among(Wallet.tenant_key, set(tx.scalars(_REVERSED))))
    owed: Counter[int] = Counter()
    for query in (*_DEBTS, overdrawn):
        for key, amount in tx.execute(query):
            owed[key] += amount
    return owed


class Accounts:
    """Read it in one staff snapshot."""

    def __init__(self, tx: Tx, revenue: RevenueReader, month: date) -> None:
        self._tx, self._revenue = tx, revenue
        self._months = {"this_month": month, "last_month": previous_month(month)}
        self.debts = debts(tx)

    def listed(self, order: str, descending: bool, offset: int, limit: int) -> list[Account]:
        if order == "id":
            by_id = select(Tenant.key).order_by(Tenant.id.desc()) if descending else _BY_ID
            return self.of(self._tx.scalars(by_id.offset(offset).limit(limit)).all())
        wanted, sign = offset + limit, -1 if descending else 1
        figures = self._contenders(order, wanted, sign)
        # Only those that are no further back than the last one wanted need their ids compared.
        last = max(nsmallest(wanted, (sign * figure for figure in figures.values())), default=0)
        first = (key for key, figure in figures.items() if sign * figure <= last)
        keys = self._tx.scalars(_BY_ID.where(among(Tenant.key, first))).all()
        return self.of(sorted(keys, key=lambda key: sign * figures[key])[offset:wanted])

    def largest(self, limit: int) -> list[Account]:
        """By their spend in this month or the last, whichever is more."""
        most: Counter[int] = Counter()
        for month in self._months.values():
            most |= Counter(self._revenue.spending(month, limit))
        keys = sorted(most, key=lambda key: (-most[key], key))[:limit]
        keys += self._tx.scalars(_BY_ID.limit(limit))
        return self.of(list(dict.fromkeys(keys))[:limit])

    def _contenders(self, order: str, wanted: int, sign: int) -> dict[int, Nanos]:
        """The figure of every tenant that may be among the first `wanted`."""
        if month := self._months.get(order):
            figures = self._revenue.spending(month, wanted, least=sign > 0)
        elif order == "balance":
            held = select(Wallet.tenant_key, Wallet.balance).where(Wallet.balance != 0)
            figures = dict(self._tx.execute(held).all())
        else:
            figures = dict(self.debts)
        if sum(sign * figure < 0 for figure in figures.values()) >= wanted:
            return figures
        if month:
            return dict.fromkeys(self._revenue.idle(month, wanted), 0) | figures
        return dict.fromkeys(self._tx.scalars(_BY_ID.limit(wanted + len(figures))), 0) | figures

    def of(self, keys: Sequence[int]) -> list[Account]:
        """In the order given."""
        tx = self._tx
        both = select(Tenant, Wallet, wallets.UNBILLED).where(
            Wallet.tenant_key == Tenant.key, among(Tenant.key, keys)
        )
        revenue = RevenueReader(tx, keys)
        this, last = (revenue.charges(month, keys) for month in self._months.values())
        found = {
            tenant.key: Account(
                tenant,
                wallet,
                this.get(tenant.key, 0),
                last.get(tenant.key, 0),
                unbilled,
                self.debts[tenant.key],
            )
            for tenant, wallet, unbilled in tx.execute(both)
        }
        return [found[key] for key in keys]
