"""Our payments and invoices against Stripe's."""

import time
from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct
from sqlalchemy import func, select

from engine.core import ids
from engine.core.models.books import Entry
from engine.core.models.deployment import DeploymentStamp
from engine.core.models.invoices import Collection, Invoice
from engine.core.models.payments import StripeCustomer, Topup
from engine.core.models.tenants import Wallet
from engine.core.periods import DAY, utcnow
from engine.invoicing import collection
from engine.money import Nanos, format_amount
from engine.payments import plans, readings
from engine.stripe_api import stripe_invoices
from engine.stripe_api.account import StripeAccount
from engine.stripe_api.objects import INVOICE_TAG, TOPUP_TAG, tagged
from engine.stripe_api.records import AllRecords, reversals

_SECONDS_FOR_WEBHOOKS = 1
# A Price's metadata can change, so it says what an invoice was worth only for a while.
_PLANS_CHECKED_FOR = 30 * DAY


class Drift(Struct):
    """`subject` exceeds `other` by `amount`. `key` is the tenant's key, and `tenant` its id."""

    key: int
    check: str
    subject: str
    other: str
    amount: Nanos
    tenant: str | None = None

    @property
    def what(self) -> str:
        """A fault in the books themselves has no `other`."""
        return f"{self.subject} differs from {self.other}" if self.other else self.subject

    def __str__(self) -> str:
        by = f" by {format_amount(self.amount)}" if self.amount else ""
        return f"{self.tenant or 'all tenants'}: {self.what}{by}"


def compare_with_stripe(account: StripeAccount) -> list[Drift]:
    """Raises a `Problem` if Stripe cannot be read, so that no caller takes that for agreement.

    Stripe's lists and our rows cannot come from one moment. So a difference counts only if a
    second comparison, made afresh, finds it too.
    """
    with account.calling():
        if not (first := _compare(account)):
            return []
        time.sleep(_SECONDS_FOR_WEBHOOKS)
        return [drift for drift in _compare(account) if drift in first]


def _compare(account: StripeAccount) -> list[Drift]:
    with account.database.transaction(read_only=True) as tx:
        began = tx.scalars(select(DeploymentStamp.created_at)).one()
    records = AllRecords(account, began)
    sums = select(Entry.topup_id, func.sum(Entry.amount)).where(Entry.topup_id.is_not(None))
    with account.database.transaction(read_only=True, snapshot=True) as tx:
        known = set(tx.scalars(select(Wallet.tenant_key)))
        topups = list(tx.scalars(select(Topup)))
        credited = {str(key): total for key, total in tx.execute(sums.group_by(Entry.topup_id))}
        customers = list(tx.scalars(select(StripeCustomer)))
        sent = [(i, c) for i, c in tx.execute(select(Invoice, Collection).join(Collection))]
    found = [
        *_topups(records, topups, credited),
        *_lost_topups(records, {topup.id for topup in topups}),
        *_lost_plans(records, topups, customers),
        *_invoices(records, sent),
    ]
    # Another deployment may share the Stripe account.
    return [drift for drift in found if drift.key in known]


def _topups(records: AllRecords, topups: list[Topup], credited: dict[str, int]) -> Iterator[Drift]:
    for topup in topups:
        theirs = readings.read(records, topup)
        back, taken = theirs.taken_back, theirs.payment or theirs.status == "mismatch"
        worth = topup.amount - back.refunded - back.disputed if taken else 0
        if off := credited.get(topup.id, 0) - worth:
            yield Drift(topup.tenant_key, "payment", f"top-up {topup.id}", "Stripe", off)


def _lost_topups(records: AllRecords, ours: set[str]) -> Iterator[Drift]:
    """Payments for top-ups that we no longer have, as after restoring an old backup."""
    minor = records.account.currency.minor
    for theirs in (*records.intents.values(), *records.invoices.values()):
        topup_id = tagged(theirs, TOPUP_TAG) or ""
        if topup_id in ours or (parts := ids.split(topup_id)) is None:
            continue
        if "amount_received" in theirs:
            worth = theirs["amount_received"] * minor - reversals(records, [theirs["id"]]).refunded
        elif theirs["status"] == "paid" and (paid := stripe_invoices.read(records, theirs["id"])):
            worth = paid.subtotal - paid.credited - paid.reversals.refunded
        else:
            continue
        if worth > 0:
            yield Drift(parts[1], "payment", f"the missing top-up {topup_id}", "Stripe", -worth)


def _lost_plans(
    records: AllRecords, topups: list[Topup], customers: list[StripeCustomer]
) -> Iterator[Drift]:
    credited = {topup.stripe_invoice for topup in topups}
    by_id = {customer.stripe_id: customer for customer in customers if customer.stripe_id}
    recently = (utcnow() - _PLANS_CHECKED_FOR).timestamp()
    for invoice in records.invoices.values():
        customer = by_id.get(invoice["customer"])
        if not customer or invoice["id"] in credited or not plans.counts_for(invoice, customer):
            continue
        if invoice["status_transitions"]["paid_at"] < recently:
            continue
        if grant := plans.grant_of(records.account, invoice["id"]):
            what = f"the missing credit for the plan's invoice {invoice['id']}"
            yield Drift(customer.tenant_key, "payment", what, "Stripe", -grant.credit)


def _invoices(records: AllRecords, ours: list[tuple[Invoice, Collection]]) -> Iterator[Drift]:
    minor = records.account.currency.minor
    issued: dict[str, dict[str, Nanos]] = defaultdict(dict)
    for theirs in records.invoices.values():
        if theirs["status"] not in ("draft", "void") and (tag := tagged(theirs, INVOICE_TAG)):
            issued[tag][theirs["id"]] = theirs["subtotal"] * minor

    for invoice, sent in ours:
        others = issued.pop(invoice.id, {})
        if sent.next_attempt_at is not None:
            continue  # Still to be sent, where staff can see it.
        key, what = invoice.tenant_key, f"invoice {invoice.id}"
        current = stripe_invoices.read(records, sent.stripe_id) if sent.stripe_id else None
        if current is None:
            yield Drift(key, "stripe invoice", what, "Stripe", invoice.amount_due)
            continue
        others.pop(current.id, None)
        expected = invoice.amount_due if sent.subtotal is None else sent.subtotal
        if off := expected - current.subtotal - sum(others.values()):
            yield Drift(key, "stripe invoice", what, "Stripe", off)
        elif sent.subtotal is None:
            continue  # From an earlier release, which kept fewer figures; the worker reads them.
        elif stale := [n for n, v in collection.figures(current).items() if getattr(sent, n) != v]:
            what += f" ({', '.join(stale)})"
            yield Drift(key, "stripe invoice", what, "Stripe", invoice.amount_due)
    for invoice_id, others in issued.items():
        if parts := ids.split(invoice_id):
            what = f"the missing invoice {invoice_id}"
            yield Drift(parts[1], "stripe invoice", what, "Stripe", -sum(others.values()))
