"""The operator's list of tenants, with what each spends and owes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from heapq import nsmallest

from sqlalchemy import JSON, func, select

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


def debts(tx: Tx) -> Counter[int]:
    """What each tenant owes now."""
    # Stripe's figure has tax and credit notes in it, but is known only once it has the invoice.
    left = func.coalesce(Collection.remaining, Invoice.amount_due)
    invoiced = select(Collection.tenant_key, left).join_from(Collection, Invoice)
    # Usage never overdraws, so only a wallet with a refund or a dispute can be below zero.
    undone = select(Topup.tenant_key).where((Topup.refunded > 0) | (Topup.disputed > 0))
    overdrawn = among(Wallet.tenant_key, set(tx.scalars(undone))), Wallet.balance < 0
    owed: Counter[int] = Counter()
    for query in (
        invoiced.where(Collection.status.not_in(("paid", "void"))),
        select(UnpaidTurn.tenant_key, func.sum(UnpaidTurn.charge)).group_by(UnpaidTurn.tenant_key),
        select(Wallet.tenant_key, -Wallet.balance).where(*overdrawn),
    ):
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
        by_id = select(Tenant.key).order_by(Tenant.id.desc() if descending else Tenant.id)
        if order == "id":
            return self.of(self._tx.scalars(by_id.offset(offset).limit(limit)).all())
        wanted, sign = offset + limit, -1 if descending else 1
        figures = self._figures(order, wanted if descending else None)
        tenants = select(Tenant.key).order_by(Tenant.id)
        # Where enough tenants come before those with nothing, no other need be read.
        ahead = sorted(sign * figure for figure in figures.values() if sign * figure < 0)
        if len(ahead) >= wanted:
            first = (key for key, figure in figures.items() if sign * figure <= ahead[wanted - 1])
            tenants = tenants.where(among(Tenant.key, first))
        # As one array, since ten thousand rows take longer to load than to find.
        as_one = func.to_json(func.array(tenants.scalar_subquery()), type_=JSON)
        keys = self._tx.scalars(select(as_one)).one()
        return self.of(nsmallest(wanted, keys, lambda key: sign * figures.get(key, 0))[offset:])

    def largest(self, limit: int) -> list[Account]:
        """By their spend in this month or the last, whichever is more."""
        most: Counter[int] = Counter()
        for month in self._months.values():
            most |= Counter(self._revenue.spending(month, limit))
        keys = sorted(most, key=lambda key: (-most[key], key))[:limit]
        keys += self._tx.scalars(select(Tenant.key).order_by(Tenant.id).limit(limit))
        return self.of(list(dict.fromkeys(keys))[:limit])

    def _figures(self, order: str, largest: int | None) -> Mapping[int, Nanos]:
        if order == "balance":
            held = select(Wallet.tenant_key, Wallet.balance).where(Wallet.balance != 0)
            return dict(self._tx.execute(held).all())
        return (
            self.debts if order == "owed" else self._revenue.spending(self._months[order], largest)
        )

    def of(self, keys: Sequence[int]) -> list[Account]:
        """In the order given."""
        tx = self._tx
        both = select(Tenant, Wallet, wallets.UNBILLED).where(
            Wallet.tenant_key == Tenant.key, Tenant.key.in_(keys)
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
