"""Postpaid invoices, and how each stands with Stripe."""

from datetime import date, datetime
from decimal import Decimal
from typing import Any

import msgspec
from sqlalchemy import Computed, ForeignKey, ForeignKeyConstraint, false
from sqlalchemy.orm import Mapped, mapped_column

from engine.core import ids
from engine.core.models.base import Base, BigInt, Total
from engine.core.models.tenants import Wallet
from engine.core.queue import Queued
from engine.money import Nanos


class Line(msgspec.Struct, omit_defaults=True):
    """One model, or one meter at one price, in one month. A turn counts as one unit.

    A correction's line is negative, and counts the rows that it corrects.
    """

    month: date
    item: str
    metered: bool
    unit_price: Decimal | None
    count: int
    units: int
    amount: Nanos
    correction_id: str | None = None

    def adjusts(self, period: date) -> bool:
        """Whether it is anything other than the usage of its invoice's own month."""
        return self.correction_id is not None or self.month < period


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

    def read_lines(self) -> list[Line]:
        return msgspec.convert(self.lines, list[Line])


class Collection(Queued):
    """How an invoice stands with Stripe. An invoice that is carried forward has none.

    The amounts are Stripe's, and null until it has the invoice. `subtotal` differs from our amount
    due after a revision there; the others include tax.
    """

    __tablename__ = "invoice_collections"

    tenant_key: Mapped[int] = mapped_column("tenant", primary_key=True)
    period: Mapped[date] = mapped_column(primary_key=True)
    status: Mapped[str] = mapped_column(server_default="open")
    stripe_id: Mapped[str | None]
    hosted_url: Mapped[str | None]
    due_at: Mapped[datetime | None]
    # The one definition of "overdue": this moment has passed. It is null once nothing is owed.
    overdue_from: Mapped[datetime | None] = mapped_column(
        Computed("CASE WHEN status IN ('open', 'failed', 'uncollectible') THEN due_at END")
    )
    waits_for: Mapped[str | None]
    reminded: Mapped[str | None]

    subtotal: Mapped[Total | None]
    total: Mapped[Total | None]
    remaining: Mapped[Total | None]
    deferred: Mapped[Total] = mapped_column(server_default="0")
    credited: Mapped[Total] = mapped_column(server_default="0")
    refunded: Mapped[Total] = mapped_column(server_default="0")
    disputed: Mapped[Total] = mapped_column(server_default="0")
    dispute_open: Mapped[bool] = mapped_column(server_default=false())
    version: Mapped[int] = mapped_column(server_default="0")

    __table_args__ = (
        ForeignKeyConstraint(["tenant", "period"], [Invoice.tenant_key, Invoice.period]),
    )
