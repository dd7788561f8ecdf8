"""Sending each invoice's one total to Stripe, and following what becomes of it there."""

from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, func, select, update

from engine.core import ids, queue
from engine.core.database import Tx
from engine.core.models.invoices import Collection, Invoice
from engine.core.models.tenants import Tenant
from engine.core.periods import day_of, utcnow
from engine.errors import Invalid, Unavailable
from engine.invoicing import receivables
from engine.money import format_amount
from engine.stripe_api import stripe_invoices
from engine.stripe_api.account import StripeAccount
from engine.stripe_api.errors import AddressNeeded
from engine.stripe_api.objects import INVOICE_TAG, moment_of
from engine.stripe_api.records import Records
from engine.stripe_api.stripe_invoices import StripeInvoice
from engine.tenants import alerts, tenants

REMINDER = timedelta(days=5)
_MAX_READS = 8
_WAITING = {
    "email": "The tenant has no email address to send the invoice to.",
    "address": "The tenant has not given the billing address that tax needs.",
}


def by_stripe_id(tx: Tx, stripe_id: str) -> Collection | None:
    return tx.scalar(select(Collection).where(Collection.stripe_id == stripe_id))


def _locked(tx: Tx, sent: Collection) -> Collection:
    return tx.get_one(Collection, (sent.tenant_key, sent.period), with_for_update=True)


def send_due(account: StripeAccount) -> None:
    with account.database.transaction() as tx:
        has_email = Collection.tenant_key.in_(select(Tenant.key).where(Tenant.email.is_not(None)))
        _wake(tx, Collection.waits_for == "email", has_email)
    queue.work_through(account.database, Collection, lambda sent: _send(account, sent))
    remind(account, utcnow())


def address_given(account: StripeAccount, tenant_key: int) -> None:
    with account.database.transaction() as tx:
        _wake(tx, Collection.waits_for == "address", Collection.tenant_key == tenant_key)


def _wake(tx: Tx, *which: ColumnElement[bool]) -> None:
    waiting = update(Collection).where(Collection.next_attempt_at.is_not(None), *which)
    tx.execute(waiting.values(waits_for=None, next_attempt_at=func.now()))


def _send(account: StripeAccount, sent: Collection) -> None:
    with account.database.transaction(read_only=True) as tx:
        invoice = tx.get_one(Invoice, (sent.tenant_key, sent.period))
        tenant = tenants.by_key(tx, sent.tenant_key)
    if tenant.email is None:
        raise _wait_for(account, sent, "email")

    def keep(draft_id: str) -> str:
        with account.database.transaction() as tx:
            current = _locked(tx, sent)
            if current.stripe_id in (None, sent.stripe_id):
                current.stripe_id = draft_id
            return current.stripe_id or draft_id

    description = f"Usage, {invoice.period:%B %Y}"
    order = stripe_invoices.Order((INVOICE_TAG, invoice.id), invoice.amount_due, description)
    try:
        stripe_invoices.issue(account, tenant, order, sent.stripe_id, sent.attempt, keep)
    except AddressNeeded:
        raise _wait_for(account, sent, "address") from None
    refresh(account, sent)


def _wait_for(account: StripeAccount, sent: Collection, what: str) -> Invalid:
    """Tell the tenant's owners what is missing, and return the same for staff to read."""
    needs = "an email address to be sent to" if what == "email" else "a billing address, for tax"
    message = f"The invoice for {sent.period:%B %Y} is waiting for {needs}. An owner can add one."
    with account.database.transaction() as tx:
        _locked(tx, sent).waits_for = what
        _announce(tx, sent, alerts.INVOICE_WAITING, message, what)
    return Invalid(_WAITING[what])


def _announce(tx: Tx, sent: Collection, kind: str, message: str, occasion: str = "") -> None:
    invoice_id = ids.invoice(sent.tenant_key, sent.period)
    amount = {} if sent.remaining is None else {"amount": format_amount(sent.remaining)}
    crossing = f"{invoice_id} {occasion}".strip()
    alerts.announce(tx, sent.tenant_key, kind, crossing, message, invoice_id=invoice_id, **amount)


def figures(theirs: StripeInvoice) -> dict[str, object]:
    """What a `Collection` holds when it agrees with Stripe."""
    failed = theirs.status == "open" and theirs.source["attempt_count"]
    return {
        "status": "failed" if failed else theirs.status,
        "subtotal": theirs.subtotal,
        "total": theirs.total,
        "remaining": theirs.remaining,
        "deferred": theirs.deferred,
        "credited": theirs.credited,
        "refunded": theirs.reversals.refunded,
        "disputed": theirs.reversals.disputed,
        "dispute_open": theirs.reversals.dispute_open,
    }


def refresh(account: StripeAccount, sent: Collection) -> None:
    """Read an invoice's present state at Stripe, and record it."""
    for _ in range(_MAX_READS):
        with account.database.transaction(read_only=True) as tx:
            before = tx.get_one(Collection, (sent.tenant_key, sent.period))
        with account.calling():
            theirs = stripe_invoices.read(Records(account), before.stripe_id or "")
        if theirs is None or theirs.status == "draft":
            return
        with account.database.transaction() as tx:
            current = _locked(tx, sent)
            # If someone wrote while we read Stripe, theirs may be the later reading.
            if current.version == before.version:
                _record(tx, current, theirs)
                return
    raise Unavailable("the invoice kept changing while it was read")


def _record(tx: Tx, sent: Collection, theirs: StripeInvoice) -> None:
    for name, value in figures(theirs).items():
        setattr(sent, name, value)
    receivables.post_difference(tx, sent, theirs)
    due_at = moment_of(theirs.source["due_date"])
    if due_at != sent.due_at:
        sent.due_at, sent.reminded = due_at, None
    sent.stripe_id, sent.hosted_url = theirs.id, theirs.source["hosted_invoice_url"]
    sent.waits_for = sent.problem = None
    sent.version += 1
    if sent.status == "failed":
        message = f"A payment of the invoice for {sent.period:%B %Y} failed."
        _announce(tx, sent, alerts.PAYMENT_FAILED, message)


def remind(account: StripeAccount, now: datetime) -> None:
    """Warn a few days before an unpaid invoice stops new work, and say so when it has."""
    soon = (Collection.overdue_from < now + REMINDER) & Collection.reminded.is_(None)
    late = (Collection.overdue_from < now) & Collection.reminded.is_distinct_from("overdue")
    with account.database.transaction(read_only=True) as tx:
        due = tx.scalars(select(Collection).where(soon | late).limit(200)).all()
    for seen in due:
        with account.database.transaction() as tx:
            sent = _locked(tx, seen)
            if (deadline := sent.overdue_from) is None:
                continue
            day = day_of(deadline, tenants.by_key(tx, sent.tenant_key).zone)
            subject, date = f"The invoice for {sent.period:%B %Y}", f"{day.day} {day:%B}"
            if deadline < now:
                sent.reminded, kind = "overdue", alerts.INVOICE_OVERDUE
                message = f"{subject} was due on {date}. New work is refused until it is paid."
            else:
                sent.reminded, kind = "soon", alerts.INVOICE_DUE_SOON
                message = f"{subject} is due on {date}. If it is unpaid then, new work is refused."
            _announce(tx, sent, kind, message, f"{day}")
