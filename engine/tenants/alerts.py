"""Alerts. Each is raised in the transaction that saw its cause, once for each crossing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.dialects.postgresql import insert

from engine.core.database import Tx
from engine.core.models.tenants import Alert

LOW_BALANCE = "wallet.low_balance"
EMPTY = "wallet.empty"
BUDGET_LOW = "budget.low"
BUDGET_REACHED = "budget.reached"
PAYMENT_FAILED = "payment.failed"
INVOICE_CLOSED = "invoice.closed"
INVOICE_DUE_SOON = "invoice.due_soon"
INVOICE_OVERDUE = "invoice.overdue"
INVOICE_WAITING = "invoice.waiting"
AUTO_TOPUP_CAPPED = "auto_topup.capped"
AUTO_TOPUP_PAUSED = "auto_topup.paused"
USAGE_CORRECTED = "usage.corrected"
STRIPE_REFUSED = "stripe.refused"
BOOKS_AT_FAULT = "verify.fault"
DRIFT_FOUND = "reconciliation.drift"


@dataclass(frozen=True, slots=True)
class Kind:
    """How a kind of alert is emailed. It goes to the tenant or, `for_staff`, to the operators.

    The email links to the top-up, invoice or correction that its data names, or else to `page`.
    """

    subject: str
    page: str = ""
    for_staff: bool = False


KINDS = {
    LOW_BALANCE: Kind("Low balance", "topup"),
    EMPTY: Kind("Wallet empty", "topup"),
    BUDGET_LOW: Kind("Budget nearly used up", "limits"),
    BUDGET_REACHED: Kind("Budget used up", "limits"),
    PAYMENT_FAILED: Kind("Payment failed"),
    INVOICE_CLOSED: Kind("Invoice closed"),
    INVOICE_DUE_SOON: Kind("Invoice due soon"),
    INVOICE_OVERDUE: Kind("Invoice overdue"),
    INVOICE_WAITING: Kind("An invoice is waiting for your details"),
    AUTO_TOPUP_CAPPED: Kind("Auto top-up has reached its cap", "topup"),
    AUTO_TOPUP_PAUSED: Kind("Auto top-up is paused", "topup"),
    USAGE_CORRECTED: Kind("Some charges have been corrected"),
    STRIPE_REFUSED: Kind("Stripe refused a request", for_staff=True),
    BOOKS_AT_FAULT: Kind("A fault in the books", "reconciliation", for_staff=True),
    DRIFT_FOUND: Kind("Drift found", "reconciliation", for_staff=True),
}

# Stands in for a tenant when drift belongs to the deployment as a whole.
NO_TENANT = 0


class Raised(NamedTuple):
    """The columns of a new `Alert`."""

    tenant_key: int
    kind: str
    crossing: str
    message: str
    data: dict[str, object]
    digest: str | None = None


def announce_all(tx: Tx, raised: Iterable[Raised]) -> None:
    """A crossing that has been announced before is passed over."""
    if rows := [alert._asdict() for alert in raised]:
        # Asking for a column back makes SQLAlchemy send many rows in each statement.
        tx.execute(insert(Alert).on_conflict_do_nothing().returning(Alert.kind), rows)


def announce(tx: Tx, tenant: int, kind: str, crossing: str, message: str, **data: object) -> None:
    announce_all(tx, [Raised(tenant, kind, crossing, message, data)])


def recent(tx: Tx, tenant_key: int, limit: int, *, for_staff: bool = False) -> Sequence[Alert]:
    """The latest of those that went to the tenant or, `for_staff`, to the operators."""
    kinds = [name for name, kind in KINDS.items() if kind.for_staff == for_staff]
    found = select(Alert).where(Alert.tenant_key == tenant_key, Alert.kind.in_(kinds))
    return tx.scalars(found.order_by(Alert.raised_at.desc()).limit(limit)).all()
