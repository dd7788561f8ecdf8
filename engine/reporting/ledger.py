"""Reading a tenant's ledger, and its monthly statements."""

from dataclasses import dataclass
from datetime import date, datetime

from engine.core import ids
from engine.core.database import Tx
from engine.core.models.tenants import Tenant
from engine.core.paging import Page, Window, page_of
from engine.core.periods import DAY, next_month, start_of
from engine.core.plain_sql import Model
from engine.errors import NotFound
from engine.money import Nanos
from engine.reporting import digest
from engine.reporting.usage import FIRST_DAY, LAST_DAY

KINDS = ("topup", "usage", "refund", "dispute", "reinstatement")


class Entry(Model):
    table = "ledger_entries"
    tenant: int
    id: int
    seq: int
    kind: str
    amount: Nanos
    balance_after: Nanos
    posted_at: datetime
    usage_id: int | None
    topup_id: str | None

    @property
    def public_id(self) -> str:
        return ids.public(ids.ENTRY, self.tenant, self.id)

    @property
    def public_usage_id(self) -> str | None:
        return None if self.usage_id is None else ids.public(ids.USAGE, self.tenant, self.usage_id)


@dataclass(frozen=True, slots=True)
class Range:
    """The entries numbered above `after` and up to `upto`, of one kind or of all."""

    tenant: int
    after: int
    upto: int
    kind: str | None = None

    def params(self) -> dict[str, object]:
        return {"tenant": self.tenant, "after": self.after, "upto": self.upto, "kind": self.kind}

    def where(self) -> str:
        sql = "tenant = %(tenant)s AND id > %(after)s AND id <= %(upto)s"
        if self.kind is None:
            return sql
        indexed = "" if self.kind == "usage" else "AND topup_id IS NOT NULL"
        return f"{sql} AND kind = %(kind)s {indexed}"


# Entries are posted in the order of their numbers, so a search by halves needs no time index.
# OFFSET 0 makes `middle` a plain value: row security keeps arithmetic out of an index look-up.
_LAST_BEFORE = """
    WITH RECURSIVE halves (low, high) AS (
        SELECT 0::bigint, %(last)s::bigint
        UNION ALL
        SELECT CASE WHEN early THEN middle ELSE low END,
               CASE WHEN early THEN high ELSE middle - 1 END
        FROM halves, LATERAL (SELECT (low + high + 1) / 2 AS middle OFFSET 0) m, LATERAL (
            SELECT coalesce((SELECT posted_at < %(moment)s FROM ledger_entries
                             WHERE tenant = %(tenant)s AND id <= middle
                             ORDER BY id DESC LIMIT 1), true) AS early OFFSET 0) e
        WHERE low < high)
    SELECT max(low) FROM halves"""


def between(
    tx: Tx, tenant: Tenant, start: date | None, end: date | None, kind: str | None = None
) -> Range:
    """The entries posted on these days of the tenant's, both included."""
    last = tx.plain.value("SELECT last_id FROM wallets WHERE tenant = %s", [tenant.key])

    def before(day: date) -> int:
        moment = start_of(max(day, FIRST_DAY), tenant.zone)
        return int(
            tx.plain.value(_LAST_BEFORE, {"tenant": tenant.key, "last": last, "moment": moment})
        )

    after = before(start) if start else 0
    upto = before(min(end, LAST_DAY) + DAY) if end else last
    return Range(tenant.key, after, max(upto, after), kind)


def page(tx: Tx, span: Range, window: Window) -> Page[Entry]:
    key = window.key(1)
    rest = f"AND id {window.beyond} {key[0]:d}" if key else ""
    found = tx.plain.select(
        Entry,
        f"WHERE {span.where()} {rest} ORDER BY id {window.order} LIMIT {window.limit + 1:d}",
        span.params(),
    )
    return page_of(found, window, lambda entry: str(entry.id))


def by_numbers(tx: Tx, tenant: int, numbers: list[int]) -> list[Entry]:
    found = tx.plain.select(
        Entry, "WHERE tenant = %s AND id = ANY (%s::bigint[])", [tenant, numbers]
    )
    return sorted(found, key=lambda entry: numbers.index(entry.id))


def get(tx: Tx, tenant: int, entry_id: str) -> Entry:
    number = ids.number(entry_id, ids.ENTRY, tenant)
    if number is None or not (found := by_numbers(tx, tenant, [number])):
        raise NotFound("there is no such ledger entry")
    return found[0]


def of_topup(tx: Tx, tenant: int, topup_id: str) -> list[Entry]:
    return tx.plain.select(
        Entry, "WHERE tenant = %s AND topup_id = %s ORDER BY id", [tenant, topup_id]
    )


@dataclass(frozen=True, slots=True)
class Movement:
    """opening + topups - usage - reversals = closing."""

    opening: Nanos
    closing: Nanos
    last_seq: int
    counts: dict[str, int]
    amounts: dict[str, Nanos]

    @property
    def topups(self) -> Nanos:
        return self.amounts["topup"]

    @property
    def usage(self) -> Nanos:
        return -self.amounts["usage"]

    @property
    def reversals(self) -> Nanos:
        """Refunds and disputes, less what was reinstated."""
        return -sum(self.amounts[kind] for kind in ("refund", "dispute", "reinstatement"))


def movement(tx: Tx, span: Range) -> Movement:
    """Totals by kind. Usage is what the payments leave unexplained, so it is never summed."""

    def state(number: int) -> tuple[int, Nanos]:
        rest = "WHERE tenant = %s AND id <= %s ORDER BY id DESC LIMIT 1"
        entry = tx.plain.find(Entry, rest, [span.tenant, number])
        return (entry.seq, entry.balance_after) if entry else (0, 0)

    (first_seq, opening), (last_seq, closing) = state(span.after), state(span.upto)
    counts, amounts = dict.fromkeys(KINDS, 0), dict.fromkeys(KINDS, 0)
    for kind, count, amount in tx.plain.tuples(
        """SELECT kind, count(*), sum(amount) FROM ledger_entries
           WHERE tenant = %(tenant)s AND id > %(after)s AND id <= %(upto)s AND topup_id IS NOT NULL
           GROUP BY kind""",
        span.params(),
    ):
        counts[kind], amounts[kind] = count, amount
    counts["usage"] = last_seq - first_seq - sum(counts.values())
    amounts["usage"] = closing - opening - sum(amounts.values())
    return Movement(opening, closing, last_seq, counts, amounts)


@dataclass(frozen=True, slots=True)
class Statement:
    month: date
    movement: Movement
    payments: list[Entry]
    digest: str


def of_month(tx: Tx, tenant: Tenant, month: date) -> Range:
    return between(tx, tenant, month, next_month(month) - DAY)


def statement(tx: Tx, tenant: Tenant, month: date) -> Statement:
    """By when each entry was posted."""
    span = of_month(tx, tenant, month)
    moved = movement(tx, span)
    rest = f"WHERE {span.where()} AND topup_id IS NOT NULL ORDER BY id"
    payments = tx.plain.select(Entry, rest, span.params())
    return Statement(month, moved, payments, digest.up_to(tx, tenant.key, moved.last_seq).hex())
