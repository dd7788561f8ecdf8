"""Reading a tenant's ledger, and its monthly statements."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date

from sqlalchemy import BigInteger, Select, bindparam, case, func, literal, select, true

from engine.core import ids
from engine.core.database import Tx
from engine.core.models.books import Entry
from engine.core.models.invoices import Invoice
from engine.core.models.tenants import Tenant, Wallet
from engine.core.paging import Page, Window, keyset, page_of
from engine.core.periods import DAY, next_month, start_of
from engine.core.queries import Prepared, read_only
from engine.errors import NotFound
from engine.money import Nanos
from engine.reporting import digest
from engine.reporting.filters import FIRST_DAY, LAST_DAY

KINDS = ("topup", "usage", "refund", "dispute", "reinstatement")

# Naming this lets a query use the small index of the entries that are not usage.
_IS_PAYMENT = Entry.topup_id.is_not(None)


@dataclass(frozen=True, slots=True)
class Range:
    """The entries numbered above `after` and up to `upto`, of one kind or of all."""

    tenant_key: int
    after: int
    upto: int
    kind: str | None = None

    def entries(self) -> Select[Entry]:
        found = select(Entry).where(
            Entry.tenant_key == self.tenant_key, Entry.id > self.after, Entry.id <= self.upto
        )
        if self.kind is None:
            return found
        return found.where(Entry.kind == self.kind, true() if self.kind == "usage" else _IS_PAYMENT)


def _search_by_halves() -> Select[int]:
    """The number of the last entry that was posted before `moment`, or else 0.

    Entries are posted in the order of their numbers, so this needs no index by time. OFFSET 0
    makes each step's result a plain value: row security keeps arithmetic out of an index look-up.
    """
    ends = literal(0, BigInteger).label("low"), bindparam("last", type_=BigInteger).label("high")
    halves = select(*ends).cte("halves", recursive=True)
    low, high = halves.c.low, halves.c.high
    split = select(((low + high + 1) // 2).label("middle")).correlate(halves).offset(0).lateral()
    middle = split.c.middle
    before = (
        select(Entry.posted_at < bindparam("moment"))
        .where(Entry.tenant_key == bindparam("tenant_key"), Entry.id <= middle)
        .order_by(Entry.id.desc())
        .limit(1)
        .correlate(split)
    )
    probe = select(func.coalesce(before.scalar_subquery(), True).label("early")).offset(0).lateral()
    early = probe.c.early
    step = select(case((early, middle), else_=low), case((early, high), else_=middle - 1))
    step = step.select_from(halves.join(split, true()).join(probe, true())).where(low < high)
    return select(func.max(halves.union_all(step).c.low))


_LAST_BEFORE = Prepared(_search_by_halves())
_LAST = Prepared(select(Wallet.last_id).where(Wallet.tenant_key == bindparam("tenant_key")))
_STATE_AT = Prepared(
    select(Entry.seq, Entry.balance_after)
    .where(Entry.tenant_key == bindparam("tenant_key"), Entry.id <= bindparam("number"))
    .order_by(Entry.id.desc())
    .limit(1)
)


def last_number(tx: Tx, tenant_key: int) -> int:
    """Every usage row and entry up to this number is committed."""
    return _LAST.run(tx, tenant_key=tenant_key)[0][0]


def _last_before(tx: Tx, tenant: Tenant, last: int, day: date) -> int:
    moment = start_of(max(day, FIRST_DAY), tenant.zone)
    return _LAST_BEFORE.run(tx, tenant_key=tenant.key, last=last, moment=moment)[0][0]


def between(
    tx: Tx, tenant: Tenant, start: date | None, end: date | None, kind: str | None = None
) -> Range:
    """The entries posted on these days of the tenant's, both included."""
    last = last_number(tx, tenant.key)
    after = _last_before(tx, tenant, last, start) if start else 0
    upto = _last_before(tx, tenant, last, min(end, LAST_DAY) + DAY) if end else last
    return Range(tenant.key, after, max(upto, after), kind)


def of_months(tx: Tx, tenant: Tenant, months: Sequence[date]) -> dict[date, Range]:
    last = last_number(tx, tenant.key)
    edges = {d: _last_before(tx, tenant, last, d) for d in {*months, *map(next_month, months)}}
    return {month: Range(tenant.key, edges[month], edges[next_month(month)]) for month in months}


def in_order(span: Range, window: Window) -> Select[Entry]:
    return keyset(span.entries(), window, [Entry.id], window.key(1))


def page(tx: Tx, span: Range, window: Window) -> Page[Entry]:
    return page_of(read_only(tx, in_order(span, window)), window, lambda entry: str(entry.id))


def by_numbers(tx: Tx, tenant_key: int, numbers: list[int]) -> list[Entry]:
    """In the order given."""
    found = tx.scalars(select(Entry).where(Entry.tenant_key == tenant_key, Entry.id.in_(numbers)))
    return sorted(found, key=lambda entry: numbers.index(entry.id))


def get(tx: Tx, tenant_key: int, entry_id: str) -> Entry:
    number = ids.number(entry_id, ids.ENTRY, tenant_key)
    if number is None or (entry := tx.get(Entry, (tenant_key, number))) is None:
        raise NotFound("there is no such ledger entry")
    return entry


def of_topup(tx: Tx, tenant_key: int, topup_id: str) -> list[Entry]:
    found = select(Entry).where(Entry.tenant_key == tenant_key, Entry.topup_id == topup_id)
    return list(tx.scalars(found.order_by(Entry.id)))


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


def _state_at(tx: Tx, tenant_key: int, number: int) -> tuple[int, Nanos]:
    """How many entries there were at this number, and the balance."""
    found = _STATE_AT.run(tx, tenant_key=tenant_key, number=number)
    return found[0] if found else (0, 0)


def movement(tx: Tx, span: Range) -> Movement:
    """Totals by kind. Usage is what the payments leave unexplained, so it is never summed."""
    first_seq, opening = _state_at(tx, span.tenant_key, span.after)
    last_seq, closing = _state_at(tx, span.tenant_key, span.upto)
    counts, amounts = dict.fromkeys(KINDS, 0), dict.fromkeys(KINDS, 0)
    payments = replace(span, kind=None).entries().where(_IS_PAYMENT)
    by_kind = payments.with_only_columns(Entry.kind, func.count(), func.sum(Entry.amount))
    for kind, count, amount in tx.execute(by_kind.group_by(Entry.kind)):
        counts[kind], amounts[kind] = count, amount
    counts["usage"] = last_seq - first_seq - sum(counts.values())
    amounts["usage"] = closing - opening - sum(amounts.values())
    return Movement(opening, closing, last_seq, counts, amounts)


@dataclass(frozen=True, slots=True)
class Statement:
    """`invoiced` says that the tenant has postpaid usage, which no statement holds. `invoice_id`
    is this month's invoice, if there is one."""

    month: date
    movement: Movement
    payments: list[Entry]
    digest: str
    invoiced: bool
    invoice_id: str | None

    @property
    def only_invoiced(self) -> bool:
        """The wallet had never been used, so its figures would all be zero."""
        return self.invoiced and not self.movement.last_seq


def statement(tx: Tx, tenant: Tenant, month: date) -> Statement:
    """By when each entry was posted."""
    span = of_months(tx, tenant, [month])[month]
    moved = movement(tx, span)
    payments = list(tx.scalars(span.entries().where(_IS_PAYMENT).order_by(Entry.id)))
    wallet, invoice = tx.get_one(Wallet, tenant.key), tx.get(Invoice, (tenant.key, month))
    return Statement(
        month,
        moved,
        payments,
        digest.up_to(tx, tenant.key, moved.last_seq).hex(),
        wallet.postpaid or wallet.accrued > 0,
        invoice.id if invoice else None,
    )
