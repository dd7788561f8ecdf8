"""Postpaid invoices, and how each stands with Stripe."""

from datetime import date, datetime
from typing import Any

from sqlalchemy import ForeignKey, ForeignKeyConstraint, func
from sqlalchemy.orm import Mapped, mapped_column

from engine.core import ids
from engine.core.models.base import Base, BigInt, Total
from engine.core.models.tenants import Wallet
from engine.money import Nanos


class Invoice(Base):
    """Claims the postpaid rows numbered up to `cutoff` that occurred before its month ended and
    are on no earlier invoice. Its lines are part of the row, so none can be added later."""

    __tablename__ = "invoices"

    tenant_key: Mapped[int] = mapped_column(
        "tenant", ForeignKey(Wallet.tenant_key), primary_key=True
    )
    period: Mapped[date] = mapped_column(primary_key=True)
    cutoff: Mapped[BigInt]
    total: Mapped[Total]
    carried_in: Mapped[Total]
    amount_due: Mapped[Total]
    lines: Mapped[list[dict[str, Any]]]
    closed_at: Mapped[datetime]

    @property
    def id(self) -> str:
        return ids.invoice(self.tenant_key, self.period)

    @property
    def carried_out(self) -> Nanos:
        return self.total + self.carried_in - self.amount_due


class Collection(Base):
    """How an invoice stands with Stripe. An invoice that is carried forward has none."""

    __tablename__ = "invoice_collections"

    tenant_key: Mapped[int] = mapped_column("tenant", primary_key=True)
    period: Mapped[date] = mapped_column(primary_key=True)
    status: Mapped[str] = mapped_column(server_default="open")
    stripe_id: Mapped[str | None]
    hosted_url: Mapped[str | None]
    due_at: Mapped[datetime | None]
    attempt: Mapped[int] = mapped_column(server_default="0")
    next_attempt_at: Mapped[datetime | None] = mapped_column(server_default=func.now())
    problem: Mapped[str | None]

    __table_args__ = (
        ForeignKeyConstraint(["tenant", "period"], [Invoice.tenant_key, Invoice.period]),
    )
