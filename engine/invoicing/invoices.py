"""Reading invoices, and naming the state that each is in."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum, auto

from sqlalchemy import Select, select

from engine.core.database import Tx
from engine.core.models.books import Usage
from engine.core.models.invoices import Collection, Invoice
from engine.core.periods import month_of
from engine.errors import NotFound
from engine.money import Nanos


class InvoiceState(StrEnum):
    CARRIED = auto()
    NEEDS_EMAIL = auto()
    NEEDS_ADDRESS = auto()
    SENDING = auto()
    OPEN = auto()
    PAYMENT_FAILED = auto()
    OVERDUE = auto()
    UNCOLLECTIBLE = auto()
    PAID = auto()
    DEFERRED = auto()
    CREDITED = auto()
    PARTLY_REFUNDED = auto()
    REFUNDED = auto()
    DISPUTED = auto()
    CHARGED_BACK = auto()
    VOID = auto()


@dataclass(frozen=True, slots=True)
class InvoiceStanding:
    """An invoice, with how it stands at the moment `now`."""

    invoice: Invoice
    sent: Collection | None
    now: datetime

    @property
    def due_at(self) -> datetime | None:
        """Null unless it is waiting to be paid."""
        return self.sent.overdue_from if self.sent else None

    @property
    def payable(self) -> bool:
        return self.due_at is not None

    @property
    def overdue(self) -> bool:
        return self.due_at is not None and self.due_at < self.now

    @property
    def owed(self) -> Nanos:
        """What is left to pay: with tax and less credit notes, once Stripe has the invoice."""
        if self.sent is None or self.sent.status in ("paid", "void"):
            return 0
        return self.invoice.amount_due if self.sent.remaining is None else self.sent.remaining

    @property
    def state(self) -> InvoiceState:
        sent, state = self.sent, InvoiceState
        if sent is None:
            return state.CARRIED
        if sent.status == "paid":
            return _after_payment(sent)
        if sent.status in ("void", "uncollectible"):
            return state(sent.status)
        if not self.payable:
            waiting = {"email": state.NEEDS_EMAIL, "address": state.NEEDS_ADDRESS}
            return waiting.get(sent.waits_for or "", state.SENDING)
        if self.overdue:
            return state.OVERDUE
        return state.PAYMENT_FAILED if sent.status == "failed" else state.OPEN

    @property
    def status(self) -> str:
        """The API's coarser name. An invoice that Stripe calls paid with no money is not."""
        unpaid = {InvoiceState.DEFERRED: "carried", InvoiceState.CREDITED: "void"}
        return unpaid.get(self.state, self.sent.status) if self.sent else "carried"


def _after_payment(sent: Collection) -> InvoiceState:
    if sent.disputed:
        return InvoiceState.DISPUTED if sent.dispute_open else InvoiceState.CHARGED_BACK
    if sent.total and sent.refunded + sent.credited >= sent.total:
        return InvoiceState.REFUNDED if sent.refunded else InvoiceState.CREDITED
    if sent.refunded:
        return InvoiceState.PARTLY_REFUNDED
    return InvoiceState.DEFERRED if sent.deferred else InvoiceState.PAID


def of_tenant(tx: Tx, tenant_key: int) -> list[Invoice]:
    """Oldest first."""
    theirs = select(Invoice).where(Invoice.tenant_key == tenant_key)
    return list(tx.scalars(theirs.order_by(Invoice.period)))


def _standings(tx: Tx, query: Select[Invoice, Collection], now: datetime) -> list[InvoiceStanding]:
    return [InvoiceStanding(invoice, sent, now) for invoice, sent in tx.execute(query)]


def standings(tx: Tx, tenant_key: int, now: datetime) -> list[InvoiceStanding]:
    """Oldest first."""
    theirs = (
        select(Invoice, Collection).outerjoin(Collection).where(Invoice.tenant_key == tenant_key)
    )
    return _standings(tx, theirs.order_by(Invoice.period), now)


def standing(tx: Tx, tenant_key: int, invoice_id: str, now: datetime) -> InvoiceStanding:
    for each in standings(tx, tenant_key, now):
        if each.invoice.id == invoice_id:
            return each
    raise NotFound("there is no such invoice")


def overdue(tx: Tx, now: datetime, limit: int) -> list[InvoiceStanding]:
    """Of all tenants, the longest overdue first."""
    late = select(Invoice, Collection).join(Collection).where(Collection.overdue_from < now)
    return _standings(tx, late.order_by(Collection.overdue_from).limit(limit), now)


def unsent(tx: Tx, now: datetime, limit: int) -> list[InvoiceStanding]:
    """Of all tenants, those that something keeps from being sent. `sent.problem` says what."""
    stuck = Collection.next_attempt_at.is_not(None), Collection.problem.is_not(None)
    return _standings(
        tx, select(Invoice, Collection).join(Collection).where(*stuck).limit(limit), now
    )


def holding(invoices: list[Invoice], row: Usage) -> Invoice | None:
    """The invoice, of a tenant's invoices oldest first, that a usage row is on."""
    if row.accrual_id is None:
        return None
    month = month_of(row.day)
    return next((i for i in invoices if row.id <= i.cutoff and month <= i.period), None)
