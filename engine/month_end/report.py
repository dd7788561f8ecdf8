"""The month-end report, by posting time in UTC. Read it in one staff snapshot."""

from bisect import bisect_left
from dataclasses import dataclass
from datetime import date, datetime

from msgspec import Struct
from msgspec.structs import astuple
from sqlalchemy import func, select

from engine.core.database import Tx
from engine.core.models.corrections import CorrectionSum
from engine.core.models.tenants import Tenant
from engine.core.periods import DAY, month_of, previous_month
from engine.errors import Invalid
from engine.money import Nanos
from engine.month_end import positions
from engine.month_end.totals import Totals
from engine.reporting.revenue import RevenueReader

# The last day of each age but the oldest, counted from when an invoice was issued.
_AGES = (30, 60, 90)


class Figures(Struct, gc=False):
    """One tenant's month, or all of them together. docs/finance.md defines each."""

    opening: Nanos = 0
    paid: Nanos = 0
    promotional: Nanos = 0
    moved_in: Nanos = 0
    corrections: Nanos = 0
    usage: Nanos = 0
    reversals: Nanos = 0
    closing: Nanos = 0
    closing_paid: Nanos = 0
    closing_promotional: Nanos = 0
    closing_overdrawn: Nanos = 0

    opening_unbilled: Nanos = 0
    postpaid_usage: Nanos = 0
    postpaid_corrections: Nanos = 0
    invoiced: Nanos = 0
    unbilled: Nanos = 0

    opening_receivable: Nanos = 0
    invoice_tax_and_revisions: Nanos = 0
    collected: Nanos = 0
    credited: Nanos = 0
    written_off: Nanos = 0
    receivable: Nanos = 0
    receivable_to_30_days: Nanos = 0
    receivable_31_to_60_days: Nanos = 0
    receivable_61_to_90_days: Nanos = 0
    receivable_over_90_days: Nanos = 0

    topup_tax: Nanos = 0
    plan_fees: Nanos = 0
    stripe_took: Nanos = 0
    stripe_returned: Nanos = 0


NAMES = Figures.__struct_fields__


def _unbilled(totals: Totals) -> Nanos:
    return totals.postpaid_usage - totals.postpaid_corrections - totals.invoiced


def _receivable(totals: Totals) -> Nanos:
    return totals.invoiced + totals.added - totals.collected - totals.credited - totals.written_off


def _between(start: Totals, end: Totals, day: date) -> Figures:
    unspent, by_age = max(end.balance, 0), [0, 0, 0, 0]
    promotional = min(end.promotional_left, unspent)
    for owed, issued in end.owed.values():
        by_age[bisect_left(_AGES, (day - issued).days)] += owed
    return Figures(
        opening=start.balance,
        paid=end.paid - start.paid,
        promotional=end.promotional - start.promotional,
        moved_in=end.moved_in - start.moved_in,
        corrections=end.corrections - start.corrections,
        usage=end.usage - start.usage,
        reversals=end.reversals - start.reversals,
        closing=end.balance,
        closing_paid=unspent - promotional,
        closing_promotional=promotional,
        closing_overdrawn=unspent - end.balance,
        opening_unbilled=_unbilled(start),
        postpaid_usage=end.postpaid_usage - start.postpaid_usage,
        postpaid_corrections=end.postpaid_corrections - start.postpaid_corrections,
        invoiced=end.invoiced - start.invoiced,
        unbilled=_unbilled(end),
        opening_receivable=_receivable(start),
        invoice_tax_and_revisions=end.added - start.added,
        collected=end.collected - start.collected,
        credited=end.credited - start.credited,
        written_off=end.written_off - start.written_off,
        receivable=_receivable(end),
        receivable_to_30_days=by_age[0],
        receivable_31_to_60_days=by_age[1],
        receivable_61_to_90_days=by_age[2],
        receivable_over_90_days=by_age[3],
        topup_tax=end.tax - start.tax,
        plan_fees=end.fees - start.fees,
        stripe_took=end.stripe_took - start.stripe_took,
        stripe_returned=end.returned - start.returned,
    )


@dataclass(frozen=True, slots=True)
class Report:
    """`tenants` is in the order of their ids. `own_usage` is the part of the month's posted usage
    that also happened in it."""

    month: date
    ended: bool
    tenants: dict[str, Figures]
    total: Figures
    own_usage: Nanos


def of_month(tx: Tx, month: date, now: datetime) -> Report:
    if month > (present := month_of(now.date())):
        raise Invalid(f"month must not be after {present:%Y-%m}, the present one in UTC", "month")
    ended, edge = month < present, positions.end_of(month)
    start = positions.at_end_of(tx, previous_month(month))
    end = positions.at_end_of(tx, month) if ended else positions.now(tx)
    day, nothing = edge.date() - DAY if ended else now.date(), Totals()
    every = select(Tenant.key, Tenant.id, Tenant.created_at < edge).order_by(Tenant.id)
    tenants = {
        name: _between(start.totals.get(key, nothing), end.totals.get(key, nothing), day)
        for key, name, existed in tx.execute(every)
        if existed or key in end.totals
    }
    total = Figures(*map(sum, zip(*map(astuple, tenants.values()), strict=True)))
    own_usage = end.usage_by_month.get(month, 0) - start.usage_by_month.get(month, 0)
    return Report(month, ended, tenants, total, own_usage)


@dataclass(frozen=True, slots=True)
class Bridge:
    """posted - for_other_months + posted_in_other_months - corrections = revenue.

    The last three follow usage that arrives late and corrections made later, so they can change.
    """

    posted: Nanos
    for_other_months: Nanos
    posted_in_other_months: Nanos
    corrections: Nanos
    revenue: Nanos


def bridge(tx: Tx, report: Report) -> Bridge:
    months = {row.key: row.charge for row in RevenueReader(tx).by_month()}
    revenue, posted = months.get(f"{report.month:%Y-%m}", 0), report.total.usage
    posted += report.total.postpaid_usage
    given_back = select(func.sum(CorrectionSum.amount)).where(CorrectionSum.month == report.month)
    corrections = tx.scalar(given_back) or 0
    elsewhere = revenue + corrections - report.own_usage
    return Bridge(posted, posted - report.own_usage, elsewhere, corrections, revenue)
