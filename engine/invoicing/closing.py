"""Closing a postpaid month into an invoice."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import batched

import msgspec
from sqlalchemy import func, insert, select
from sqlalchemy.dialects.postgresql import distinct_on

from engine.core import deployment, sharding
from engine.core.database import Database, Tx
from engine.core.models.corrections import Correction, CorrectionSum
from engine.core.models.invoices import Collection, Invoice, Line
from engine.core.models.tenants import Tenant, Wallet
from engine.core.periods import DAY, day_of, month_of, next_month, previous_month, start_of
from engine.core.queries import among
from engine.errors import Invalid, Unavailable
from engine.invoicing import receivables
from engine.money import Currency, format_amount
from engine.tenants import alerts, wallets

GRACE = timedelta(hours=1)
# The debits of this many tenants wait while their invoices are written.
_TOGETHER = 25
_BEFORE_ALL = date(2000, 1, 1)

log = logging.getLogger(__name__)


def _latest(tx: Tx, keys: list[int]) -> dict[int, Invoice]:
    theirs = select(Invoice).where(among(Invoice.tenant_key, keys))
    newest = theirs.order_by(Invoice.tenant_key, Invoice.period.desc())
    return {
        each.tenant_key: each for each in tx.scalars(newest.ext(distinct_on(Invoice.tenant_key)))
    }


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


def corrections(tx: Tx, keys: Sequence[int]) -> dict[tuple[int, date | None], list[Line]]:
    """Each correction's line, by its tenant and how far that was closed when it was made. The
    next invoice has it."""
    first_month = select(func.min(CorrectionSum.month)).where(
        CorrectionSum.tenant_key == Correction.tenant_key,
        CorrectionSum.correction_id == Correction.id,
    )
    made = select(Correction, first_month.scalar_subquery()).where(
        among(Correction.tenant_key, keys), Correction.postpaid
    )
    lines = defaultdict(list)
    for c, month in tx.execute(made.order_by(Correction.created_at, Correction.id)):
        lines[c.tenant_key, c.closed_until].append(
            Line(month, f"Correction: {c.reason}", False, None, c.count, c.count, -c.amount, c.id)
        )
    return lines


def usage_lines(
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
    for _ in range(10):
        if closed := _close_together(database, [(tenant, period)], now):
            return closed[tenant.key]
    raise Unavailable("other closes of this tenant kept coming first")


def _close_together(
    database: Database, asked: Sequence[tuple[Tenant, date]], now: datetime
) -> dict[int, list[Invoice]]:
    """Each tenant's new invoices. It leaves out any for which another close came first and, among
    several, any whose wallet is busy, since the others' debits would wait with it."""
    keys = [tenant.key for tenant, _ in asked]
    theirs = among(Wallet.tenant_key, keys)
    closed: dict[int, list[Invoice]] = {}
    totalled = []
    # The bulk is totalled with no lock: rows up to a committed last_id never change.
    with database.transaction() as tx:
        latest = _latest(tx, keys)
        seen = dict(tx.execute(select(Wallet.tenant_key, Wallet.last_id).where(theirs)).all())
        for tenant, period in asked:
            if (previous := latest.get(tenant.key)) and previous.period >= period:
                closed[tenant.key] = []
            else:
                lines = usage_lines(tx, tenant, previous, period, seen[tenant.key])
                totalled.append((tenant, period, previous, lines))
    if not totalled:
        return closed

    with database.transaction() as tx:
        currency = deployment.load(tx).currency
        locked = wallets.lock_all(tx, keys, skip_busy=len(keys) > 1)
        corrected = corrections(tx, keys)
        for tenant, period, previous, lines in totalled:
            wallet = locked.get(tenant.key)
            if not wallet or wallet.closed_until != (previous and next_month(previous.period)):
                continue
            if wallet.last_id > seen[tenant.key]:
                params = {"tenant": tenant.key, "end": next_month(period), "seen": seen[tenant.key]}
                lines = merged(lines + _lines(tx, "id > %(seen)s", params))
            given_back = corrected.get((tenant.key, wallet.closed_until), [])
            closed[tenant.key] = []
            for month, own in _by_month(tenant, wallet, previous, period, lines, given_back):
                previous = _invoice(currency, wallet, previous, month, own, now)
                closed[tenant.key].append(previous)
        _issue(tx, currency, locked, [*each for each in closed.values()])
    return closed


def _by_month(
    tenant: Tenant,
    wallet: Wallet,
    previous: Invoice | None,
    period: date,
    lines: list[Line],
    given_back: list[Line],
) -> Iterator[tuple[date, list[Line]]]:
    """The months that get an invoice, oldest first, each with its lines."""
    months = {line.month for line in lines if not previous or line.month > previous.period}
    began = wallet.postpaid_since or tenant.created_at
    was_postpaid = wallet.postpaid and began < start_of(next_month(period), tenant.zone)
    if was_postpaid or ((lines or given_back) and not months):
        months.add(period)
    for month in sorted(months):
        yield month, [line for line in lines if line.month <= month] + given_back
        lines, given_back = [line for line in lines if line.month > month], []


def _invoice(
    currency: Currency,
    wallet: Wallet,
    previous: Invoice | None,
    period: date,
    lines: list[Line],
    now: datetime,
) -> Invoice:
    total, carried_in = sum(line.amount for line in lines), previous.carried_out if previous else 0
    due = (total + carried_in) // currency.step * currency.step
    return Invoice(
        tenant_key=wallet.tenant_key,
        period=period,
        cutoff=wallet.last_id,
        total=total,
        carried_in=carried_in,
        amount_due=due if due >= currency.smallest_payment else 0,
        lines=msgspec.to_builtins(lines),
        closed_at=now,
    )


def _issue(tx: Tx, currency: Currency, locked: dict[int, Wallet], invoices: list[Invoice]) -> None:
    """Store them, queue those with something due for Stripe, and tell the tenants."""
    tx.add_all(invoices)
    for invoice in invoices:
        locked[invoice.tenant_key].closed_until = next_month(invoice.period)
    tx.flush()
    if due := [invoice for invoice in invoices if invoice.amount_due]:
        rows = [{"tenant_key": each.tenant_key, "period": each.period} for each in due]
        tx.execute(insert(Collection).values(next_attempt_at=func.now()), rows)
        receivables.post_issued(tx, due)
    alerts.announce_all(
        tx, (_alert(currency, each) for each in invoices if each.lines or each.amount_due)
    )


def _alert(currency: Currency, invoice: Invoice) -> alerts.Raised:
    period, due = invoice.period, invoice.amount_due
    return alerts.Raised(
        invoice.tenant_key,
        alerts.INVOICE_CLOSED,
        f"{period:%Y-%m}",
        f"The invoice for {period:%B %Y} is closed, with {currency.say(due)} due.",
        {
            "invoice_id": invoice.id,
            "period": f"{period:%Y-%m}",
            "total": format_amount(invoice.total),
            "amount_due": format_amount(due),
        },
    )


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


def close_each(
    database: Database, asked: Sequence[tuple[Tenant, date]], now: datetime
) -> Iterator[Closing]:
    """Close each tenant's month, several to a transaction. One's failure stops no other."""
    for shard in sharding.apart(database, asked, lambda each: each[0].key):
        for group in batched(shard, _TOGETHER, strict=False):
            ended = [(tenant, month) for tenant, month in group if has_ended(tenant, month, now)]
            try:
                closed = _close_together(database, ended, now) if len(ended) > 1 else {}
            except Exception as error:
                log.info("closing %s tenants one by one, after: %s", len(ended), error)
                closed = {}
            for tenant, month in group:
                try:
                    if tenant.key not in closed:
                        closed[tenant.key] = close(database, tenant, month, now)
                except Exception as error:
                    yield Closing(tenant, error=error)
                else:
                    yield Closing(tenant, closed[tenant.key])


def close_due(database: Database, now: datetime) -> Iterator[Closing]:
    """Close each tenant's latest month that ended over an hour ago, and after its creation."""
    with database.transaction(read_only=True) as tx:
        candidates = billable(tx)
    due = []
    for tenant, closed_until in candidates:
        first = max(month_of(day_of(tenant.created_at, tenant.zone)), closed_until or _BEFORE_ALL)
        if first <= (last := previous_month(month_of(day_of(now - GRACE, tenant.zone)))):
            due.append((tenant, last))
    for closing in close_each(database, due, now):
        if closing.error:
            log.error("could not close the month of %s", closing.tenant.id, exc_info=closing.error)
        yield closing
