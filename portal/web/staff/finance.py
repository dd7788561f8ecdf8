"""Finance: revenue, month end, and their exports."""

from collections.abc import Callable, Iterable, Iterator
from datetime import date
from functools import partial

from flask import Blueprint, Response, render_template
from msgspec.structs import astuple

from engine.audit import reconcile
from engine.core.database import Tx
from engine.core.periods import DAY, month_of, next_month, parse_month, previous_month, utcnow
from engine.errors import NotFound
from engine.money import Nanos, format_amount
from engine.month_end import report as month_end
from engine.month_end.positions import first_month
from engine.reporting import revenue
from engine.reporting.export import Number, table_csv
from portal.context import price_book
from portal.web import charts
from portal.web.access import asked, for_staff, understands
from portal.web.customer.history import download
from portal.web.listing import numbered, numbered_from
from portal.web.staff.staff import snapshot

blueprint = Blueprint("finance", __name__, url_prefix="/staff")

_ROWS_A_PAGE = 25
_AGAINST_STRIPE = ("payment", "stripe invoice")

Table = Iterator[Iterable[object]]


def _month() -> date | None:
    return parse_month(text, "month") if (text := asked("month")) else None


def _present() -> date:
    return month_of(utcnow().date())


@blueprint.get("/finance")
@for_staff()
def page() -> str:
    with snapshot() as tx:
        reader, chosen = revenue.RevenueReader(tx), _month()
        months = reader.by_month()
        month = chosen or (parse_month(months[0].key) if months else None)
        ended = month_end.of_month(tx, chosen, utcnow()) if chosen and chosen < _present() else None
        by_month = {parse_month(row.key): row for row in months}
        return render_template(
            "staff/finance.html",
            month=month,
            chart=charts.of_revenue(by_month, _present()) if months else None,
            losses=[month for month, row in by_month.items() if row.margin < 0][:12],
            months=numbered_from(months, _ROWS_A_PAGE, "month_page"),
            models=numbered_from(
                reader.by_model(price_book(tx), month), _ROWS_A_PAGE, "model_page"
            ),
            tenants=numbered(partial(reader.by_tenant, month), _ROWS_A_PAGE, "tenant_page"),
            takings=revenue.takings(tx),
            ended=ended,
            position=None if ended else revenue.position(tx),
        )


@blueprint.get("/month-end")
@for_staff()
def month_end_page() -> str:
    """Without a month, the latest one that has ended, if the books go back that far."""
    understands("month", "page")
    with snapshot() as tx:
        months = [_present()]
        first = first_month(tx)
        while months[-1] > first:
            months.append(previous_month(months[-1]))
        report = month_end.of_month(tx, _month() or months[:2][-1], utcnow())
        bridge, checked = month_end.bridge(tx, report), reconcile.run(tx, None)
    active = [(name, row) for name, row in report.tenants.items() if any(astuple(row))]
    active.sort(key=lambda pair: -(abs(pair[1].closing) + pair[1].unbilled + pair[1].receivable))
    return render_template(
        "staff/month_end.html",
        report=report,
        bridge=bridge,
        months=[(f"{m:%Y-%m}", f"{m:%B %Y}") for m in sorted({*months, report.month})[::-1]],
        page=numbered_from(active, _ROWS_A_PAGE),
        checked=checked,
        covered=checked and report.ended and checked.ran_at.date() >= next_month(report.month),
        differences=[d for d in checked.drifts if d.check in _AGAINST_STRIPE] if checked else [],
    )


def _numbers(*amounts: Nanos) -> Iterable[Number]:
    return (Number(format_amount(amount)) for amount in amounts)


def _revenue(grouping: str, tx: Tx, month: date | None) -> Table:
    reader, covered = revenue.RevenueReader(tx), [f"{month:%Y-%m}" if month else "all"]
    if grouping == "month":
        rows = [row for row in reader.by_month() if month in (None, parse_month(row.key))]
        covered = []
    else:
        by_model = partial(reader.by_model, price_book(tx))
        rows = (by_model if grouping == "model" else reader.by_tenant)(month)
    figures = "count", "estimates", "revenue", "provider_cost", "margin", "meter_revenue"
    yield grouping, *figures, *(["month"] if covered else [])
    for r in rows:
        known = _numbers(r.cost, r.margin) if r.has_margin else ("", "")
        yield (
            r.key,
            r.count,
            r.estimates,
            *_numbers(r.charge),
            *known,
            *_numbers(r.metered),
            *covered,
        )


def _takings(tx: Tx, month: date | None) -> Table:
    yield "month", "cash", "promotions", "tax", "credit_reversed", "moved_in", "corrections"
    for t in revenue.takings(tx):
        if month in (None, t.month):
            amounts = t.cash, t.promotions, t.tax, t.reversed, t.moved_in, t.corrections
            yield f"{t.month:%Y-%m}", *_numbers(*amounts)


def _balances(tx: Tx, month: date | None) -> Table:
    """At the month's end in UTC or, for the present month, now."""
    report, names = month_end.of_month(tx, month or _present(), utcnow()), revenue.tenant_names(tx)
    day = next_month(report.month) - DAY if report.ended else utcnow().date()
    yield "tenant", "name", "balance", "promotional", "as_of"
    for tenant, row in report.tenants.items():
        yield tenant, names[tenant], *_numbers(row.closing, row.closing_promotional), day


def _month_end(tx: Tx, month: date | None) -> Table:
    """The last row is the total, and names no tenant."""
    report = month_end.of_month(tx, month or _present(), utcnow())
    yield "month", "tenant", *month_end.NAMES
    for tenant, row in (*report.tenants.items(), ("", report.total)):
        yield f"{report.month:%Y-%m}", tenant, *_numbers(*astuple(row))


# Each export's table, its file's name, and whether it covers all months when none is asked for.
_EXPORTS: dict[str, tuple[Callable[[Tx, date | None], Table], str, bool]] = {
    **{
        by: (partial(_revenue, by), f"revenue-by-{by}", True) for by in ("month", "model", "tenant")
    },
    "takings": (_takings, "takings", True),
    "balances": (_balances, "balances", False),
    "month-end": (_month_end, "month-end", False),
}


@blueprint.get("/finance/<report>.csv")
@for_staff()
def export(report: str) -> Response:
    if report not in _EXPORTS:
        raise NotFound("there is no such report")
    understands("month")
    table, name, spans_months = _EXPORTS[report]
    month = _month() or (None if spans_months else _present())
    with snapshot() as tx:
        rows = table(tx, month)
        text = table_csv(map(str, next(rows)), rows)
    covered = f"{month:%Y-%m}" if month else "all-months"
    return download(text, f"{name}-{covered}" + ("-so-far" if month == _present() else ""))
