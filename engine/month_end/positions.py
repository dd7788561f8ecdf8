"""Every tenant's totals at the end of a UTC month, or now. Read them in one snapshot.

The worker stores each month once it has ended. Any other position is worked out from the latest
one stored, the payments since, and the wallets less what was posted after the month's end. So the
work grows with the tenants and one month's payments, and not with the usage rows.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import JSON, cast, func, select
from sqlalchemy.dialects.postgresql import insert

from engine.core import deployment, sharding
from engine.core.database import Database, Tx
from engine.core.models.corrections import Correction
from engine.core.models.deployment import DeploymentStamp
from engine.core.models.month_end import StoredMonth
from engine.core.models.rollups import RevenueRollup
from engine.core.models.tenants import Tenant
from engine.core.periods import month_of, next_month
from engine.core.plain_sql import as_json
from engine.money import Nanos
from engine.month_end.totals import Posted, Totals
from engine.reporting import rollups
from engine.reporting.rollups import Span

JOB = "month end"
# No transaction that posts lasts this long, so by then all of the month is committed.
GRACE = timedelta(minutes=10)
_NEVER, _ALWAYS = datetime(9999, 1, 1, tzinfo=UTC), datetime(2000, 1, 1, tzinfo=UTC)


def end_of(month: date) -> datetime:
    return datetime.combine(next_month(month), time(), UTC)


@dataclass(frozen=True, slots=True)
class Position:
    """`usage_by_month` is all the usage posted so far, by the month that it happened in."""

    totals: dict[int, Totals]
    usage_by_month: dict[date, Nanos]


def _last_before(table: str, posted: str) -> str:
    """SQL for the number of wallet `w`'s last row before `end`. It walks back from the latest."""
    rows = f"FROM {table} WHERE tenant = w.tenant AND id > 0"
    return f"""CASE WHEN (SELECT {posted} {rows} ORDER BY id LIMIT 1) < %(end)s
        THEN (SELECT id {rows} AND {posted} < %(end)s ORDER BY id DESC LIMIT 1) ELSE 0 END"""


# Rows are posted in the order of their numbers. `upto` is the last number before `end`.
_EDGES = f"""
    SELECT w.tenant, edge.upto, w.last_id, edge.rolled_id, w.accrued,
           CASE edge.upto WHEN w.last_id THEN w.balance WHEN 0 THEN 0 ELSE coalesce((
               SELECT balance_after FROM ledger_entries WHERE tenant = w.tenant AND id <= edge.upto
               ORDER BY id DESC LIMIT 1), 0) END
    FROM wallets w, LATERAL (
        SELECT rolled_id, CASE WHEN w.posted_at < %(end)s THEN w.last_id ELSE least(
            w.last_id,
            CASE WHEN w.last_seq > 0 THEN (
                SELECT min(id) - 1 FROM ledger_entries WHERE tenant = w.tenant
                AND id > {_last_before("ledger_entries", "posted_at")}) END,
            CASE WHEN w.accrued > 0 THEN (
                SELECT min(id) - 1 FROM accruals WHERE tenant = w.tenant
                AND id > {_last_before("usage_events", "recorded_at")}) END
        ) END AS upto FROM rollup_marks WHERE tenant = w.tenant OFFSET 0) edge
    WHERE w.last_id > 0"""

_PAYMENTS = """
    SELECT w.tenant, e.id, e.kind, e.amount, e.balance_after, t.purpose, t.amount, p.discount,
           p.paid, p.tax, p.fee
    FROM wallets w LEFT JOIN month_ends m ON m.tenant = w.tenant AND m.month = %(base)s,
    LATERAL (SELECT * FROM ledger_entries WHERE tenant = w.tenant AND topup_id IS NOT NULL
             AND id > coalesce(m.last_id, 0) OFFSET 0) e,
    LATERAL (SELECT * FROM topups WHERE tenant = w.tenant AND id = e.topup_id OFFSET 0) t,
    LATERAL (SELECT * FROM payments WHERE tenant = w.tenant AND topup_id = e.topup_id OFFSET 0) p
    WHERE w.last_seq > 0"""

_RECEIVABLES = """
    SELECT tenant, period, (min(posted_at) AT TIME ZONE 'UTC')::date, sum(invoiced), sum(added),
           sum(collected), sum(credited), sum(written_off), sum(returned)
    FROM receivable_entries WHERE posted_at >= %(start)s AND posted_at < %(end)s
    GROUP BY tenant, period"""


class _Edge(NamedTuple):
    tenant: int
    upto: int
    last_id: int
    rolled_id: int
    accrued: Nanos
    balance: Nanos


def first_month(tx: Tx) -> date:
    """The UTC month in which the first tenant was made, or else the present one."""
    began = func.coalesce(func.min(Tenant.created_at), func.now())
    return month_of(tx.scalars(select(began)).one().astimezone(UTC).date())


def at_end_of(tx: Tx, month: date) -> Position:
    # Nothing is posted before the first tenant is made, and no such month is ever stored.
    return _position(tx, month)[0] if month >= first_month(tx) else Position({}, {})


def now(tx: Tx) -> Position:
    return _position(tx, None)[0]


def _position(tx: Tx, month: date | None) -> tuple[Position, list[_Edge]]:
    stored = select(StoredMonth).where(StoredMonth.month <= (month or _NEVER.date()))
    base = tx.scalar(stored.order_by(StoredMonth.month.desc()).limit(1))
    totals = defaultdict(Totals, _stored(tx, base.month) if base else {})
    if base and base.month == month:
        return Position(totals, msgspec.convert(base.usage_by_month, dict[date, Nanos])), []
    params = {
        "base": base.month if base else _ALWAYS.date(),
        "start": end_of(base.month) if base else _ALWAYS,
        "end": end_of(month) if month else _NEVER,
    }
    edges = [_Edge(*row) for row in tx.plain.tuples(_EDGES, params)]
    _add_wallets(tx, totals, edges, params)
    _add_receivables(tx, totals, params)
    return Position(totals, _add_usage(tx, totals, edges)), edges


def _stored(tx: Tx, month: date) -> dict[int, Totals]:
    whole = "SELECT json_object_agg(tenant, totals)::text FROM month_ends WHERE month = %s"
    return msgspec.json.decode(tx.plain.value(whole, [month]) or "{}", type=dict[int, Totals])


def _add_wallets(
    tx: Tx, totals: dict[int, Totals], edges: list[_Edge], params: dict[str, Any]
) -> None:
    upto, step = {edge.tenant: edge.upto for edge in edges}, deployment.load(tx).currency.step
    for key, number, *entry in sorted(tx.plain.tuples(_PAYMENTS, params)):
        if number <= upto.get(key, 0):
            totals[key].post(Posted(*entry), step)
    for edge in edges:
        if edge.upto:
            totals[edge.tenant].spend_down_to(edge.balance)


def _add_receivables(tx: Tx, totals: dict[int, Totals], params: dict[str, Any]) -> None:
    for (
        key,
        period,
        day,
        invoiced,
        added,
        collected,
        credited,
        written_off,
        returned,
    ) in tx.plain.tuples(_RECEIVABLES, params):
        each = totals[key]
        each.invoiced += invoiced
        each.added += added
        each.collected += collected
        each.credited += credited
        each.written_off += written_off
        each.stripe_took += collected
        each.returned += returned
        owed, issued = each.owed.pop(period, (0, day))
        if owed := owed + invoiced + added - collected - credited - written_off:
            each.owed[period] = owed, issued
    given_back = select(Correction.tenant_key, func.sum(Correction.amount)).where(
        Correction.postpaid, Correction.created_at < params["end"]
    )
    for key, amount in tx.execute(given_back.group_by(Correction.tenant_key)):
        totals[key].postpaid_corrections = amount


def _usage_in(tx: Tx, spans: list[Span]) -> Iterator[tuple[int, date, bool, Nanos]]:
    """By tenant, the month that it happened in, and whether it is postpaid."""
    for group in sharding.each(tx, (s for s in spans if s.after < s.upto), lambda s: s.tenant):
        yield from tx.plain.tuples(
            f"""SELECT tenant, {rollups.MONTH}, postpaid, sum(charge)
                FROM ({rollups.SPANNED}) spanned GROUP BY 1, 2, 3""",
            rollups.span_params(group),
        )


def _add_usage(tx: Tx, totals: dict[int, Totals], edges: list[_Edge]) -> dict[date, Nanos]:
    """All the usage so far, less what was posted after the edges. A tenant that had none by then
    is left out whole, without reading its rows."""
    begun, later = [e for e in edges if e.upto], [str(e.tenant) for e in edges if not e.upto]
    by_month: Counter[date] = Counter()
    sums = select(RevenueRollup.month, func.sum(RevenueRollup.charge)).group_by(RevenueRollup.month)
    by_month.update(dict(tx.execute(sums.where(RevenueRollup.grouping == "model")).all()))
    if later:
        theirs = RevenueRollup.key.in_(select(func.json_array_elements_text(cast(later, JSON))))
        left_out = sums.where(RevenueRollup.grouping == "tenant", theirs)
        by_month.subtract(dict(tx.execute(left_out).all()))
    for _, month, _, charge in _usage_in(
        tx, [Span(e.tenant, e.rolled_id, e.last_id) for e in begun]
    ):
        by_month[month] += charge

    for edge in begun:
        totals[edge.tenant].postpaid_usage = edge.accrued
    afterwards = [Span(edge.tenant, edge.upto, edge.last_id) for edge in begun]
    for key, month, postpaid, charge in _usage_in(tx, afterwards):
        by_month[month] -= charge
        totals[key].postpaid_usage -= charge if postpaid else 0
    return {month: charge for month, charge in by_month.items() if charge}


def store_ended(database: Database) -> list[date]:
    """Store each month that has ended, oldest first. It goes by the database's clock, as posting
    does. Returns the months."""
    done: list[date] = []
    while True:
        with database.transaction(read_only=True, snapshot=True) as tx:
            latest = tx.scalar(select(func.max(StoredMonth.month)))
            began, clock = tx.execute(select(DeploymentStamp.created_at, func.now())).one()
            month = next_month(latest) if latest else month_of(began.astimezone(UTC).date())
            if clock < end_of(month) + GRACE:
                return done
            position, edges = _position(tx, month)
        _store(database, month, position, {edge.tenant: edge.upto for edge in edges})
        done.append(month)


def _store(database: Database, month: date, position: Position, upto: dict[int, int]) -> None:
    rows = [
        {"month": month, "tenant": key, "last_id": upto.get(key, 0), "totals": totals}
        for key, totals in position.totals.items()
    ]
    usage = msgspec.to_builtins(position.usage_by_month, str_keys=True)
    mark = insert(StoredMonth).values(month=month, usage_by_month=usage).on_conflict_do_nothing()
    with database.transaction() as tx:
        # Another worker may have come first.
        if tx.scalar(mark.returning(StoredMonth.month)):
            # Without its last clause Citus would write this with COPY, which row security forbids.
            tx.plain.run(
                """INSERT INTO month_ends SELECT * FROM json_populate_recordset(NULL::month_ends, %s)
                   ON CONFLICT DO NOTHING""",
                [as_json(rows)],
            )
