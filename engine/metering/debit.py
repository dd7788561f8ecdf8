"""The debit. Every turn and meter event, prepaid or postpaid, is charged here and nowhere else."""

from collections.abc import Sequence
from datetime import UTC

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from engine.core import sharding
from engine.core.database import Tx
from engine.core.periods import day_of
from engine.core.plain_sql import as_array, as_json
from engine.errors import Problem, Unavailable
from engine.metering import charges, receipts, uncharged, unpaid
from engine.metering.batch import Batch
from engine.metering.keys import Key
from engine.metering.receipts import FirstReport
from engine.metering.refusals import short
from engine.metering.requests import Report, check_age
from engine.metering.unpaid import KeptTurn
from engine.metering.usage_rows import NewUsage
from engine.metering.wallet_lock import LockedWallet
from engine.outcomes import Billed, DebitOutcome, Locked, Refused
from engine.pricing import rate_cards

# No role may write usage or money itself. The first function inserts rows with ON CONFLICT DO
# NOTHING and returns those that are new. The second reads its amounts from those rows, checks
# them against the tenant's rate card, and fails unless it posts just as many as expected.
_GATE = f"SELECT insert_usage({sharding.ROUTE}, %(tenants)s::int[], %(rows)s::json)"
_POST = f"SELECT post_usage({sharding.ROUTE}, %(tenants)s::int[], %(count)s::int)"
_NUMBERS = msgspec.json.Decoder(list[tuple[int, int]])


class _Item(Struct, gc=False):
    """One report on its way through. `row` is its usage row, or why it cannot have one."""

    report: Report
    wallet: LockedWallet
    key: Key
    row: NewUsage | Refused
    outcome: DebitOutcome | None = None


def debit(batch: Batch, reports: Sequence[Report]) -> list[DebitOutcome | Locked]:
    """Charge each report as if it came alone, in list order. Final once the batch commits."""
    # 1. Lock the wallets.
    tx, locked = batch.tx, batch.lock()
    items = [_priced(batch, r, locked[r.tenant]) for r in reports if r.tenant in locked]

    billed: list[NewUsage] = []
    for group, may_fall_short in _split_by_cover(items):
        if may_fall_short:
            tx.plain.queue("SAVEPOINT gate")

        # 2. Insert the usage rows. This insert is the only idempotency gate.
        offered = _first_of_each_id(group)
        fresh = _insert(tx, list(offered.values()))

        # 3. An id whose row did not come back is a duplicate: it gets its first receipt.
        first = receipts.look_up(tx, {item.key for item in group} - fresh)

        # 4. Check the balance, failing closed.
        paid = [row for item in group if (row := _decide(batch, item, first))]
        if len(paid) != len(fresh) or any(offered[r.tenant, r.event_id] is not r for r in paid):
            # Too little: the usage rows roll back, and only those that are paid for return.
            tx.plain.command("ROLLBACK TO SAVEPOINT gate")
            _insert(tx, paid)
        billed += paid

    # 5. Decrement the wallets.  6. Append the ledger entries.  7. Link entries and rows.
    # A row that is not posted fails its foreign key at the commit.
    if billed:
        keys = as_array({row.tenant for row in billed})
        tx.plain.queue(_POST, {"tenants": keys, "count": len(billed)})

    if partly := [i for i in items if i.report.uncharged and isinstance(i.outcome, Billed)]:
        uncharged.record(tx, [(item.wallet.key, item.report) for item in partly], batch.now)
    decided = (item.outcome for item in items)
    return [(next(decided) if r.tenant in locked else None) or Locked() for r in reports]


def _priced(batch: Batch, report: Report, wallet: LockedWallet) -> _Item:
    key = wallet.key, report.event_id
    try:
        if kept := batch.reserved.unpaid.get(key):
            row = _as_first_reported(batch, kept, report)
        else:
            hold, card = batch.reserved.holds.get(key), batch.book.cards[wallet.rate_card]
            report.occurred_at = at = check_age(report.occurred_at, batch.now)
            row = charges.price(
                batch.tx, batch.book, card, report, hold.terms() if hold else None, at
            )
    except Problem as problem:
        # Held back until step 3, since an id already billed is never refused for price or age.
        return _Item(report, wallet, key, Refused.because(problem))

    wallet.last_id += 1
    row.tenant, row.id, row.late = wallet.key, wallet.last_id, False
    row.day = day_of(row.occurred_at, wallet.zone)
    row.entry_id, row.accrual_id = (None, row.id) if wallet.postpaid else (row.id, None)
    if wallet.postpaid:
        row.late = wallet.closed_until is not None and row.day < wallet.closed_until
    return _Item(report, wallet, key, row)


def _as_first_reported(batch: Batch, kept: KeptTurn, again: Report) -> NewUsage:
    """An unpaid turn keeps its first report, and the terms under which that came."""
    stored = kept.stored or unpaid.Stored()
    if stored.row is not None:
        row, again.uncharged = replace(stored.row), stored.uncharged
    else:
        report, card = stored.report or again, rate_cards.by_id(batch.tx, kept.card_id or 0)
        at = report.occurred_at.astimezone(UTC)
        row = charges.price(batch.tx, batch.book, card, report, stored.hold, at)
    row.reported_at = kept.reported_at
    return row


def _split_by_cover(items: list[_Item]) -> list[tuple[list[_Item], bool]]:
    """Set apart the wallets that may not cover all their items, so only they risk a rollback."""
    asked: dict[int, int] = {}
    at_risk = set()
    for item in items:
        wallet = item.wallet
        if not wallet.postpaid and isinstance(item.row, NewUsage):
            total = asked[wallet.key] = asked.get(wallet.key, 0) + item.row.charge
            if total > wallet.balance - wallet.held:
                at_risk.add(wallet.key)
    if not at_risk:
        return [(items, False)] if items else []
    groups = [([i for i in items if (i.key[0] in at_risk) == risk], risk) for risk in (False, True)]
    return [group for group in groups if group[0]]


def _first_of_each_id(items: list[_Item]) -> dict[Key, NewUsage]:
    rows: dict[Key, NewUsage] = {}
    for item in items:
        if isinstance(item.row, NewUsage):
            rows.setdefault(item.key, item.row)
    return rows


def _insert(tx: Tx, rows: list[NewUsage]) -> set[Key]:
    """The keys of the rows that were new."""
    if not rows:
        return set()
    params = {"tenants": as_array({row.tenant for row in rows}), "rows": as_json(rows)}
    [(inserted,)] = tx.plain.queue(_GATE, params).rows
    numbers = set(_NUMBERS.decode(inserted))
    return {(row.tenant, row.event_id) for row in rows if (row.tenant, row.id) in numbers}


def _decide(batch: Batch, item: _Item, first: dict[Key, FirstReport]) -> NewUsage | None:
    """Settle one item against what its wallet has left. Returns its row if it is paid for.

    `first` gains each id that is billed.
    """
    report, wallet, key, row = item.report, item.wallet, item.key, item.row
    reserved, refusals = batch.reserved, batch.refusals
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
        own, kept = reserved.live(key), reserved.unpaid.get(key)
        usable = wallet.balance - wallet.held + (own.amount if own else 0)
        if kept and kept.card_id is None and kept.stored and kept.stored.row:
            # It was left unpaid earlier in this batch, and that first report stands.
            row = replace(kept.stored.row, id=row.id, entry_id=row.id)
        if row.charge > usable:
            if key in reserved.holds:
                # The wallet's count of refusals rises with this one, so it orders unpaid turns.
                reserved.keep_unpaid(wallet, key, KeptTurn.of(row, report, wallet.refusals))
            refused = short(batch.book.currency, row.charge, usable, unpaid=key in reserved.unpaid)
            item.outcome = refusals.note(wallet, report.event_id, request, refused)
            return None
        wallet.balance -= row.charge

    if reserved.holds or reserved.unpaid:
        reserved.release(wallet, key)
        reserved.unpaid.pop(key, None)
    receipt = row.receipt(None if wallet.postpaid else wallet.balance)
    first[key] = FirstReport(receipt, row.provider, row.item, row.units)
    item.outcome = Billed(receipt)
    return row


def rehearse(tx: Tx) -> None:
    """The debit's own statements, for no rows. They take every table lock that a debit needs."""
    sharding.route_to(tx, 0)
    tx.plain.run("SET LOCAL lock_timeout = '1s'")
    if tx.plain.value(
        "SELECT pg_is_in_recovery() OR current_setting('transaction_read_only')::bool"
    ):
        raise Unavailable("the database is read-only")
    nobody = {"tenants": "{0}", "rows": "[]", "count": 0}
    for statement in (_GATE, _POST, "DELETE FROM holds WHERE tenant = 0 AND expires_at > now()"):
        tx.plain.run(statement, nobody)
