"""Corrections: append-only records of what was given back for usage rows, which never change."""

from datetime import date

from sqlalchemy import ForeignKey, ForeignKeyConstraint
from sqlalchemy.orm import Mapped, mapped_column

from engine.core.models.base import Amount, Base, BigInt, Stamp, Total
from engine.core.models.payments import Topup
from engine.core.models.tenants import Wallet


class Correction(Base):
    """What one run of `correct` gave back to one tenant, for its prepaid or its postpaid rows.

    `reason` is for the customer; `name` and `terms` are the operator's. Postpaid rows come off the
    invoice that follows the months before `closed_until`.
    """

    __tablename__ = "corrections"

    tenant_key: Mapped[int] = mapped_column(
        "tenant", ForeignKey(Wallet.tenant_key), primary_key=True
    )
    id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str]
    reason: Mapped[str]
    terms: Mapped[str]
    count: Mapped[BigInt]
    amount: Mapped[Total]
    postpaid: Mapped[bool]
    topup_id: Mapped[str | None]
    closed_until: Mapped[date | None]
    created_at: Mapped[Stamp]

    __table_args__ = (ForeignKeyConstraint(["tenant", "topup_id"], [Topup.tenant_key, Topup.id]),)


class CorrectedRow(Base):
    __tablename__ = "corrected_rows"

    tenant_key: Mapped[int] = mapped_column("tenant", primary_key=True)
    usage_id: Mapped[BigInt] = mapped_column(primary_key=True)
    correction_id: Mapped[str]
    amount: Mapped[Amount]


class CorrectionSum(Base):
    """For the revenue report. `cost` is how much lower the repriced rows' cost turned out to be."""

    __tablename__ = "correction_sums"

    tenant_key: Mapped[int] = mapped_column("tenant", primary_key=True)
    correction_id: Mapped[str] = mapped_column(primary_key=True)
    month: Mapped[date] = mapped_column(primary_key=True)
    item: Mapped[str] = mapped_column(primary_key=True)
    amount: Mapped[Total]
    cost: Mapped[Total]

    __table_args__ = (
        ForeignKeyConstraint(["tenant", "correction_id"], [Correction.tenant_key, Correction.id]),
    )
