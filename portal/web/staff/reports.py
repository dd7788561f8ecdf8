"""Finance and reconciliation."""

from collections.abc import Iterable
from datetime import date
from functools import partial

from flask import Blueprint, Response, render_template

from engine.audit import continuous, reconcile
from engine.core.database import Tx
from engine.core.periods import parse_month
from engine.errors import NotFound
from engine.money import Nanos, format_amount
from engine.reporting import revenue
from engine.reporting.export import Number, table_csv
from engine.tenants import tenants
from portal.context import price_book
from portal.web.access import across_tenants, asked, for_staff, window
from portal.web.customer.history import download
from portal.web.listing import numbered, numbered_from
from portal.web.staff.staff import snapshot
from portal.worker import scheduler

blueprint = Blueprint("reports", __name__, url_prefix="/staff")

_ROWS_A_PAGE = 25


def _month() -> date | None:
    return parse_month(text, "month") if (text := asked("month")) else None


@blueprint.get("/finance")
@for_staff()
def finance() -> str:
    with snapshot() as tx:
        reader = revenue.RevenueReader(tx)
        months = reader.by_month()
        month = _month() or (parse_month(months[0].key) if months else None)
        return render_template(
            "staff/finance.html",
            month=month,
            months=numbered_from(months, _ROWS_A_PAGE, "month_page"),
            models=numbered_from(
                reader.by_model(price_book(tx), month), _ROWS_A_PAGE, "model_page"
            ),
            tenants=numbered(partial(reader.by_tenant, month), _ROWS_A_PAGE, "tenant_page"),
            takings=revenue.takings(tx),
            position=revenue.position(tx),
        )


def _revenue_by(tx: Tx, grouping: str) -> list[revenue.Revenue]:
    reader, month = revenue.RevenueReader(tx), _month()
    if grouping == "month":
        return [row for row in reader.by_month() if month in (None, parse_month(row.key))]
    return (
        reader.by_model(price_book(tx), month) if grouping == "model" else reader.by_tenant(month)
    )


def _numbers(*amounts: Nanos) -> Iterable[Number]:
    return (Number(format_amount(amount)) for amount in amounts)


@blueprint.get("/finance/<report>.csv")
@for_staff()
def finance_csv(report: str) -> Response:
    rows: list[Iterable[object]]
    with snapshot() as tx:
        if report in ("month", "model", "tenant"):
            header = [report, "count", "estimates", "revenue", "provider_cost", "margin"]
            rows = [
                (r.key, r.count, r.estimates, *_numbers(r.charge, r.cost, r.margin))
                for r in _revenue_by(tx, report)
            ]
        elif report == "takings":
            header = [
                "month",
                "cash",
                "promotions",
                "tax",
                "credit_reversed",
                "moved_in",
                "corrections",
            ]
            rows = [
                (
                    f"{t.month:%Y-%m}",
                    *_numbers(t.cash, t.promotions, t.tax, t.reversed, t.moved_in, t.corrections),
                )
                for t in revenue.takings(tx)
            ]
        elif report == "balances":
            header = ["tenant", "name", "balance"]
            rows = [(*named, *_numbers(balance)) for *named, balance in revenue.balances(tx)]
        else:
            raise NotFound("there is no such report")
    return download(table_csv(header, rows), report)


@blueprint.get("/reconciliation")
@for_staff()
def reconciliation() -> str:
    with across_tenants(read_only=True) as tx:
        runs, faults = reconcile.runs(tx, window(12)), continuous.faults(tx, 50)
        shown = reconcile.run(tx, asked("run"))
        return render_template(
            "staff/reconciliation.html",
            runs=runs,
            run_id=reconcile.run_id,
            shown=shown,
            drifts=numbered_from(shown.drifts if shown else [], 50),
            due_at=scheduler.next_run(tx, "reconcile"),
            verified=continuous.standing(tx),
            faults=faults,
            tenants=tenants.by_keys(tx, [mark.tenant_key for mark in faults]),
        )
