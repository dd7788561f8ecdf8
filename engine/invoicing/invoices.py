"""Closing a postpaid month, and reading the invoices that result."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Struct
from sqlalchemy import func, select

from engine.core import deployment, ids
from engine.core.database import Database, Tx
from engine.core.models import invoices as models
from engine.core.models.tenants import Tenant, Wallet
from engine.core.periods import DAY, day_of, month_of, next_month, previous_month, start_of
from engine.core.plain_sql import Model, as_json, columns
from engine.errors import Invalid, Unavailable
from engine.metering.usage_rows import Usage
from engine.money import Nanos, format_amount
from engine.reporting.rollups import MONTH
from engine.tenants import alerts

GRACE = timedelta(hours=1)
_BEFORE_ALL = date(2000, 1, 1)

log = logging.getLogger(__name__)


class Line(Struct):
    """One model, or one meter at one price, in one month. A turn counts as one unit."""

    month: date
    item: str
    metered: bool
    unit_price: Decimal | None
    count: int
    units: int
    amount: Nanos


class Invoice(Model):
    table = "invoices"
    tenant: int
    period: date
    cutoff: int
    total: Nanos
    carried_in: Nanos
    amount_due: Nanos
    lines: list[Any]
    closed_at: datetime

    @property
    def id(self) -> str:
        return ids.invoice(self.tenant, self.period)

    @property
    def carried_out(self) -> Nanos:
        return self.total + self.carried_in - self.amount_due

    def read_lines(self) -> list[Line]:
        return msgspec.convert(self.lines, list[Line])

    def claims(self, row: Usage) -> bool:
        """Whether the row is on this invoice or an earlier one."""
        postpaid = row.accrual_id is not None
        return postpaid and row.id <= self.cutoff and month_of(row.day) <= self.period


class Collection(Model):
    """How an invoice stands with Stripe. An invoice that is carried forward has none."""

    table = "invoice_collections"
    tenant: int
    period: date
    status: str
    stripe_id: str | None
    hosted_url: str | None
    due_at: datetime | None
    attempt: int
    next_attempt_at: datetime | None
    problem: str | None


def of_tenant(tx: Tx, tenant: int) -> list[Invoice]:
    """Oldest first."""
    return tx.plain.select(Invoice, "WHERE tenant = %s ORDER BY period", [tenant])


def collections(tx: Tx, tenant: int) -> dict[date, Collection]:
    return {c.period: c for c in tx.plain.select(Collection, "WHERE tenant = %s", [tenant])}


def holding(invoices: list[Invoice], row: Usage) -> Invoice | None:
    """The invoice, of a tenant's invoices oldest first, that a row is on."""
    return next((invoice for invoice in invoices if invoice.claims(row)), None)


def _latest(tx: Tx, tenant: int) -> Invoice | None:
    return tx.plain.find(Invoice, "WHERE tenant = %s ORDER BY period DESC LIMIT 1", [tenant])


def _lines(tx: Tx, which: str, params: dict[str, object]) -> list[Line]:
    rows = tx.plain.tuples(
        f"""SELECT {MONTH}, item, meter_id IS NOT NULL, unit_price,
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
    """Every row up to `cutoff` that occurred before the month ended and is on no earlier invoice."""
    start, end = next_month(previous.period) if previous else _BEFORE_ALL, next_month(period)
    params: dict[str, object] = {
        "tenant": tenant.key,
        "start": start,
        "end": end,
        "cutoff": cutoff,
        # A row's stored day decides. These bounds, a day wider, are only for the index.
        "since": start_of(start - DAY, tenant.zone),
        "until": start_of(end + DAY, tenant.zone),
        "after": previous.cutoff if previous else 0,
    }
    in_time = "day >= %(start)s AND occurred_at BETWEEN %(since)s AND %(until)s"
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


def close(
    database: Database, tenant: Tenant, period: date, now: datetime, *, if_empty: bool = True
) -> Invoice | None:
    """Close a month. None means that there was nothing to do."""
    if not has_ended(tenant, period, now):
        raise Invalid(f"{period:%Y-%m} has not ended in {tenant.timezone}", "period")
    key, end = [tenant.key], next_month(period)
    for _ in range(10):
        # The bulk is totalled with no lock: rows up to a committed last_id never change.
        with database.transaction() as tx:
            previous = _latest(tx, tenant.key)
            if previous and previous.period >= period:
                return None
            seen = tx.plain.value("SELECT last_id FROM wallets WHERE tenant = %s", key)
            lines = claimed(tx, tenant, previous, period, seen)

        with database.transaction() as tx:
            wallet = tx.plain.row(
                "SELECT last_id, closed_until, postpaid FROM wallets WHERE tenant = %s FOR UPDATE",
                key,
            )
            if wallet.closed_until != (next_month(previous.period) if previous else None):
                continue  # Another close came first, and claimed some of what was totalled.
            if wallet.last_id > seen:
                params = {"tenant": tenant.key, "end": end, "seen": seen}
                lines = merged(lines + _lines(tx, "id > %(seen)s", params))
            if not lines and not (if_empty and wallet.postpaid):
                return None
            return _issue(tx, tenant, previous, period, wallet.last_id, lines, now)
    raise Unavailable("other closes of this tenant kept coming first")


def _issue(
    tx: Tx,
    tenant: Tenant,
    previous: Invoice | None,
    period: date,
    cutoff: int,
    lines: list[Line],
    now: datetime,
) -> Invoice:
    currency = deployment.load(tx).currency
    total, carried_in = sum(line.amount for line in lines), previous.carried_out if previous else 0
    due = (total + carried_in) // currency.step * currency.step
    due = due if due >= currency.smallest_payment else 0
    stored = msgspec.to_builtins(lines)
    invoice = Invoice(tenant.key, period, cutoff, total, carried_in, due, stored, now)
    tx.plain.run(
        f"INSERT INTO invoices ({columns(Invoice)}) VALUES (%s, %s, %s, %s, %s, %s, %s, %s)",
        [tenant.key, period, cutoff, total, carried_in, due, as_json(lines), now],
    )
    key = [tenant.key]
    tx.plain.run(
        "UPDATE wallets SET closed_until = %s WHERE tenant = %s", [next_month(period), *key]
    )
    if due:
        tx.plain.run(
            "INSERT INTO invoice_collections (tenant, period) VALUES (%s, %s)", [*key, period]
        )
    if total or due:
        alerts.announce(
            tx,
            tenant.key,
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
    invoiced = (
        select(models.Invoice.tenant_key, func.sum(models.Invoice.total).label("total"))
        .group_by(models.Invoice.tenant_key)
        .subquery()
    )
    found = tx.execute(
        select(Tenant, Wallet.closed_until)
        .select_from(Wallet)
        .join(Tenant, Tenant.key == Wallet.tenant_key)
        .outerjoin(invoiced, invoiced.c.tenant_key == Wallet.tenant_key)
        .where(Wallet.postpaid | (Wallet.accrued > func.coalesce(invoiced.c.total, 0)))
        .order_by(Tenant.id)
    )
    return [(tenant, closed_until) for tenant, closed_until in found]


@dataclass(frozen=True, slots=True)
class Closing:
    tenant: Tenant
    invoice: Invoice | None = None
    error: Exception | None = None


def try_close(
    database: Database, tenant: Tenant, period: date, now: datetime, *, if_empty: bool = True
) -> Closing:
    """One tenant's failure must not stop the others."""
    try:
        return Closing(tenant, close(database, tenant, period, now, if_empty=if_empty))
    except Exception as error:
        return Closing(tenant, error=error)


def close_due(database: Database, now: datetime) -> Iterator[Closing]:
    """Close, in order, the months that ended over an hour ago and after the tenant's creation."""
    with database.transaction(read_only=True) as tx:
        candidates = billable(tx)
    for tenant, closed_until in candidates:
        month = max(month_of(day_of(tenant.created_at, tenant.zone)), closed_until or _BEFORE_ALL)
        last = previous_month(month_of(day_of(now - GRACE, tenant.zone)))
        while month <= last:
            closing = try_close(database, tenant, month, now, if_empty=month == last)
            yield closing
            if closing.error:
                log.error("could not close %s of %s", month, tenant.id, exc_info=closing.error)
                break
            month = next_month(month)
