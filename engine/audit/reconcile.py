"""`reconcile`: everything derived from the books against the books, from one snapshot."""

from collections.abc import Callable, Iterator
from datetime import datetime

from msgspec import Struct
from sqlalchemy import select

from engine.audit.against_stripe import Drift, compare_with_stripe
from engine.core.database import Database, Tx
from engine.core.models.tenants import Tenant
from engine.core.periods import next_month
from engine.core.plain_sql import as_json
from engine.invoicing import closing, invoices
from engine.money import Nanos, format_amount
from engine.reporting import rollups
from engine.reporting.rollups import GRAIN, Span
from engine.stripe_api.account import StripeAccount
from engine.tenants import alerts

_ROWS_PER_STATEMENT = 500_000


class Report(Struct):
    ran_at: datetime
    drifts: list[Drift]
    postpaid_events: int
    late_events: int
    unreported_holds: int
    unreported_amount: Nanos
    rebuilt: bool = False


def reconcile(
    account: StripeAccount, now: datetime, progress: Callable[[int], object] = lambda rows: None
) -> Report:
    """Compare, store the report, and rebuild any rollup that drifted. The ledger is only read."""
    database = account.database
    with database.transaction(read_only=True, snapshot=True) as tx:
        # Unlike every other job, this one reads whole tables.
        tx.plain.run("SET LOCAL enable_seqscan = on")
        tenants = {tenant.key: tenant for tenant in tx.scalars(select(Tenant))}
        marks = tx.plain.tuples("SELECT tenant, 0, rolled_id FROM rollup_marks ORDER BY tenant")
        spans = [Span(*mark) for mark in marks]
        stale = list(_rollups(tx, spans, progress))
        revenue = list(_revenue(tx, spans))
        [(postpaid, late)] = tx.plain.tuples(
            "SELECT count(accrual_id), count(*) FILTER (WHERE late) FROM usage_events"
        )
        [(holds, held)] = tx.plain.tuples(
            "SELECT count(*), coalesce(sum(amount), 0) FROM holds WHERE expires_at <= %s", [now]
        )
        drifts = [*stale, *revenue, *_wallets(tx), *_invoices(tx, tenants)]
    drifts += compare_with_stripe(account)
    for drift in drifts:
        drift.tenant = tenants[drift.key].id if drift.key in tenants else None

    for key in {drift.key for drift in stale}:
        _rebuild_usage(database, key)
    if revenue:
        _rebuild_revenue(database)
    report = Report(now, drifts, postpaid, late, holds, held, bool(stale or revenue))
    with database.transaction() as tx:
        tx.plain.run("INSERT INTO reconciliations VALUES (%s, %s)", [now, as_json(report)])
        for drift in drifts:
            amount = format_amount(drift.amount)
            crossing = f"{drift.check} {drift.subject} {drift.amount}"
            alerts.announce(
                tx,
                drift.key,
                alerts.DRIFT_FOUND,
                crossing,
                str(drift),
                check=drift.check,
                amount=amount,
            )
    return report


def _batches(tx: Tx, spans: list[Span]) -> Iterator[list[Span]]:
    for shard in rollups.by_shard(tx, spans):
        batch, rows = [], 0
        for span in shard:
            batch.append(span)
            rows += span.upto
            if rows >= _ROWS_PER_STATEMENT:
                yield batch
                batch, rows = [], 0
        if batch:
            yield batch


def _rollups(tx: Tx, spans: list[Span], progress: Callable[[int], object]) -> Iterator[Drift]:
    for batch in _batches(tx, spans):
        for tenant, amount in tx.plain.tuples(
            f"""SELECT tenant, (array_agg(charge ORDER BY facet, abs(charge) DESC))[1] FROM (
                    SELECT tenant, facet, sum(charge) AS charge FROM (
                        SELECT tenant, facet, {GRAIN}, count, charge FROM usage_rollups
                        WHERE tenant = ANY (%(tenants)s::int[])
                        UNION ALL
                        SELECT tenant, facet, {GRAIN}, -count, -charge FROM ({rollups.summed()}) s
                    ) both_sides
                    GROUP BY tenant, facet, {GRAIN} HAVING sum(count) <> 0 OR sum(charge) <> 0
                ) differing GROUP BY tenant""",
            rollups.span_params(tx, batch) | {"tenants": [span.tenant for span in batch]},
        ):
            yield Drift(tenant, "rollup", "the dashboard rollup", "its usage rows", amount)
        progress(sum(span.upto for span in batch))


def _revenue(tx: Tx, spans: list[Span]) -> Iterator[Drift]:
    expected = rollups.revenue(tx, spans)
    stored = {
        tuple(row[:3]): list(row[3:]) for row in tx.plain.tuples("SELECT * FROM revenue_rollups")
    }
    for key in sorted(expected.keys() | stored.keys(), key=str):
        ours, theirs = stored.get(key, [0] * 4), expected.get(key, [0] * 4)
        if ours != theirs:
            grouping, month, name = key
            tenant = int(name) if grouping == "tenant" else alerts.NO_TENANT
            what = f"the revenue rollup for {month:%Y-%m}" + ("" if tenant else f" and {name}")
            yield Drift(tenant, "revenue", what, "its usage rows", ours[2] - theirs[2])


def _wallets(tx: Tx) -> Iterator[Drift]:
    for tenant, amount in tx.plain.tuples(
        """SELECT tenant, balance - coalesce(total, 0) FROM wallets
           LEFT JOIN (SELECT tenant, sum(amount) AS total FROM ledger_entries GROUP BY tenant) l
               USING (tenant)
           WHERE balance <> coalesce(total, 0)"""
    ):
        yield Drift(tenant, "wallet", "the wallet", "its ledger", amount)


def _invoices(tx: Tx, tenants: dict[int, Tenant]) -> Iterator[Drift]:
    for key, accrued in tx.plain.tuples(
        """SELECT tenant, accrued FROM wallets w
           WHERE postpaid OR accrued <> 0 OR closed_until IS NOT NULL
              OR EXISTS (SELECT FROM accruals a WHERE a.tenant = w.tenant)"""
    ):
        previous = None
        for invoice in invoices.of_tenant(tx, key):
            lines = closing.claimed(tx, tenants[key], previous, invoice.period, invoice.cutoff)
            off = invoice.total - sum(line.amount for line in lines)
            if off or lines != invoice.read_lines():
                yield Drift(key, "invoice", f"invoice {invoice.id}", "its events", off)
            if off := invoice.carried_in - (previous.carried_out if previous else 0):
                yield Drift(key, "invoice", f"the carry into {invoice.id}", "what was left", off)
            accrued -= invoice.total
            previous = invoice
        uninvoiced = tx.plain.value(
            """SELECT coalesce(sum(charge), 0) FROM usage_events
               WHERE tenant = %s AND id > 0 AND accrual_id IS NOT NULL AND (id > %s OR day >= %s)""",
            [key, previous.cutoff, next_month(previous.period)] if previous else [key, 0, None],
        )
        if accrued != uninvoiced:
            yield Drift(key, "unbilled", "the unbilled total", "its events", accrued - uninvoiced)


def _rebuild_usage(database: Database, tenant: int) -> None:
    with database.transaction() as tx:
        rollups.lock(tx)
        mark = tx.plain.value("SELECT rolled_id FROM rollup_marks WHERE tenant = %s", [tenant])
        tx.plain.run("DELETE FROM usage_rollups WHERE tenant = %s", [tenant])
        rollups.add_usage(tx, [Span(tenant, 0, mark)])


def _rebuild_revenue(database: Database) -> None:
    with database.transaction() as tx:
        rollups.lock(tx)
        spans = [
            Span(*row) for row in tx.plain.tuples("SELECT tenant, 0, rolled_id FROM rollup_marks")
        ]
        tx.plain.run("DELETE FROM revenue_rollups")
        rollups.add_revenue(tx, rollups.revenue(tx, spans))
