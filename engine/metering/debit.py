"""The debit. Every turn and meter event, prepaid or postpaid, is charged here and nowhere else."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from engine.core.database import Tx
from engine.core.models.tenants import Tenant
from engine.core.periods import day_of
from engine.core.plain_sql import as_array, as_json, columns
from engine.errors import Problem
from engine.metering import charges, locking, receipts, uncharged
from engine.metering.holds import Commitments, Key
from engine.metering.locking import LockedWallet
from engine.metering.receipts import FirstReport
from engine.metering.refusals import Refusals
from engine.metering.requests import Report, check_age
from engine.metering.usage_rows import NewUsage
from engine.outcomes import Billed, DebitOutcome, Locked, Refused
from engine.pricing.book import Edition, PriceBook

_GATE = f"""
    INSERT INTO usage_events ({columns(NewUsage)})
    SELECT {columns(NewUsage)} FROM json_populate_recordset(NULL::usage_events, %s::json)
    ON CONFLICT (tenant, event_id) DO NOTHING RETURNING tenant, event_id"""


class _Item(Struct, gc=False):
    """One report on its way through. `row` is its usage row, or why it cannot have one."""

    report: Report
    wallet: LockedWallet
    key: Key
    row: NewUsage | Refused
    outcome: DebitOutcome | None = None


def debit(
    tx: Tx,
    prices: PriceBook,
    tenants: Mapping[str, Tenant],
    reports: Sequence[Report],
    now: datetime,
    *,
    wait: bool = True,
) -> list[DebitOutcome | Locked]:
    """Charge each report as if it came alone, in list order. Final once `tx` commits."""
    # 1. Lock the wallets.
    locked, book = locking.lock(tx, prices, tenants.values(), wait=wait)
    if book is None:
        return [Locked()] * len(reports)
    mine = [(r, locked[r.tenant]) for r in reports if r.tenant in locked]
    promised = Commitments(tx, locked.values(), {(w.tenant, r.event_id) for r, w in mine}, now)
    refusals = Refusals(tx, book.currency, now)
    items = [_priced(tx, book, promised, report, wallet, now) for report, wallet in mine]

    billed: list[NewUsage] = []
    for group, may_fall_short in _split_by_cover(items):
        if may_fall_short:
            tx.plain.command("SAVEPOINT gate")

        # 2. Insert the usage rows. This insert is the only idempotency gate.
        offered = _first_of_each_id(group)
        fresh = _insert(tx, list(offered.values()))

        # 3. An id whose row did not come back is a duplicate: it gets its first receipt.
        first = receipts.look_up(tx, {item.key for item in group} - fresh)

        # 4. Check the balance, failing closed.
        kept: dict[Key, NewUsage] = {}
        paid = [row for item in group if (row := _decide(item, first, kept, promised, refusals))]
        if len(paid) != len(fresh) or any(offered[r.tenant, r.event_id] is not r for r in paid):
            # Too little: the usage rows roll back, and only those that are paid for return.
            tx.plain.command("ROLLBACK TO SAVEPOINT gate")
            _insert(tx, paid)
        billed += paid

    # 5. Decrement the wallets.  6. Append the ledger entries.  7. Link entries and rows.
    # No role may do these itself. The function reads its amounts from the rows just inserted,
    # and a row that it did not link fails its foreign key at the commit.
    if billed:
        keys = as_array({row.tenant for row in billed})
        route = tx.plain.route(billed[0].tenant)
        posted = tx.plain.value("SELECT post_usage(%s::int, %s::int[])", [route, keys], hot=True)
        if posted != len(billed):
            raise RuntimeError(f"{len(billed)} usage rows were accepted, but {posted} posted")

    promised.save()
    refusals.save()
    if partly := [i for i in items if i.report.uncharged and isinstance(i.outcome, Billed)]:
        uncharged.record(tx, [(item.wallet.tenant, item.report) for item in partly], now)
    decided = (item.outcome for item in items)
    return [(next(decided) if r.tenant in locked else None) or Locked() for r in reports]


def _priced(
    tx: Tx,
    book: Edition,
    promised: Commitments,
    report: Report,
    wallet: LockedWallet,
    now: datetime,
) -> _Item:
    key = wallet.tenant, report.event_id
    try:
        if unpaid := promised.unpaid.get(key):
            kept = unpaid.kept()
            row = charges.price(tx, book, kept.report, kept.hold, kept.report.occurred_at)
            report.uncharged = kept.report.uncharged
        else:
            hold = promised.holds.get(key)
            report.occurred_at = at = check_age(report.occurred_at, now)
            row = charges.price(tx, book, report, hold.terms() if hold else None, at)
    except Problem as problem:
        # Held back until step 3, since an id already billed is never refused for price or age.
        return _Item(report, wallet, key, Refused.because(problem))

    wallet.last_id += 1
    row.tenant, row.id, row.late = wallet.tenant, wallet.last_id, False
    row.day = day_of(row.occurred_at, wallet.zone)
    if wallet.postpaid:
        row.accrual_id = row.id
        row.late = wallet.closed_until is not None and row.day < wallet.closed_until
    else:
        row.entry_id = row.id
    return _Item(report, wallet, key, row)


def _split_by_cover(items: list[_Item]) -> list[tuple[list[_Item], bool]]:
    """Set apart the wallets that may not cover all their items, so only they risk a rollback."""
    asked: dict[int, int] = {}
    short = set()
    for item in items:
        wallet = item.wallet
        if not wallet.postpaid and isinstance(item.row, NewUsage):
            total = asked[wallet.tenant] = asked.get(wallet.tenant, 0) + item.row.charge
            if total > wallet.balance - wallet.held:
                short.add(wallet.tenant)
    if not short:
        return [(items, False)]
    groups = [([i for i in items if (i.key[0] in short) == risk], risk) for risk in (False, True)]
    return [group for group in groups if group[0]]


def _first_of_each_id(items: list[_Item]) -> dict[Key, NewUsage]:
    rows: dict[Key, NewUsage] = {}
    for item in items:
        if isinstance(item.row, NewUsage):
            rows.setdefault(item.key, item.row)
    return rows


def _insert(tx: Tx, rows: list[NewUsage]) -> set[Key]:
    return set(tx.plain.tuples(_GATE, [as_json(rows)], hot=True)) if rows else set()


def _decide(
    item: _Item,
    first: dict[Key, FirstReport],
    kept: dict[Key, NewUsage],
    promised: Commitments,
    refusals: Refusals,
) -> NewUsage | None:
    """Settle one item against what its wallet has left. Returns its row if it is paid for.

    `first` gains each id that is billed, and `kept` each that is left unpaid.
    """
    report, wallet, key, row = item.report, item.wallet, item.key, item.row
    request = "turn" if report.units is None else "event"
    if earlier := first.get(key):
        item.outcome = duplicate = earlier.duplicate(report)
        if duplicate.differs_in:
            detail = f"already billed with another {duplicate.differs_in}"
            refusals.note(wallet, report.event_id, request, Refused("event_conflict", detail))
        return None
    if isinstance(row, Refused):
        item.outcome = refusals.note(wallet, report.event_id, request, row)
        return None

    if not wallet.postpaid:
        own = promised.live(key)
        usable = wallet.balance - wallet.held + (own.amount if own else 0)
        if key in kept:
            row = replace(kept[key], id=row.id, entry_id=row.id)
        if row.charge > usable:
            if key in promised.holds:
                promised.keep_unpaid(wallet, key, row.charge, report)
                kept[key] = row
            refused = refusals.short(row.charge, usable, unpaid=key in promised.unpaid)
            item.outcome = refusals.note(wallet, report.event_id, request, refused)
            return None
        wallet.balance -= row.charge

    if promised.holds or promised.unpaid:
        promised.release(wallet, key)
        promised.unpaid.pop(key, None)
    receipt = row.receipt(None if wallet.postpaid else wallet.balance)
    first[key] = FirstReport(receipt, row.provider, row.item, row.units)
    item.outcome = Billed(receipt)
    return row
