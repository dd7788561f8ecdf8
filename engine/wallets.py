"""Locking wallets, and what each has to spend."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, datetime
from zoneinfo import ZoneInfo

from msgspec import Struct

from engine.db import Tx, as_array
from engine.money import Nanos
from engine.pricing.book import Edition, PriceBook
from engine.tenants import Tenant


class Wallet(Struct, gc=False):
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
) -> tuple[dict[str, Wallet], Edition | None]:
    """Lock in key order. Without `wait`, wallets that others have locked are left out."""
    by_key = {tenant.tenant: tenant for tenant in tenants}
    if not by_key:
        return {}, None
    rows = tx.tuples(_LOCK if wait else _LOCK + " SKIP LOCKED", [as_array(by_key)], hot=True)
    wallets = {by_key[row[0]].id: Wallet(by_key[row[0]].zone, *row[:-1]) for row in rows}
    return wallets, prices.at_version(tx, rows[0][-1]) if rows else None


@dataclass(frozen=True, slots=True)
class Standing:
    """A wallet as a reader sees it."""

    postpaid: bool
    suspended: bool
    balance: Nanos
    held: Nanos
    unpaid: Nanos
    unbilled: Nanos
    last_id: int

    @property
    def available(self) -> Nanos:
        return self.balance - self.held if not self.postpaid else self.balance


def standing(tx: Tx, tenant: int, now: datetime) -> Standing:
    [row] = tx.tuples(
        """SELECT postpaid, suspended, balance,
             (SELECT coalesce(sum(amount), 0) FROM holds
              WHERE tenant = %(t)s AND expires_at > %(now)s),
             (SELECT coalesce(sum(charge), 0) FROM unpaid_turns WHERE tenant = %(t)s),
             accrued - (SELECT coalesce(sum(total), 0) FROM invoices WHERE tenant = %(t)s),
             last_id
           FROM wallets WHERE tenant = %(t)s""",
        {"t": tenant, "now": now},
    )
    return Standing(*row)
