"""Closing a postpaid month into an invoice."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from decimal import Decimal

import msgspec
from sqlalchemy import func, select

from engine.core import deployment
from engine.core.database import Database, Tx
from engine.core.models.corrections import Correction, CorrectionSum
from engine.core.models.invoices import Collection, Invoice, Line
from engine.core.models.tenants import Tenant, Wallet
from engine.core.periods import DAY, day_of, month_of, next_month, previous_month, start_of
from engine.errors import Invalid, Unavailable
from engine.invoicing import receivables
from engine.money import format_amount
from engine.tenants import alerts, wallets

GRACE = timedelta(hours=1)
_BEFORE_ALL = date(2000, 1, 1)

log = logging.getLogger(__name__)


def _latest(tx: Tx, tenant_key: int) -> Invoice | None:
    theirs = select(Invoice).where(Invoice.tenant_key == tenant_key)
    return tx.scalar(theirs.order_by(Invoice.period.desc()).limit(1))


def _lines(tx: Tx, which: str, params: dict[str, object]) -> list[Line]:
    rows = tx.plain.tuples(
        f"""SELECT date_trunc('month', day::timestamp)::date, item, meter_id IS NOT NULL, unit_price,
                   count(*), sum(coalesce(units, 1)), sum(charge)
            FROM usage_events
            WHERE tenant = %(tenant)s AND accrual_id IS NOT NULL AND day < %(end)s AND {which}
            GROUP BY 1, 2, 3, 4""",
        params,
    )
    return [
        Line(month, item, metered, price and Decimal(price), count, units, amount)
        for month, item, metered, price, count, units, amount in rows
    ]


def claimed(
    tx: Tx, tenant: Tenant, previous: Invoice | None, period: date, cutoff: int
) -> list[Line]:
    """The lines of the invoice that follows `previous`."""
    return _usage(tx, tenant, previous, period, cutoff) + _corrections(tx, tenant.key, previous)


def _corrections(tx: Tx, tenant_key: int, previous: Invoice | None) -> list[Line]:
    """Those that were made while `previous` was the latest invoice."""
    closed_until = next_month(previous.period) if previous else None
    first_month = select(func.min(CorrectionSum.month)).where(
        CorrectionSum.tenant_key == tenant_key, CorrectionSum.correction_id == Correction.id
    )
    made = select(Correction, first_month.scalar_subquery()).where(
        Correction.tenant_key == tenant_key,
        Correction.postpaid,
        Correction.closed_until.is_not_distinct_from(closed_until),
    )
    return [
        Line(month, f"Correction: {c.reason}", False, None, c.count, c.count, -c.amount, c.id)
        for c, month in tx.execute(made.order_by(Correction.created_at, Correction.id))
    ]


def _usage(
    tx: Tx, tenant: Tenant, previous: Invoice | None, period: date, cutoff: int
) -> list[Line]:
    """Every row up to `cutoff` that occurred before the month ended and is on no earlier invoice."""
    start, end = next_month(previous.period) if previous else _BEFORE_ALL, next_month(period)
    params: dict[str, object] = {
        "tenant": tenant.key,
        "start": start,
        "end": end,
        "cutoff": cutoff,
        # A row belongs to the month of its `day` column. These bounds, a day wider, only let
        # the index on `occurred_at` be used.
        "since": start_of(start - DAY, tenant.zone),
        "until": start_of(end + DAY, tenant.zone),
        "after": previous.cutoff if previous else 0,
    }
    in_time = "day >= %(start)s AND occurred_at BETWEEN %(since)s AND %(until)s"
    # Adding zero keeps the planner off the index on `id`, which would walk the whole history.
    lines = _lines(tx, f"{in_time} AND id + 0 <= %(cutoff)s", params)
    if previous:
        # No lower time bound: a straggler from any closed month belongs on this invoice.
        lines += _lines(tx, "late AND id > %(after)s AND id <= %(cutoff)s", params)
    return merged(lines)


def merged(lines: list[Line]) -> list[Line]:
    """One line for each month, item and price: the latest month first."""
    totals: dict[tuple[int, str, bool, Decimal], Line] = {}
    for line in lines:
        key = -line.month.toordinal(), line.item, line.metered, line.unit_price or Decimal(0)
        if (total := totals.setdefault(key, line)) is not line:
            total.count += line.count
            total.units += line.units
            total.amount += line.amount
    return [totals[key] for key in sorted(totals)]


def has_ended(tenant: Tenant, period: date, now: datetime) -> bool:
    return start_of(next_month(period), tenant.zone) <= now


def close(database: Database, tenant: Tenant, period: date, now: datetime) -> list[Invoice]:
    """Close a month, after each earlier one that is still open and has usage. Returns the new
    invoices, oldest first.

    A month without usage gets an invoice only if the tenant was postpaid in it.
    """
    if not has_ended(tenant, period, now):
        raise Invalid(f"{period:%Y-%m} has not ended in {tenant.timezone}", "period")
    end = next_month(period)
    for _ in range(10):
        # The bulk is totalled with no lock: rows up to a committed last_id never change.
        with database.transaction() as tx:
            previous = _latest(tx, tenant.key)
            if previous and previous.period >= period:
                return []
            seen = tx.get_one(Wallet, tenant.key).last_id
            lines = _usage(tx, tenant, previous, period, seen)

        with database.transaction() as tx:
            wallet = wallets.lock(tx, tenant.key)
            if wallet.closed_until != (next_month(previous.period) if previous else None):
                continue  # Another close came first, and claimed some of what was totalled.
            if wallet.last_id > seen:
                params = {"tenant": tenant.key, "end": end, "seen": seen}
                lines = merged(lines + _lines(tx, "id > %(seen)s", params))

            months = {line.month for line in lines if not previous or line.month > previous.period}
            began = wallet.postpaid_since or tenant.created_at
            was_postpaid = wallet.postpaid and began < start_of(end, tenant.zone)
            given_back = _corrections(tx, tenant.key, previous)
            if was_postpaid or ((lines or given_back) and not months):
                months.add(period)
            issued = []
            for month in sorted(months):
                own = [line for line in lines if line.month <= month] + given_back
                lines, given_back = [line for line in lines if line.month > month], []
                issued.append(previous := _issue(tx, wallet, previous, month, own, now))
            return issued
    raise Unavailable("other closes of this tenant kept coming first")


def _issue(
    tx: Tx, wallet: Wallet, previous: Invoice | None, period: date, lines: list[Line], now: datetime
) -> Invoice:
    currency = deployment.load(tx).currency
    total, carried_in = sum(line.amount for line in lines), previous.carried_out if previous else 0
    due = (total + carried_in) // currency.step * currency.step
    due = due if due >= currency.smallest_payment else 0
    invoice = Invoice(
        tenant_key=wallet.tenant_key,
        period=period,
        cutoff=wallet.last_id,
        total=total,
        carried_in=carried_in,
        amount_due=due,
        lines=msgspec.to_builtins(lines),
        closed_at=now,
    )
    tx.add(invoice)
    wallet.closed_until = next_month(period)
    tx.flush()
    if due:
        tx.add(Collection(tenant_key=wallet.tenant_key, period=period, next_attempt_at=func.now()))
        receivables.post_issued(tx, invoice)
    if lines or due:
        alerts.announce(
            tx,
            wallet.tenant_key,
            alerts.INVOICE_CLOSED,
            f"{period:%Y-%m}",
            f"The invoice for {period:%B %Y} is closed, with {currency.say(due)} due.",
            invoice_id=invoice.id,
            period=f"{period:%Y-%m}",
            total=format_amount(total),
            amount_due=format_amount(due),
        )
    return invoice


def billable(tx: Tx) -> list[tuple[Tenant, date | None]]:
    """Tenants that are postpaid or have postpaid usage to invoice, and how far each is closed."""
    found = tx.execute(
        select(Tenant, Wallet.closed_until)
        .select_from(Wallet)
        .join(Tenant, Tenant.key == Wallet.tenant_key)
        .where(Wallet.postpaid | ((Wallet.accrued > 0) & (wallets.UNBILLED != 0)))
        .order_by(Tenant.id)
    )
    return [(tenant, closed_until) for tenant, closed_until in found]


@dataclass(frozen=True, slots=True)
class Closing:
    tenant: Tenant
    invoices: list[Invoice] = field(default_factory=list)
    error: Exception | None = None


def try_close(database: Database, tenant: Tenant, period: date, now: datetime) -> Closing:
    """One tenant's failure must not stop the others."""
    try:
        return Closing(tenant, close(database, tenant, period, now))
    except Exception as error:
        return Closing(tenant, error=error)


def close_due(database: Database, now: datetime) -> Iterator[Closing]:
    """Close each tenant's latest month that ended over an hour ago, and after its creation."""
    with database.transaction(read_only=True) as tx:
        candidates = billable(tx)
    for tenant, closed_until in candidates:
        first = max(month_of(day_of(tenant.created_at, tenant.zone)), closed_until or _BEFORE_ALL)
        last = previous_month(month_of(day_of(now - GRACE, tenant.zone)))
        if first <= last:
            closing = try_close(database, tenant, last, now)
            if closing.error:
                log.error("could not close %s of %s", last, tenant.id, exc_info=closing.error)
            yield closing
