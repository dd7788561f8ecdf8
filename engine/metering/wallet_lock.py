"""The lock that the debit and the guard take: many wallets, in one statement."""

from collections.abc import Collection
from datetime import date
from zoneinfo import ZoneInfo

from msgspec import Struct

from engine.core.database import Tx
from engine.core.plain_sql import as_array
from engine.money import Nanos
from engine.pricing.book import Edition, PriceBook
from engine.tenants.cache import KnownTenant


class LockedWallet(Struct, gc=False):
    """The transaction keeps these figures current as it decides each item."""

    zone: ZoneInfo
    key: int
    postpaid: bool
    suspended: bool
    balance: Nanos
    last_id: int
    refusals: int
    closed_until: date | None
    rate_card: str
    held: Nanos = 0

    @property
    def available(self) -> Nanos:
        return self.balance - self.held


# In key order, so that two transactions cannot each wait for the other.
_LOCK = """
    SELECT tenant, postpaid, suspended, balance, last_id, refusals, closed_until, rate_card,
           (SELECT version FROM price_book)
    FROM wallets WHERE tenant = ANY (%s::int[]) ORDER BY tenant FOR UPDATE"""
_LOCK_IF_FREE = _LOCK + " SKIP LOCKED"


class WalletLock:
    """Asked for at once, and sent together with the reads that are queued behind it. Without
    `wait`, wallets that others have locked are left out."""

    def __init__(self, tx: Tx, tenants: Collection[KnownTenant], *, wait: bool) -> None:
        self._tx, self._tenants = tx, {tenant.key: tenant for tenant in tenants}
        self._locking = tx.plain.queue(_LOCK if wait else _LOCK_IF_FREE, [as_array(self._tenants)])

    def wallets(self) -> dict[str, LockedWallet]:
        """By tenant id."""
        found = ((self._tenants[row[0]], row) for row in self._locking.rows)
        return {tenant.id: LockedWallet(tenant.zone, *row[:-1]) for tenant, row in found}

    def book(self, prices: PriceBook) -> Edition:
        """The prices as of the lock, which must have taken at least one wallet."""
        return prices.at_version(self._tx, self._locking.rows[0][-1])
