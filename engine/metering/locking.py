"""The first step of the debit and of the guard: locking many wallets in one statement."""

from collections.abc import Iterable
from datetime import date
from zoneinfo import ZoneInfo

from msgspec import Struct

from engine.core.database import Tx
from engine.core.models.tenants import Tenant
from engine.core.plain_sql import as_array
from engine.money import Nanos
from engine.pricing.book import Edition, PriceBook


class LockedWallet(Struct, gc=False):
    """A locked wallet. The transaction keeps these figures current as it decides each item."""

    zone: ZoneInfo
    tenant: int
    postpaid: bool
    suspended: bool
    balance: Nanos
    last_id: int
    refusals: int
    closed_until: date | None
    held: Nanos = 0

    @property
    def available(self) -> Nanos:
        return self.balance - self.held


_LOCK = """
    SELECT tenant, postpaid, suspended, balance, last_id, refusals, closed_until,
           (SELECT version FROM price_book)
    FROM wallets WHERE tenant = ANY (%s::int[]) ORDER BY tenant FOR UPDATE"""


def lock(
    tx: Tx, prices: PriceBook, tenants: Iterable[Tenant], *, wait: bool
) -> tuple[dict[str, LockedWallet], Edition | None]:
    """Lock in key order. Without `wait`, wallets that others have locked are left out."""
    by_key = {tenant.key: tenant for tenant in tenants}
    if not by_key:
        return {}, None
    rows = tx.plain.tuples(_LOCK if wait else _LOCK + " SKIP LOCKED", [as_array(by_key)], hot=True)
    wallets = {by_key[row[0]].id: LockedWallet(by_key[row[0]].zone, *row[:-1]) for row in rows}
    return wallets, prices.at_version(tx, rows[0][-1]) if rows else None
