"""A monthly statement as a PDF. Its amounts are exact, so that they add up."""

from engine.core.deployment import Deployment
from engine.core.models.tenants import Tenant
from engine.core.periods import day_of
from engine.money import format_amount
from engine.reporting.ledger import Statement
from portal.accounts.branding import Brand
from portal.web.customer.pdf import MUTED, Paper

_KINDS = {
    "topup": "Top-up",
    "refund": "Refund",
    "dispute": "Dispute",
    "reinstatement": "Reinstatement",
}


def render(
    statement: Statement, final: bool, tenant: Tenant, brand: Brand, deployment: Deployment
) -> bytes:
    title = f"Statement for {statement.month:%B %Y}" + ("" if final else ", so far")
    paper, moved = Paper(title, brand, deployment, [tenant.name]), statement.movement
    amount = f"Amount ({deployment.currency.code})", 3, "RIGHT"
    paper.facts(
        [
            ("Customer", tenant.name),
            ("Account", tenant.id),
            ("Dates", f"By when each entry was posted, in {tenant.timezone}"),
        ]
    )
    if statement.invoiced:
        where = f"the invoice {statement.invoice_id}" if statement.invoice_id else "your invoices"
        paper.write(f"Postpaid usage is not on statements. See {where}.", gap=4)
    if statement.only_invoiced:
        return paper.output()
    reversals = len(statement.payments) - moved.counts["topup"]
    paper.table(
        [("Movement", 7, "LEFT"), ("Entries", 2, "RIGHT"), amount],
        [
            ("Opening balance", "", format_amount(moved.opening)),
            ("Top-ups", f"{moved.counts['topup']:,}", format_amount(moved.topups)),
            ("Usage", f"{moved.counts['usage']:,}", format_amount(-moved.usage)),
            (
                "Refunds and disputes, less reinstatements",
                f"{reversals:,}",
                format_amount(-moved.reversals),
            ),
        ],
        [("Closing balance", format_amount(moved.closing))],
    )
    if statement.payments:
        paper.write("Payments", 12, bold=True, gap=1)
        paper.table(
            [("Posted", 2, "LEFT"), ("Kind", 2, "LEFT"), ("Top-up", 5, "LEFT"), amount],
            [
                (
                    str(day_of(entry.posted_at, tenant.zone)),
                    _KINDS[entry.kind],
                    entry.topup_id or "",
                    format_amount(entry.amount),
                )
                for entry in statement.payments
            ],
        )
    paper.write(f"Ledger digest, up to entry {moved.last_seq}", 12, bold=True, gap=2)
    paper.write(statement.digest, gap=1)
    paper.write(
        "Keep this copy. If any entry up to here is ever changed, the ledger no longer gives "
        "this digest.",
        9,
        MUTED,
    )
    return paper.output()
