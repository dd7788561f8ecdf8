"""Finance, reconciliation and the audit log."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from datetime import date

import msgspec
from flask import Blueprint, Response, render_template

from engine.audit.reconcile import Report
from engine.core.database import Tx
from engine.core.periods import parse_month
from engine.errors import NotFound
from engine.money import Nanos, format_amount
from engine.reporting import revenue
from engine.reporting.export import Number, table_csv
from portal.accounts import audit_log
from portal.context import runtime
from portal.web.access import across_tenants, asked, for_staff, window
from portal.web.customer.history import download
from portal.web.staff.staff import named

blueprint = Blueprint("reports", __name__, url_prefix="/staff")

_TOP = 25


def _snapshot() -> AbstractContextManager[Tx]:
    return runtime().reports.transaction(staff=True, read_only=True, snapshot=True)


def _month() -> date | None:
    return parse_month(text, "month") if (text := asked("month")) else None


@blueprint.get("/finance")
@for_staff()
def finance() -> str:
    with _snapshot() as tx:
        report = revenue.Report(tx)
        months = report.by("month")
        month = _month() or (parse_month(months[0].key) if months else None)
        figures = {
            "models": report.by("model", month, _TOP),
            "tenants": report.by("tenant", month, _TOP),
            "takings": revenue.takings(tx),
            "position": revenue.position(tx),
        }
    return render_template("staff/finance.html", months=months, month=month, top=_TOP, **figures)


def _numbers(*amounts: Nanos) -> Iterable[Number]:
    return (Number(format_amount(amount)) for amount in amounts)


@blueprint.get("/finance/<report>.csv")
@for_staff()
def finance_csv(report: str) -> Response:
    rows: list[Iterable[object]]
    with _snapshot() as tx:
        if report in revenue.GROUPINGS:
            header = [report, "count", "estimates", "revenue", "provider_cost", "margin"]
            rows = [
                (r.key, r.count, r.estimates, *_numbers(r.charge, r.cost, r.margin))
                for r in revenue.Report(tx).by(report, _month())
            ]
        elif report == "takings":
            header = ["month", "cash", "promotions", "tax", "credit_reversed"]
            rows = [
                (f"{t.month:%Y-%m}", *_numbers(t.cash, t.promotions, t.tax, t.reversed))
                for t in revenue.takings(tx)
            ]
        elif report == "balances":
            header = ["tenant", "name", "balance"]
            sql = "SELECT id, name, balance FROM tenants JOIN wallets USING (tenant) ORDER BY id"
            rows = [
                (tenant, name, *_numbers(balance)) for tenant, name, balance in tx.plain.tuples(sql)
            ]
        else:
            raise NotFound("there is no such report")
    return download(table_csv(header, rows), report)


@blueprint.get("/reconciliation")
@for_staff()
def reconciliation() -> str:
    with across_tenants(read_only=True) as tx:
        stored = tx.plain.column("SELECT report FROM reconciliations ORDER BY ran_at DESC LIMIT 12")
        due_at = tx.plain.value("SELECT due_at FROM schedules WHERE job = 'reconcile'")
    return render_template(
        "staff/reconciliation.html", reports=msgspec.convert(stored, list[Report]), due_at=due_at
    )


@blueprint.get("/audit")
@for_staff("operator")
def audit() -> str:
    with across_tenants(read_only=True) as tx:
        key = None
        if tenant_id := asked("of"):
            key = tx.plain.value("SELECT tenant FROM tenants WHERE id = %s", [tenant_id]) or 0
        actor = asked("actor")
        page = audit_log.page(tx, window(), key, actor and actor.lower())
        names = named(tx, {row.tenant_key for row in page.rows if row.tenant_key})
    return render_template("staff/audit.html", page=page, tenants=names)
