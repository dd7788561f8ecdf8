"""Invoices and monthly statements."""

from datetime import date

from flask import Blueprint, Response, render_template

from engine.core.models.tenants import Wallet
from engine.core.periods import day_of, month_of, parse_month, previous_month, utcnow
from engine.errors import Invalid, NotFound
from engine.invoicing import invoices
from engine.reporting import ledger
from engine.reporting.filters import LAST_DAY
from engine.stripe_api import stripe_invoices
from engine.tenants import wallets
from portal.context import runtime
from portal.web.access import Access, for_tenant, go
from portal.web.formats import brand
from portal.web.listing import numbered_from
lazy from portal.web.customer.invoice_pdf import render as render_invoice
lazy from portal.web.customer.statement_pdf import render as render_statement

blueprint = Blueprint("documents", __name__, url_prefix="/t/<tenant>")


@blueprint.get("/invoices")
@for_tenant()
def invoice_list(access: Access) -> str:
    with access.read() as tx:
        standings = invoices.standings(tx, access.key, utcnow())
        wallet = wallets.standing(tx, access.key, utcnow())
    return render_template("tenant/invoices.html", standings=standings[::-1], wallet=wallet)


@blueprint.get("/invoices/<invoice_id>")
@for_tenant()
def invoice_detail(access: Access, invoice_id: str) -> str:
    with access.read() as tx:
        standing = invoices.standing(tx, access.key, invoice_id, utcnow())
    return render_template("tenant/invoice.html", standing=standing)


@blueprint.get("/invoices/<invoice_id>.pdf")
@for_tenant()
def invoice_pdf(access: Access, invoice_id: str) -> Response:
    with access.read() as tx:
        standing = invoices.standing(tx, access.key, invoice_id, utcnow())
    pdf = render_invoice(standing, access.tenant, brand(), runtime().deployment)
    return _download(pdf, f"{access.tenant.id}-invoice-{standing.invoice.period:%Y-%m}")


@blueprint.get("/invoices/<invoice_id>/pay")
@for_tenant()
def pay_invoice(access: Access, invoice_id: str) -> Response:
    with access.read() as tx:
        sent = invoices.standing(tx, access.key, invoice_id, utcnow()).sent
    return go(stripe_invoices.link(runtime().stripe_account, sent.stripe_id if sent else None))


def _this_month(access: Access) -> date:
    return month_of(day_of(utcnow(), access.tenant.zone))


@blueprint.get("/statements")
@for_tenant()
def statement_list(access: Access) -> str:
    months = [_this_month(access)]
    while months[-1] > day_of(access.tenant.created_at, access.tenant.zone):
        months.append(previous_month(months[-1]))
    page = numbered_from(months, 12)
    with access.read() as tx:
        spans = ledger.of_months(tx, access.tenant, page.rows)
        moved = {month: ledger.movement(tx, span) for month, span in spans.items()}
        wallet = tx.get_one(Wallet, access.key)
    return render_template(
        "tenant/statements.html", page=page, moved=moved, this_month=months[0], wallet=wallet
    )


def _statement(access: Access, period: str) -> tuple[ledger.Statement, bool]:
    """The statement, and whether its month has ended."""
    try:
        month = parse_month(period)
    except Invalid:
        month = LAST_DAY
    if month > _this_month(access):
        raise NotFound("there is no such statement")
    with access.read() as tx:
        return ledger.statement(tx, access.tenant, month), month < _this_month(access)


@blueprint.get("/statements/<period>")
@for_tenant()
def statement(access: Access, period: str) -> str:
    found, final = _statement(access, period)
    return render_template("tenant/statement.html", statement=found, final=final)


@blueprint.get("/statements/<period>.pdf")
@for_tenant()
def statement_pdf(access: Access, period: str) -> Response:
    found, final = _statement(access, period)
    pdf = render_statement(found, final, access.tenant, brand(), runtime().deployment)
    return _download(pdf, f"{access.tenant.id}-statement-{found.month:%Y-%m}")


def _download(pdf: bytes, name: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}.pdf"'}
    return Response(pdf, headers=headers, mimetype="application/pdf")
