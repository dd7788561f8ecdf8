"""Operations that need the `read` scope. They show sale prices only."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from engine.core.database import Tx
from engine.core.models.books import Usage
from engine.core.models.corrections import Correction
from engine.core.models.guard import Budget
from engine.core.models.invoices import Invoice
from engine.core.models.payments import Purpose, Topup
from engine.core.models.tenants import Tenant
from engine.core.paging import Window, bad_cursor
from engine.core.periods import utcnow
from engine.errors import Invalid
from engine.invoicing import invoices
from engine.metering import budgets
from engine.metering.requests import Request
from engine.money import format_amount, plain
from engine.payments import topups as topup_rows
from engine.reporting import business, corrections, ledger, model_names, summary, usage
from engine.reporting.filters import Filter
from engine.reporting.model_names import ModelNames
from engine.tenants import wallets
from portal.api import schemas
from portal.api.operations import Call, operation
from portal.api.schemas import Listing
from portal.context import price_book, runtime


def tenant_views(tx: Tx, found: Sequence[Tenant]) -> list[schemas.Tenant]:
    return [
        schemas.Tenant(
            tenant.id,
            tenant.name,
            "postpaid" if wallet.postpaid else "prepaid",
            tenant.timezone,
            tenant.email,
            wallet.suspended,
            customer,
            wallet.rate_card,
        )
        for tenant, wallet, customer in business.with_billing(tx, found)
    ]


def tenant_view(tx: Tx, tenant: Tenant) -> schemas.Tenant:
    return tenant_views(tx, [tenant])[0]


def topup_view(topup: Topup, correction: Correction | None = None) -> schemas.Topup:
    status: Any = topup.status
    return schemas.Topup(
        topup.id,
        status,
        format_amount(topup.amount),
        topup.payment_intent,
        topup.checkout_url,
        topup.receipt_url,
        format_amount(topup.refunded),
        format_amount(topup.disputed),
        topup.automatic,
        topup.created_at,
        Purpose(topup.purpose),
        topup.state,
        correction.id if correction else None,
    )


def budget_view(budget: Budget) -> schemas.Budget:
    amount = format_amount(budget.amount)
    return schemas.Budget(amount, budget.period, budget.end_user or None, budget.set_by)


def budget_listing(tx: Tx, tenant: Tenant) -> Listing[schemas.Budget]:
    return Listing([budget_view(budget) for budget in budgets.of_tenant(tx, tenant.key)], None)


def _usage_view(
    row: Usage, names: ModelNames, invoice: Invoice | None, corrected: corrections.GivenBack | None
) -> schemas.UsageRow:
    tokens, item = row.tokens, row.item
    return schemas.UsageRow(
        row.public_id,
        row.event_id,
        format_amount(row.charge),
        row.estimated,
        bool(row.late),
        row.occurred_at,
        row.recorded_at,
        row.public_entry_id,
        invoice.id if invoice else None,
        invoice.closed_at if invoice else None,
        row.provider,
        item if tokens else None,
        schemas.TokenCounts(*tokens) if tokens else None,
        None if tokens else item,
        row.units,
        row.end_user,
        list(row.tags or ()),
        names[item] if tokens else None,
        format_amount(corrected.amount) if corrected else None,
        corrected.correction_id if corrected else None,
    )


def _usage_views(
    tx: Tx, tenant: Tenant, names: ModelNames, rows: list[Usage]
) -> list[schemas.UsageRow]:
    closed = invoices.of_tenant(tx, tenant.key)
    corrected = corrections.of_rows(tx, tenant.key, (row.id for row in rows))
    return [
        _usage_view(row, names, invoices.holding(closed, row), corrected.get(row.id))
        for row in rows
    ]


def _topup_views(tx: Tx, tenant: Tenant, rows: list[Topup]) -> list[schemas.Topup]:
    made = corrections.of_topups(tx, tenant.key, (topup.id for topup in rows))
    return [topup_view(topup, made.get(topup.id)) for topup in rows]


def _invoice_view(standing: invoices.InvoiceStanding) -> schemas.Invoice:
    invoice, sent = standing.invoice, standing.sent
    status: Any = standing.status
    return schemas.Invoice(
        invoice.id,
        f"{invoice.period:%Y-%m}",
        format_amount(invoice.total),
        format_amount(invoice.amount_due),
        format_amount(invoice.carried_in),
        format_amount(invoice.carried_out),
        status,
        standing.state,
        standing.overdue,
        format_amount(standing.owed),
        invoice.closed_at,
        sent.due_at if sent and sent.status != "void" else None,
        sent.hosted_url if sent else None,
        [
            schemas.InvoiceLine(
                f"{line.month:%Y-%m}",
                line.adjusts(invoice.period),
                line.item,
                line.units,
                None if line.unit_price is None else plain(line.unit_price),
                format_amount(line.amount),
                line.correction_id,
            )
            for line in invoice.read_lines()
        ],
    )


def _check_dates(query: schemas.Dated) -> None:
    if query.start and query.end and query.start > query.end:
        raise Invalid("from is after to", "from")


def _usage_filter(tx: Tx, tenant: Tenant, query: schemas.UsageQuery) -> tuple[ModelNames, Filter]:
    _check_dates(query)
    names = model_names.of_tenant(tx, price_book(tx), tenant)
    wanted = Filter(
        query.start,
        query.end,
        user=query.user,
        tag=query.tag,
        estimated=query.estimated,
        late=query.late,
        event_id=query.event_id,
    )
    wanted = names.narrow(tx, wanted, query.model, query.meter)
    # On the page one field takes a model or a meter. Here `model` never finds a meter.
    return names, replace(wanted, metered=False) if query.model else wanted


@operation("GET /tenants/{tenant}", "read", Request, {200: schemas.Tenant})
def get_tenant(call: Call, _: Request) -> tuple[int, Any]:
    """Read a tenant."""
    with call.reading() as (tx, tenant):
        return 200, tenant_view(tx, tenant)


@operation("GET /tenants/{tenant}/wallet", "read", Request, {200: schemas.Wallet})
def get_wallet(call: Call, _: Request) -> tuple[int, Any]:
    """Read a wallet."""
    with call.reading() as (tx, tenant):
        w = wallets.standing(tx, tenant.key, utcnow())
    amounts = map(format_amount, (w.balance, w.held, w.available, w.unpaid, w.unbilled))
    return 200, schemas.Wallet(*amounts, currency=runtime().deployment.currency.code)  # type: ignore[misc]


@operation(
    "GET /tenants/{tenant}/ledger", "read", schemas.LedgerQuery, {200: Listing[schemas.LedgerEntry]}
)
def list_ledger(call: Call, query: schemas.LedgerQuery) -> tuple[int, Any]:
    """List ledger entries."""
    _check_dates(query)
    with call.reading() as (tx, tenant):
        span = ledger.between(tx, tenant, query.start, query.end, query.kind)
        page = ledger.page(tx, span, Window(query.limit, query.cursor))
    entries = [
        schemas.LedgerEntry(
            e.public_id,
            e.seq,
            e.kind,
            format_amount(e.amount),
            format_amount(e.balance_after),
            e.public_usage_id,
            e.topup_id,
            e.posted_at,
        )
        for e in page.rows
    ]
    return 200, Listing(entries, page.older)


@operation(
    "GET /tenants/{tenant}/usage", "read", schemas.UsageQuery, {200: Listing[schemas.UsageRow]}
)
def list_usage(call: Call, query: schemas.UsageQuery) -> tuple[int, Any]:
    """List usage, by when it occurred."""
    with call.reading() as (tx, tenant):
        names, wanted = _usage_filter(tx, tenant, query)
        page = usage.page(tx, tenant, wanted, Window(query.limit, query.cursor))
        return 200, Listing(_usage_views(tx, tenant, names, page.rows), page.older)


@operation(
    "GET /tenants/{tenant}/usage/summary",
    "read",
    schemas.SummaryQuery,
    {200: Listing[schemas.UsageGroup]},
)
def summarise_usage(call: Call, query: schemas.SummaryQuery) -> tuple[int, Any]:
    """Total usage by day, model, end user or tag."""
    try:
        after = bytes.fromhex(query.cursor[1:]).decode() if query.cursor else None
    except ValueError:
        raise bad_cursor() from None
    if query.cursor and (query.cursor[0] != "k" or "\0" in (after or "")):
        raise bad_cursor()
    with call.reading() as (tx, tenant):
        breakdown = summary.Breakdown(tx, tenant, *_usage_filter(tx, tenant, query), query.by)
        found = breakdown.listed(after, query.limit + 1)
    shown = found[: query.limit]
    groups = [schemas.UsageGroup(g.key or None, g.count, format_amount(g.charge)) for g in shown]
    return 200, Listing(groups, "k" + shown[-1].key.encode().hex() if found[len(shown) :] else None)


@operation("GET /tenants/{tenant}/topups", "read", schemas.Paging, {200: Listing[schemas.Topup]})
def list_topups(call: Call, query: schemas.Paging) -> tuple[int, Any]:
    """List top-ups."""
    with call.reading() as (tx, tenant):
        page = topup_rows.page(tx, tenant.key, Window(query.limit, query.cursor))
        return 200, Listing(_topup_views(tx, tenant, page.rows), page.older)


@operation("GET /tenants/{tenant}/topups/{id}", "read", Request, {200: schemas.Topup})
def get_topup(call: Call, _: Request) -> tuple[int, Any]:
    """Read a top-up."""
    with call.reading() as (tx, tenant):
        return 200, _topup_views(tx, tenant, [topup_rows.get(tx, tenant.key, call.path["id"])])[0]


@operation(
    "GET /tenants/{tenant}/invoices", "read", schemas.Paging, {200: Listing[schemas.Invoice]}
)
def list_invoices(call: Call, query: schemas.Paging) -> tuple[int, Any]:
    """List invoices."""
    [before] = Window(query.limit, query.cursor).key(1) or [999999]
    with call.reading() as (tx, tenant):
        closed = invoices.standings(tx, tenant.key, utcnow())
    found = [each for each in reversed(closed) if int(f"{each.invoice.period:%Y%m}") < before]
    shown = found[: query.limit]
    cursor = f"{shown[-1].invoice.period:%Y%m}" if len(found) > len(shown) else None
    return 200, Listing([_invoice_view(each) for each in shown], cursor)


@operation(
    "GET /tenants/{tenant}/corrections", "read", schemas.Paging, {200: Listing[schemas.Correction]}
)
def list_corrections(call: Call, query: schemas.Paging) -> tuple[int, Any]:
    """List corrections of charges."""
    with call.reading() as (tx, tenant):
        page = corrections.page(tx, tenant.key, Window(query.limit, query.cursor))
        invoiced = [corrections.invoice_of(tx, each) for each in page.rows]
    listed = [
        schemas.Correction(
            c.id,
            c.reason,
            c.count,
            format_amount(c.amount),
            c.topup_id,
            i.id if i else None,
            c.created_at,
        )
        for c, i in zip(page.rows, invoiced, strict=True)
    ]
    return 200, Listing(listed, page.older)


@operation(
    "GET /tenants/{tenant}/corrections/{correction_id}/usage",
    "read",
    schemas.Paging,
    {200: Listing[schemas.UsageRow]},
)
def list_corrected_usage(call: Call, query: schemas.Paging) -> tuple[int, Any]:
    """List the usage that a correction corrects."""
    with call.reading() as (tx, tenant):
        correction = corrections.get(tx, tenant.key, call.path["correction_id"])
        page = corrections.rows(tx, correction, Window(query.limit, query.cursor))
        names, _ = _usage_filter(tx, tenant, schemas.UsageQuery())
        rows = _usage_views(tx, tenant, names, [row for row, _ in page.rows])
    return 200, Listing(rows, page.older)


@operation("GET /tenants/{tenant}/budgets", "read", Request, {200: Listing[schemas.Budget]})
def list_budgets(call: Call, _: Request) -> tuple[int, Any]:
    """List budgets."""
    with call.reading() as (tx, tenant):
        return 200, budget_listing(tx, tenant)
