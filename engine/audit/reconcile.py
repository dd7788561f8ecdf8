"""`reconcile`: everything derived from the books against the books, from one snapshot."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import batched
from typing import NamedTuple

import msgspec
from msgspec import Struct
from sqlalchemy import select

from engine.audit import continuous, rollup_checksums, verify
from engine.audit.against_stripe import Drift, compare_with_stripe
from engine.core.database import Database, Tx
from engine.core.models.deployment import Reconciliation
from engine.core.models.invoices import Invoice
from engine.core.models.tenants import Tenant
from engine.core.paging import Page, Window, keyset, page_of
from engine.core.periods import next_month
from engine.core.queries import among
from engine.errors import NotFound, Problem
from engine.invoicing import closing
from engine.money import Nanos, format_amount
from engine.reporting import rollups
from engine.reporting.rollups import GRAIN, Span
from engine.stripe_api.account import StripeAccount
from engine.tenants import alerts
from engine.tenants.alerts import Raised

BOOKS = "books"
# The usage rollups, the revenue rollups, wallets and invoices, and last of all Stripe.
STEPS = 4
EPOCH, MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_TENANTS_PER_STATEMENT = 200
_ROWS_PER_STATEMENT = 500_000
_FIGURES = {
    2: "revenue",
    3: "provider cost",
    4: "revenue from meters",
    0: "number of rows",
    1: "number of estimates",
}
_USAGE_TOTALS = """
    SELECT tenant, coalesce(sum(charge) FILTER (WHERE entry_id IS NOT NULL), 0),
           count(accrual_id), count(*) FILTER (WHERE late),
           coalesce(sum(charge) FILTER (
               WHERE accrual_id IS NOT NULL AND (id <= cutoff AND day < until) IS NOT TRUE), 0)
    FROM usage_events LEFT JOIN (
        SELECT DISTINCT ON (tenant) tenant, cutoff, (period + interval '1 month')::date AS until
        FROM invoices ORDER BY tenant, period DESC) latest USING (tenant)
    GROUP BY tenant"""


class _UsageTotals(NamedTuple):
    debited: Nanos = 0
    postpaid: int = 0
    late: int = 0
    uninvoiced: Nanos = 0


class Findings(Struct):
    """`unchecked` says why Stripe could not be compared. `rebuilt` means that the rollups which
    had drifted were made again, as is done only from rows that `verify` finds sound."""

    ran_at: datetime
    drifts: list[Drift]
    postpaid_events: int
    late_events: int
    unreported_holds: int
    unreported_amount: Nanos
    rebuilt: bool = False
    unchecked: str | None = None


def reconcile(
    account: StripeAccount, now: datetime, progress: Callable[[int], object] = lambda steps: None
) -> Findings:
    """Compare, store the findings, and rebuild any rollup that drifted. The ledger is only read."""
    database = account.database
    with database.transaction(read_only=True, snapshot=True) as tx:
        # Unlike every other job, this one reads whole tables.
        tx.plain.run("SET LOCAL enable_seqscan = on")
        tenants = {tenant.key: tenant for tenant in tx.scalars(select(Tenant))}
        stale = list(_rollups(tx))
        progress(1)
        revenue = list(_revenue(tx))
        progress(1)
        usage: dict[int, _UsageTotals] = defaultdict(_UsageTotals)
        usage.update((key, _UsageTotals(*sums)) for key, *sums in tx.plain.tuples(_USAGE_TOTALS))
        [(holds, held)] = tx.plain.tuples(
            "SELECT count(*), coalesce(sum(amount), 0) FROM holds WHERE expires_at <= %s", [now]
        )
        drifts = [*_wallets(tx, usage), *_invoices(tx, tenants, usage)]
        suspects = {drift.key for drift in (*stale, *revenue, *drifts)}
        suspects |= {mark.tenant_key for mark in continuous.faults(tx)}
    progress(1)

    # Where a rollup and its rows differ, it may be the rows that were changed.
    faults = list(_faults(database, [tenants[key] for key in suspects & tenants.keys()], now))
    unsound = {drift.key for drift in faults}
    stale = [drift for drift in stale if drift.key not in unsound]
    for key in {drift.key for drift in stale}:
        _rebuild_usage(database, key)
    if unsound & {drift.key for drift in revenue}:
        revenue = []
    elif revenue:
        _rebuild_revenue(database)
    drifts = [*faults, *stale, *revenue, *drifts]

    unchecked = None
    try:
        drifts += compare_with_stripe(account)
    except Problem as problem:
        unchecked = str(problem)
    for drift in drifts:
        drift.tenant = tenants[drift.key].id if drift.key in tenants else None
    postpaid, late = (
        sum(getattr(u, name) for u in usage.values()) for name in ("postpaid", "late")
    )
    findings = Findings(now, drifts, postpaid, late, holds, held, bool(stale or revenue), unchecked)
    with database.transaction() as tx:
        tx.add(Reconciliation(ran_at=now, report=msgspec.to_builtins(findings)))
        alerts.announce_all(tx, (_alert(drift) for drift in drifts if drift.check != BOOKS))
    return findings


def _alert(drift: Drift) -> Raised:
    data: dict[str, object] = {"check": drift.check, "amount": format_amount(drift.amount)}
    crossing = f"{drift.check} {drift.subject} {drift.amount}"
    return Raised(drift.key, alerts.DRIFT_FOUND, crossing, str(drift), data)


def _faults(database: Database, suspects: list[Tenant], now: datetime) -> Iterator[Drift]:
    for tenant in suspects:
        checked = verify.check(database, tenant, verify.Position(), None)
        with database.transaction() as tx:
            continuous.record(tx, tenant, checked, now, now)
        if fault := checked.fault:
            yield Drift(tenant.key, BOOKS, f"{fault.row} {fault.problem}", "", 0)


def runs(tx: Tx, window: Window) -> Page[Findings]:
    edge = [EPOCH + key[0] * MICROSECOND] if (key := window.key(1)) else None
    stored = tx.scalars(
        keyset(select(Reconciliation.report), window, [Reconciliation.ran_at], edge)
    )
    return page_of([msgspec.convert(report, Findings) for report in stored], window, run_id)


def run_id(findings: Findings) -> str:
    return str((findings.ran_at - EPOCH) // MICROSECOND)


def run(tx: Tx, wanted: str | None) -> Findings | None:
    """The run with this `run_id` or, without one, the latest."""
    if wanted is None:
        return next(iter(runs(tx, Window(1)).rows), None)
    [number] = Window(cursor=wanted).key(1) or [0]
    if (stored := tx.get(Reconciliation, EPOCH + number * MICROSECOND)) is None:
        raise NotFound("there is no such run")
    return msgspec.convert(stored.report, Findings)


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


def _rollups(tx: Tx) -> Iterator[Drift]:
    for batch in _batches(tx, rollup_checksums.differing(tx)):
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
            rollups.span_params(batch) | {"tenants": [span.tenant for span in batch]},
        ):
            yield Drift(tenant, "rollup", "the dashboard rollup", "its usage rows", amount)


def _revenue(tx: Tx) -> Iterator[Drift]:
    expected = rollups.revenue(tx, None)
    stored = {
        tuple(row[:3]): list(row[3:]) for row in tx.plain.tuples("SELECT * FROM revenue_rollups")
    }
    for key in sorted(expected.keys() | stored.keys(), key=str):
        ours, theirs = stored.get(key, [0] * 5), expected.get(key, [0] * 5)
        if ours != theirs:
            grouping, month, name = key
            tenant = int(name) if grouping == "tenant" else alerts.NO_TENANT
            # Only an amount of money can be shown as the difference.
            figure, n = next(((f, n) for n, f in _FIGURES.items() if ours[n] != theirs[n]))
            what = f"the {figure} in the revenue rollup for {month:%Y-%m}"
            what += "" if tenant else f" and {name}"
            yield Drift(tenant, "revenue", what, "its usage rows", (ours[n] - theirs[n]) * (n > 1))


def _wallets(tx: Tx, usage: dict[int, _UsageTotals]) -> Iterator[Drift]:
    for tenant, balance, total, debited in tx.plain.tuples(
        """SELECT tenant, balance, coalesce(total, 0), coalesce(debited, 0) FROM wallets
           LEFT JOIN (SELECT tenant, sum(amount) AS total,
                             -sum(amount) FILTER (WHERE kind = 'usage') AS debited
                      FROM ledger_entries GROUP BY tenant) l USING (tenant)"""
    ):
        if balance != total:
            yield Drift(tenant, "wallet", "the wallet", "its ledger", balance - total)
        if off := usage[tenant].debited - debited:
            yield Drift(tenant, "usage", "the sum of the usage rows", "the ledger's debits", off)


def _invoices(
    tx: Tx, tenants: dict[int, Tenant], usage: dict[int, _UsageTotals]
) -> Iterator[Drift]:
    accrued = dict(tx.plain.tuples("SELECT tenant, accrued FROM wallets"))
    for keys in batched(accrued, _TENANTS_PER_STATEMENT, strict=False):
        issued = select(Invoice).where(among(Invoice.tenant_key, keys)).order_by(Invoice.period)
        corrected, latest = closing.corrections(tx, keys), dict[int, Invoice]()
        for invoice in tx.scalars(issued).all():
            previous = latest.get(key := invoice.tenant_key)
            used = closing.usage_lines(tx, tenants[key], previous, invoice.period, invoice.cutoff)
            given_back = corrected.get((key, next_month(previous.period) if previous else None), [])
            off = invoice.total - sum(line.amount for line in used + given_back)
            if off or used + given_back != invoice.read_lines():
                yield Drift(key, "invoice", f"invoice {invoice.id}", "its events", off)
            if off := invoice.carried_in - (previous.carried_out if previous else 0):
                yield Drift(key, "invoice", f"the carry into {invoice.id}", "what was left", off)
            accrued[key] -= invoice.total - sum(line.amount for line in given_back)
            latest[key] = invoice
        for key in keys:
            if off := accrued[key] - usage[key].uninvoiced:
                yield Drift(key, "unbilled", "the unbilled total", "its events", off)


def _rebuild_usage(database: Database, tenant: int) -> None:
    with database.transaction() as tx:
        rollups.lock(tx)
        mark = tx.plain.value("SELECT rolled_id FROM rollup_marks WHERE tenant = %s", [tenant])
        tx.plain.run("DELETE FROM usage_rollups WHERE tenant = %s", [tenant])
        for spans in rollups.by_shard(tx, [Span(tenant, 0, mark)]):
            rollups.add_usage(tx, spans)


def _rebuild_revenue(database: Database) -> None:
    with database.transaction() as tx:
        rollups.lock(tx)
        tx.plain.run("DELETE FROM revenue_rollups")
        rollups.add_revenue(tx, rollups.revenue(tx, None))
