"""Top-ups, what Stripe confirmed of them, and how a tenant pays."""

from datetime import datetime
from enum import StrEnum, auto

from sqlalchemy import ForeignKey, ForeignKeyConstraint, false
from sqlalchemy.orm import Mapped, mapped_column

from engine.core.models.base import Amount, Base, Stamp
from engine.core.models.tenants import Wallet
from engine.core.queue import Queued
from engine.money import Nanos


class Purpose(StrEnum):
    """Only the schema owner can start the last two."""

    PURCHASE = auto()
    PLAN = auto()
    OPENING = auto()
    CORRECTION = auto()


class TopupState(StrEnum):
    """What a top-up's `status` and its reversals come to, as a customer is told it."""

    PREPARING = auto()
    NOT_STARTED = auto()
    AWAITING_PAYMENT = auto()
    INVOICED = auto()
    CHARGING = auto()
    UNCONFIRMED = auto()
    PROCESSING = auto()
    PAID = auto()
    PARTLY_REFUNDED = auto()
    REFUNDED = auto()
    DISPUTED = auto()
    CHARGED_BACK = auto()
    FAILED = auto()
    TOO_SMALL = auto()
    EXPIRED = auto()
    CANCELLED = auto()
    VOID = auto()
    MISMATCH = auto()


class Topup(Queued):
    """`amount` is the face value; `refunded` and `disputed` are the parts of it now reversed.

    It is paid on Checkout, by a saved card (`automatic`) or by a Stripe invoice. `unconfirmed`
    means that the buyer came back while Stripe could not be read.
    """

    __tablename__ = "topups"

    tenant_key: Mapped[int] = mapped_column(
        "tenant", ForeignKey(Wallet.tenant_key), primary_key=True
    )
    id: Mapped[str] = mapped_column(primary_key=True)
    amount: Mapped[Amount]
    purpose: Mapped[str] = mapped_column(server_default="purchase")
    status: Mapped[str] = mapped_column(server_default="open")
    automatic: Mapped[bool] = mapped_column(server_default=false())
    by_invoice: Mapped[bool] = mapped_column(server_default=false())
    save_card: Mapped[bool] = mapped_column(server_default=false())
    idempotency_key: Mapped[str | None]
    return_url: Mapped[str | None]
    promotion_code: Mapped[str | None]
    promotion_id: Mapped[str | None]
    discount: Mapped[Amount] = mapped_column(server_default="0")
    plan: Mapped[str | None]
    plan_until: Mapped[datetime | None]

    session: Mapped[str | None]
    stripe_invoice: Mapped[str | None]
    checkout_url: Mapped[str | None]
    payment_intent: Mapped[str | None]
    charge: Mapped[str | None]
    receipt_url: Mapped[str | None]

    refunded: Mapped[Amount] = mapped_column(server_default="0")
    disputed: Mapped[Amount] = mapped_column(server_default="0")
    dispute_open: Mapped[bool] = mapped_column(server_default=false())
    unconfirmed: Mapped[bool] = mapped_column(server_default=false())
    version: Mapped[int] = mapped_column(server_default="0")
    created_at: Mapped[Stamp]
    checked_at: Mapped[Stamp]

    @property
    def at_stripe(self) -> bool:
        """Whether Stripe holds something for it that could be paid."""
        return bool(self.session or self.payment_intent or self.stripe_invoice)

    @property
    def kept(self) -> Nanos:
        """How much of the credit has not been taken back."""
        return self.amount - self.refunded - self.disputed if self.status == "paid" else 0

    @property
    def state(self) -> TopupState:
        state = TopupState
        match self.status:
            case "paid" if self.disputed:
                return state.DISPUTED if self.dispute_open else state.CHARGED_BACK
            case "paid" if self.refunded:
                return state.PARTLY_REFUNDED if self.kept else state.REFUNDED
            case "open" if self.automatic:
                return state.CHARGING
            case "open" if self.unconfirmed:
                return state.UNCONFIRMED
            case "open" if not self.checkout_url:
                return state.PREPARING
            case "open":
                return state.INVOICED if self.by_invoice else state.AWAITING_PAYMENT
            case "failed" | "expired" if not (self.at_stripe or self.automatic):
                return state.NOT_STARTED
            case "failed" if self.by_invoice:
                return state.TOO_SMALL
            case "expired" if self.automatic or self.by_invoice:
                return state.CANCELLED if self.automatic else state.VOID
        return state(self.status)


class Payment(Base):
    """What Stripe confirmed: paid = face value - discount + tax.

    `discount` is all of the credit that no money paid for. `fee` is what a plan cost beyond its
    credit, and is not part of `paid`.
    """

    __tablename__ = "payments"

    tenant_key: Mapped[int] = mapped_column("tenant", primary_key=True)
    topup_id: Mapped[str] = mapped_column(primary_key=True)
    stripe_id: Mapped[str]
    paid: Mapped[Amount]
    discount: Mapped[Amount]
    tax: Mapped[Amount]
    fee: Mapped[Amount] = mapped_column(server_default="0")
    confirmed_at: Mapped[Stamp]

    __table_args__ = (ForeignKeyConstraint(["tenant", "topup_id"], [Topup.tenant_key, Topup.id]),)


class StripeCustomer(Base):
    __tablename__ = "stripe_customers"

    tenant_key: Mapped[int] = mapped_column(
        "tenant", ForeignKey(Wallet.tenant_key), primary_key=True
    )
    stripe_id: Mapped[str | None]
    payment_method: Mapped[str | None]
    card_label: Mapped[str | None]
    attempt: Mapped[int] = mapped_column(server_default="0")
    requested_at: Mapped[Stamp]
    plans_from: Mapped[Stamp]


class AutoTopup(Base):
    """An owner's rule. `paused` says why it has stopped until the owner resumes it, and
    `capped_until` when the month ends whose cap it has reached."""

    __tablename__ = "auto_topups"

    tenant_key: Mapped[int] = mapped_column(
        "tenant", ForeignKey(Wallet.tenant_key), primary_key=True
    )
    threshold: Mapped[Amount]
    amount: Mapped[Amount]
    monthly_cap: Mapped[Amount]
    paused: Mapped[str | None]
    capped_until: Mapped[datetime | None]


class StripeRead(Queued):
    """A top-up, or an invoice or payment at Stripe, whose present state is still to be read."""

    __tablename__ = "stripe_reads"

    subject: Mapped[str] = mapped_column(primary_key=True)
