"""What the month-end report is made from, beside the ledger."""

from datetime import date, datetime
from typing import Any

from sqlalchemy import ForeignKeyConstraint, func
from sqlalchemy.orm import Mapped, mapped_column

from engine.core.models.base import Base, BigInt, Total
from engine.core.models.invoices import Invoice


class ReceivableEntry(Base):
    """A dated change in how an invoice stands. `added` is tax, and revisions made at Stripe.

    `returned` is money that was refunded or disputed after it was collected. It is not owed again.
    """

    __tablename__ = "receivable_entries"

    tenant_key: Mapped[int] = mapped_column("tenant", primary_key=True)
    period: Mapped[date] = mapped_column(primary_key=True)
    posted_at: Mapped[datetime] = mapped_column(
        primary_key=True, server_default=func.clock_timestamp()
    )
    invoiced: Mapped[Total] = mapped_column(server_default="0")
    added: Mapped[Total] = mapped_column(server_default="0")
    collected: Mapped[Total] = mapped_column(server_default="0")
    credited: Mapped[Total] = mapped_column(server_default="0")
    written_off: Mapped[Total] = mapped_column(server_default="0")
    returned: Mapped[Total] = mapped_column(server_default="0")

    __table_args__ = (
        ForeignKeyConstraint(["tenant", "period"], [Invoice.tenant_key, Invoice.period]),
    )


class StoredMonth(Base):
    """A UTC month whose `MonthEnd` rows are all written."""

    __tablename__ = "stored_months"

    month: Mapped[date] = mapped_column(primary_key=True)
    usage_by_month: Mapped[dict[str, Any]]


class MonthEnd(Base):
    """A tenant's running totals, which cover its rows up to `last_id`."""

    __tablename__ = "month_ends"

    month: Mapped[date] = mapped_column(primary_key=True)
    tenant_key: Mapped[int] = mapped_column("tenant", primary_key=True)
    last_id: Mapped[BigInt]
    totals: Mapped[dict[str, Any]]
