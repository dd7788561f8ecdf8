"""Dates each change in what an invoice is owed, so that a past month's figures never move."""

from sqlalchemy import func, select

from engine.core.database import Tx
from engine.core.models.invoices import Collection, Invoice
from engine.core.models.month_end import ReceivableEntry
from engine.stripe_api.stripe_invoices import StripeInvoice


def post_issued(tx: Tx, invoices: list[Invoice]) -> None:
    tx.add_all(
        ReceivableEntry(tenant_key=each.tenant_key, period=each.period, invoiced=each.amount_due)
        for each in invoices
    )


def post_difference(tx: Tx, sent: Collection, theirs: StripeInvoice) -> None:
    """Post what separates the entries from Stripe's figures. The caller has locked `sent`."""
    # What Stripe asks for can include what earlier invoices left on the customer's balance.
    unpaid = 0 if theirs.status in ("paid", "void") else min(theirs.remaining, theirs.total)
    part_paid = theirs.total - theirs.credited - unpaid if theirs.source["amount_paid"] else 0
    collected = theirs.cash if theirs.status == "paid" else max(part_paid, 0)
    due = tx.get_one(Invoice, (sent.tenant_key, sent.period)).amount_due
    wanted = {
        "added": theirs.total - due,
        "collected": collected,
        "credited": theirs.total - collected - unpaid,
        "written_off": unpaid if theirs.status == "uncollectible" else 0,
        "returned": theirs.reversals.refunded + theirs.reversals.disputed,
    }
    sums = select(*(func.coalesce(func.sum(getattr(ReceivableEntry, name)), 0) for name in wanted))
    its = ReceivableEntry.tenant_key == sent.tenant_key, ReceivableEntry.period == sent.period
    posted = tx.execute(sums.where(*its)).one()
    changes = {name: wanted[name] - so_far for name, so_far in zip(wanted, posted, strict=True)}
    if any(changes.values()):
        tx.add(ReceivableEntry(tenant_key=sent.tenant_key, period=sent.period, **changes))
