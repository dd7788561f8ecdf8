"""An invoice as an itemised PDF. Its amounts are exact, so that they add up."""

from collections.abc import Iterator
from decimal import Decimal

from engine.core.deployment import Deployment
from engine.core.models.invoices import Invoice, Line
from engine.core.models.tenants import Tenant
from engine.core.periods import day_of
from engine.invoicing.invoices import InvoiceStanding
from engine.money import Nanos, format_amount, plain
from portal.accounts.branding import Brand
from portal.web.customer.pdf import MUTED, Paper
from portal.web.formats import counted, day


def render(
    standing: InvoiceStanding, tenant: Tenant, brand: Brand, deployment: Deployment
) -> bytes:
    invoice, sent, lines = standing.invoice, standing.sent, standing.invoice.read_lines()
    names = [tenant.name, tenant.email or "", *(line.item for line in lines)]
    paper = Paper(f"Invoice for {invoice.period:%B %Y}", brand, deployment, names)
    facts = {
        "Issued by": brand.name,
        "Customer": tenant.name,
        "Account": ", ".join(filter(None, (tenant.id, tenant.email))),
        "Invoice": invoice.id,
        "Issued on": day(day_of(invoice.closed_at, tenant.zone)),
        "Due on": day(day_of(sent.due_at, tenant.zone)) if sent and sent.due_at else "",
    }
    paper.facts((label, value) for label, value in facts.items() if value)
    code = deployment.currency.code
    paper.table(
        [
            ("Model or meter", 6, "LEFT"),
            ("Month", 4, "LEFT"),
            ("Units", 3, "RIGHT"),
            (f"Unit price ({code})", 4, "RIGHT"),
            (f"Amount ({code})", 4, "RIGHT"),
        ],
        [_row(invoice, line) for line in lines],
        [(label, format_amount(amount)) for label, amount in _sums(standing)],
    )
    used = [line for line in lines if not line.correction_id]
    notes = {
        "A turn is priced by its own tokens, so a model's unit price is the mean for its turns. "
        "The portal has each turn with its prices.": any(not line.metered for line in used),
        "An adjustment is usage from an earlier month that missed that month's invoice. It has the "
        "price of its own time.": any(line.month < invoice.period for line in used),
        "A correction gives back part or all of earlier charges.": len(used) < len(lines),
        "What is too small to charge is carried to the next invoice.": invoice.carried_out > 0,
        f"What is left to pay is as of {day(day_of(standing.now, tenant.zone))}.": True,
    }
    for note in filter(notes.get, notes):
        paper.write(note, 8, MUTED, gap=1)
    return paper.output()


def _row(invoice: Invoice, line: Line) -> tuple[str, ...]:
    month, amount = f"{line.month:%b %Y}", format_amount(line.amount)
    if line.correction_id:
        return line.item, f"{month}, correction", counted(line.count, "charge"), "", amount
    month += ", adjustment" if line.adjusts(invoice.period) else ""
    if line.metered:
        return line.item, month, f"{line.units:,}", plain(line.unit_price or 0), amount
    mean = Decimal(f"{Decimal(line.amount).scaleb(-9) / line.units:.4g}")
    return line.item, month, counted(line.units, "turn"), f"{plain(mean)} mean", amount


def _sums(standing: InvoiceStanding) -> Iterator[tuple[str, Nanos]]:
    invoice, sent = standing.invoice, standing.sent
    yield "Usage in all", invoice.total
    if invoice.carried_in:
        yield "Carried in from before", invoice.carried_in
    if invoice.carried_out:
        yield "Carried forward", -invoice.carried_out
    yield "Invoiced", invoice.amount_due
    if sent and sent.subtotal is not None and sent.total is not None:
        if sent.subtotal != invoice.amount_due:
            yield "Revised to", sent.subtotal
        if sent.total != sent.subtotal:
            yield "With tax and discounts", sent.total
        if sent.credited:
            yield "Credit notes", -sent.credited
        if sent.refunded:
            yield "Refunded", -sent.refunded
    yield "Left to pay" + (" (void)" if standing.state == "void" else ""), standing.owed
