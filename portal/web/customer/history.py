"""The usage explorer and the ledger, with their details and exports. Each links to the other."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, get_args

from flask import Blueprint, Response, g, render_template

from engine.core.database import Tx
from engine.core.models.books import Entry
from engine.core.paging import Page
from engine.core.periods import DAY, day_of, next_month, utcnow
from engine.errors import Invalid
from engine.invoicing import invoices
from engine.money import format_amount
from engine.payments import topups as topup_rows
from engine.reporting import corrections, explanation, export, ledger, summary, unsettled, usage
from engine.reporting.filters import Filter
from engine.reporting.model_names import ModelNames
from engine.reporting.sums import By
from engine.tenants import wallets
from portal.api import problems
from portal.web import charts, downloads
from portal.web.access import Access, asked, for_tenant, understands, window
from portal.web.customer import usage_filters
from portal.web.listing import numbered

blueprint = Blueprint("history", __name__, url_prefix="/t/<tenant>")

_GROUPS_A_PAGE = 10


def download(chunks: Iterator[str] | str, name: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}.csv"'}
    return Response(chunks, headers=headers, mimetype="text/csv")


def _covered(wanted: Filter) -> str:
    """The dates, for a file's name."""
    start, end = wanted.start, wanted.end
    if start and start.day == 1 and end == next_month(start) - DAY:
        return f"-{start:%Y-%m}"
    return (f"-from-{start}" if start else "") + (f"-to-{end}" if end else "")


def _by() -> By:
    choices: tuple[By, ...] = get_args(By.__value__)
    for by in choices:
        if by == (asked("by") or "model").lower():
            return by
    raise Invalid(f"usage can be broken down by {', '.join(choices)}", "by")


def _filter_page(
    template: str, access: Access, names: ModelNames, **values: Any
) -> tuple[str, int]:
    presets = usage_filters.presets(day_of(utcnow(), access.tenant.zone))
    html = render_template(template, names=names, presets=presets, **values)
    return html, 422 if "problem" in g else 200


def _explore(tx: Tx, access: Access, names: ModelNames) -> dict[str, Any]:
    tenant, wanted, by = access.tenant, usage_filters.read(tx, access, names), _by()
    breakdown = summary.Breakdown(tx, tenant, names, wanted, by)
    totals = breakdown.totals()
    page = usage.page_within(tx, tenant, wanted, totals, window())
    closed = invoices.of_tenant(tx, access.key) if any(r.accrual_id for r in page.rows) else []
    found: dict[str, Any] = {"by": by, "totals": totals, "page": page, "chart": None}
    found["rows"] = [(row, invoices.holding(closed, row)) for row in page.rows]
    found["corrected"] = corrections.of_rows(tx, access.key, (row.id for row in page.rows))
    if not totals.days:
        return found

    first, last = min(totals.days), max(totals.days)
    ranked: list[summary.Group] = []

    def read(offset: int, limit: int) -> list[summary.Group]:
        ranked.extend(breakdown.ranked(offset + limit))
        return ranked[offset:]

    groups = numbered(read, _GROUPS_A_PAGE, "breakdown_page")
    today = day_of(utcnow(), tenant.zone)
    start, end = wanted.since if wanted.start else first, max(min(wanted.end or today, today), last)
    chart = charts.of_breakdown(breakdown, ranked, totals.days, start, end)
    return found | {"groups": groups, "chart": chart}


@blueprint.get("/usage")
@for_tenant()
def usage_list(access: Access) -> tuple[str, int]:
    with access.read() as tx:
        names = usage_filters.names_of(tx, access)
        wallet = wallets.standing(tx, access.key, utcnow())
        turns = partial(unsettled.unpaid_turns, tx, access.key, None)
        unpaid = numbered(turns, _GROUPS_A_PAGE, "unpaid_page") if wallet.unpaid else None
        try:
            found = _explore(tx, access, names)
        except Invalid as error:
            found, g.problem = {}, problems.of(error)
    return _filter_page("tenant/usage.html", access, names, wallet=wallet, unpaid=unpaid, **found)


@blueprint.get("/usage.csv")
@for_tenant()
@downloads.capped
def usage_csv(access: Access) -> Response:
    understands(*usage_filters.NAMES)
    with access.read() as tx:
        names = usage_filters.names_of(tx, access)
        wanted = usage_filters.read(tx, access, names)
    chunks = export.usage_csv(access.exporter(), access.tenant, names, wanted)
    return download(chunks, f"{access.tenant.id}-usage{_covered(wanted)}")


@blueprint.get("/usage/summary.csv")
@for_tenant()
@downloads.capped
def summary_csv(access: Access) -> Response:
    understands(*usage_filters.NAMES, "by")
    with access.read() as tx:
        names = usage_filters.names_of(tx, access)
        wanted = usage_filters.read(tx, access, names)
        groups = summary.Breakdown(tx, access.tenant, names, wanted, _by()).ranked()
    rows = ((each.key, each.count, format_amount(each.charge)) for each in groups)
    text = export.table_csv([_by(), "count", "charge"], rows)
    return download(text, f"{access.tenant.id}-usage-by-{_by()}{_covered(wanted)}")


@blueprint.get("/usage/<usage_id>")
@for_tenant()
def usage_detail(access: Access, usage_id: str) -> str:
    with access.read() as tx:
        row = usage.get(tx, access.key, usage_id)
        invoice = invoices.holding(invoices.of_tenant(tx, access.key), row)
        explained = explanation.explain(tx, row)
        corrected = corrections.of_rows(tx, access.key, [row.id]).get(row.id)
        correction = corrected and corrections.get(tx, access.key, corrected.correction_id)
    return render_template(
        "tenant/usage_detail.html",
        row=row,
        invoice=invoice,
        explained=explained,
        corrected=corrected,
        correction=correction,
    )


def _by_usage(wanted: Filter) -> Filter | None:
    """A ledger filter that asks about usage lists the entries of the matching rows."""
    if replace(wanted, start=None, end=None) == Filter():
        return None
    if _kind() not in (None, "usage"):
        raise Invalid("those filters match usage entries only; clear the kind", "kind")
    return replace(wanted, postpaid=False)


def _kind() -> str | None:
    kind = (asked("kind") or "").lower() or None
    if kind not in (None, *ledger.KINDS):
        raise Invalid(f"the kind must be one of {', '.join(ledger.KINDS)}", "kind")
    return kind


def _entries(tx: Tx, access: Access, wanted: Filter) -> tuple[Page[Entry], summary.Totals]:
    if matching := _by_usage(wanted):
        totals = summary.totals(tx, access.tenant, matching)
        rows = usage.page_within(tx, access.tenant, matching, totals, window())
        entries = ledger.by_numbers(tx, access.key, [row.id for row in rows.rows])
        return Page(entries, rows.older, rows.newer), summary.Totals(totals.count, -totals.charge)
    span = ledger.between(tx, access.tenant, wanted.start, wanted.end, _kind())
    moved, kinds = ledger.movement(tx, span), [span.kind] if span.kind else ledger.KINDS
    count, net = (sum(each[kind] for kind in kinds) for each in (moved.counts, moved.amounts))
    return ledger.page(tx, span, window()), summary.Totals(count, net)


@blueprint.get("/ledger")
@for_tenant()
def ledger_list(access: Access) -> tuple[str, int]:
    found: dict[str, Any] = {"by_usage": False}
    with access.read() as tx:
        names = usage_filters.names_of(tx, access)
        try:
            wanted = usage_filters.read(tx, access, names)
            page, totals = _entries(tx, access, wanted)
            causes = usage.by_numbers(tx, access.key, [e.usage_id for e in page.rows if e.usage_id])
            found.update(page=page, totals=totals, causes=causes, by_usage=_by_usage(wanted))
        except Invalid as error:
            g.problem = problems.of(error)
    return _filter_page("tenant/ledger.html", access, names, kinds=ledger.KINDS, **found)


@blueprint.get("/ledger.csv")
@for_tenant()
@downloads.capped
def ledger_csv(access: Access) -> Response:
    understands(*usage_filters.NAMES, "kind")
    with access.read() as tx:
        wanted = usage_filters.read(tx, access, usage_filters.names_of(tx, access))
        if matching := _by_usage(wanted):
            chunks = export.entries_of_usage_csv(access.exporter(), access.tenant, matching)
        else:
            span = ledger.between(tx, access.tenant, wanted.start, wanted.end, _kind())
            chunks = export.ledger_csv(access.exporter(), span)
    return download(chunks, f"{access.tenant.id}-ledger{_covered(wanted)}")


@blueprint.get("/ledger/<entry_id>")
@for_tenant()
def ledger_detail(access: Access, entry_id: str) -> str:
    with access.read() as tx:
        entry = ledger.get(tx, access.key, entry_id)
        row = usage.get(tx, access.key, entry.public_usage_id) if entry.public_usage_id else None
        topup = topup_rows.get(tx, access.key, entry.topup_id) if entry.topup_id else None
    return render_template("tenant/ledger_detail.html", entry=entry, row=row, topup=topup)
