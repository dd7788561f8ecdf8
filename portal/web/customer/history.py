"""Usage and the ledger: lists, filters, details and exports. Each side links to the other."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import date

from flask import Blueprint, Response, render_template, request

from engine.core.database import Tx
from engine.core.paging import Page
from engine.core.periods import parse_month
from engine.errors import Invalid, NotFound
from engine.invoicing import invoices
from engine.payments import topups as topup_rows
from engine.reporting import explanation, export, ledger, usage
from portal.web import form_values
from portal.web.access import Access, asked, for_tenant, window

blueprint = Blueprint("history", __name__, url_prefix="/t/<tenant>")


def _dates() -> tuple[date | None, date | None]:
    texts = {name: asked(name) for name in ("from", "to")}
    start, end = (form_values.day(text, name) if text else None for name, text in texts.items())
    if start and end and start > end:
        raise Invalid("the first date is after the last", "from")
    return start, end


def _flag(name: str) -> bool | None:
    text = (asked(name) or "").lower()
    if text not in ("", "yes", "true", "1", "on", "no", "false", "0", "off"):
        raise Invalid(f"{name} must be yes or no", name)
    return text in ("yes", "true", "1", "on") if text else None


def _as_typed(name: str) -> str | None:
    """Ids are compared exactly, spaces and all."""
    return request.args[name] if asked(name) else None


def _filter(tx: Tx, access: Access) -> usage.Filter:
    if period := asked("invoice"):
        return _invoice_line(tx, access, parse_month(period, "invoice"))
    item, metered = usage.item_of(asked("model"), asked("meter"))
    exact = usage.Filter(
        *_dates(),
        item,
        metered,
        _as_typed("user"),
        _as_typed("tag"),
        _flag("estimated"),
        _flag("late"),
        event_id=_as_typed("event_id"),
    )
    # A pasted id often brings a space along. It counts only if a row has it too.
    trimmed = replace(exact, user=asked("user"), tag=asked("tag"), event_id=asked("event_id"))
    return exact if exact == trimmed or usage.totals(tx, access.tenant, exact).count else trimmed


def _invoice_line(tx: Tx, access: Access, period: date) -> usage.Filter:
    previous = None
    for invoice in invoices.of_tenant(tx, access.key):
        for number, line in enumerate(invoice.read_lines() if invoice.period == period else (), 1):
            if str(number) == asked("line"):
                return usage.of_line(previous, invoice, line)
        previous = invoice
    raise NotFound("there is no such invoice line")


def download(chunks: Iterator[str] | str, name: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}.csv"'}
    return Response(chunks, headers=headers, mimetype="text/csv")


@blueprint.get("/usage")
@for_tenant()
def usage_list(access: Access) -> tuple[str, int]:
    with access.read() as tx:
        closed, items = invoices.of_tenant(tx, access.key), usage.items(tx, access.tenant)
        try:
            page, totals = usage.page_with_totals(tx, access.tenant, _filter(tx, access), window())
            error = None
        except Invalid as invalid:
            page, totals, error = Page([]), None, invalid.detail
    rows = [(row, invoices.holding(closed, row)) for row in page.rows]
    html = render_template(
        "tenant/usage.html", page=page, rows=rows, totals=totals, items=items, error=error
    )
    return html, 422 if error else 200


@blueprint.get("/usage.csv")
@for_tenant()
def usage_csv(access: Access) -> Response:
    with access.read() as tx:
        wanted = _filter(tx, access)
    return download(
        export.usage_csv(access.exporter(), access.tenant, wanted), f"{access.tenant.id}-usage"
    )


@blueprint.get("/usage/<usage_id>")
@for_tenant()
def usage_detail(access: Access, usage_id: str) -> str:
    with access.read() as tx:
        row = usage.get(tx, access.key, usage_id)
        invoice = invoices.holding(invoices.of_tenant(tx, access.key), row)
        explained = explanation.explain(tx, row)
    return render_template(
        "tenant/usage_detail.html", row=row, invoice=invoice, explained=explained
    )


def _by_usage(wanted: usage.Filter) -> usage.Filter | None:
    """A ledger filter that asks about usage lists the entries of the matching rows."""
    if replace(wanted, start=None, end=None) == usage.Filter():
        return None
    if _kind() not in (None, "usage"):
        raise Invalid("those filters match usage entries only; clear the kind", "kind")
    return replace(wanted, postpaid=False)


def _kind() -> str | None:
    kind = (asked("kind") or "").lower() or None
    if kind not in (None, *ledger.KINDS):
        raise Invalid(f"the kind must be one of {', '.join(ledger.KINDS)}", "kind")
    return kind


def _entries(tx: Tx, access: Access) -> tuple[Page[ledger.Entry], usage.Totals, bool]:
    wanted = _filter(tx, access)
    if matching := _by_usage(wanted):
        rows, totals = usage.page_with_totals(tx, access.tenant, matching, window())
        entries = ledger.by_numbers(tx, access.key, [row.id for row in rows.rows])
        return (
            Page(entries, rows.older, rows.newer),
            usage.Totals(totals.count, -totals.charge),
            True,
        )
    span = ledger.between(tx, access.tenant, wanted.start, wanted.end, _kind())
    moved, kinds = ledger.movement(tx, span), [span.kind] if span.kind else ledger.KINDS
    totals = usage.Totals(sum(moved.counts[k] for k in kinds), sum(moved.amounts[k] for k in kinds))
    return ledger.page(tx, span, window()), totals, False


@blueprint.get("/ledger")
@for_tenant()
def ledger_list(access: Access) -> tuple[str, int]:
    with access.read() as tx:
        try:
            (page, totals, by_usage), error = _entries(tx, access), None
        except Invalid as invalid:
            page, totals, by_usage, error = Page([]), usage.Totals(0, 0), False, invalid.detail
        causes = usage.by_numbers(tx, access.key, [e.usage_id for e in page.rows if e.usage_id])
        items = usage.items(tx, access.tenant)
    html = render_template(
        "tenant/ledger.html",
        page=page,
        totals=totals,
        causes=causes,
        items=items,
        by_usage=by_usage,
        kinds=ledger.KINDS,
        error=error,
    )
    return html, 422 if error else 200


@blueprint.get("/ledger.csv")
@for_tenant()
def ledger_csv(access: Access) -> Response:
    with access.read() as tx:
        wanted = _filter(tx, access)
        if matching := _by_usage(wanted):
            chunks = export.usage_csv(access.exporter(), access.tenant, matching, as_ledger=True)
        else:
            span = ledger.between(tx, access.tenant, wanted.start, wanted.end, _kind())
            chunks = export.ledger_csv(access.exporter(), span)
    return download(chunks, f"{access.tenant.id}-ledger")


@blueprint.get("/ledger/<entry_id>")
@for_tenant()
def ledger_detail(access: Access, entry_id: str) -> str:
    with access.read() as tx:
        entry = ledger.get(tx, access.key, entry_id)
        row = usage.get(tx, access.key, entry.public_usage_id) if entry.public_usage_id else None
        topup = topup_rows.get(tx, access.key, entry.topup_id) if entry.topup_id else None
    return render_template("tenant/ledger_detail.html", entry=entry, row=row, topup=topup)
