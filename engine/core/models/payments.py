"""Top-ups, what Stripe confirmed of them, and how a tenant pays."""

from sqlalchemy import ForeignKey, ForeignKeyConstraint, false
from sqlalchemy.orm import Mapped, mapped_column

from engine.core.models.base import Amount, Base, Stamp
from engine.core.models.tenants import Wallet


class Topup(Base):
    """`amount` is the face value; `refunded` and `disputed` are the parts of it now reversed."""

    __tablename__ = "topups"

    tenant_key: Mapped[int] = mapped_column(
        "tenant", ForeignKey(Wallet.tenant_key), primary_key=True
    )
    id: Mapped[str] = mapped_column(primary_key=True)
    amount: Mapped[Amount]
    status: Mapped[str] = mapped_column(server_default="open")
    automatic: Mapped[bool] = mapped_column(server_default=false())
    save_card: Mapped[bool] = mapped_column(server_default=false())
    idempotency_key: Mapped[str | None]
    promotion_code: Mapped[str | None]
    promotion_id: Mapped[str | None]
    discount: Mapped[Amount] = mapped_column(server_default="0")
    session: Mapped[str | None]
    checkout_url: Mapped[str | None]
    payment_intent: Mapped[str | None]
    charge: Mapped[str | None]
    receipt_url: Mapped[str | None]
    problem: Mapped[str | None]
    refunded: Mapped[Amount] = mapped_column(server_default="0")
    disputed: Mapped[Amount] = mapped_column(server_default="0")
    attempt: Mapped[int] = mapped_column(server_default="0")
    version: Mapped[int] = mapped_column(server_default="0")
    created_at: Mapped[Stamp]
    checked_at: Mapped[Stamp]


class Payment(Base):
    """What Stripe confirmed: paid = face value - discount + tax."""

    __tablename__ = "payments"

    tenant_key: Mapped[int] = mapped_column("tenant", primary_key=True)
    topup_id: Mapped[str] = mapped_column(primary_key=True)
    stripe_id: Mapped[str]
    paid: Mapped[Amount]
    discount: Mapped[Amount]
    tax: Mapped[Amount]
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


class AutoTopup(Base):
    """An owner's rule. `paused` says why it has stopped."""

    __tablename__ = "auto_topups"

    tenant_key: Mapped[int] = mapped_column(
        "tenant", ForeignKey(Wallet.tenant_key), primary_key=True
    )
    threshold: Mapped[Amount]
    amount: Mapped[Amount]
    monthly_cap: Mapped[Amount]
    paused: Mapped[str | None]
