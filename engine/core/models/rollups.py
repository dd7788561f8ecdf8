"""Sums of usage that the worker keeps, so that pages need not add up rows."""

from datetime import date

from sqlalchemy import Computed, Double
from sqlalchemy.orm import Mapped, mapped_column

from engine.core.models.base import Base, BigInt, Total


class RollupMark(Base):
    """The rollups hold the tenant's rows numbered up to `rolled_id`."""

    __tablename__ = "rollup_marks"

    tenant_key: Mapped[int] = mapped_column("tenant", primary_key=True, autoincrement=False)
    rolled_id: Mapped[BigInt] = mapped_column(server_default="0")


class UsageRollup(Base):
    __tablename__ = "usage_rollups"

    tenant_key: Mapped[int] = mapped_column("tenant", primary_key=True)
    facet: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[str] = mapped_column(primary_key=True)
    day: Mapped[date] = mapped_column(primary_key=True)
    item: Mapped[str] = mapped_column(primary_key=True)
    metered: Mapped[bool] = mapped_column(primary_key=True)
    estimated: Mapped[bool] = mapped_column(primary_key=True)
    late: Mapped[bool] = mapped_column(primary_key=True)
    postpaid: Mapped[bool] = mapped_column(primary_key=True)
    count: Mapped[BigInt]
    charge: Mapped[Total]
    # In the facets that rank end users: the next power of two above `charge`.
    at_most: Mapped[float | None] = mapped_column(
        Double,
        Computed(
            "CASE WHEN facet IN ('user_day', 'user_month', 'user_item_month', 'user_tag_month') "
            "THEN 2 ^ ceil(ln(greatest(charge, 1)::float8) / ln(2) + 1e-9) END"
        ),
    )


class RevenueRollup(Base):
    __tablename__ = "revenue_rollups"

    grouping: Mapped[str] = mapped_column(primary_key=True)
    month: Mapped[date] = mapped_column(primary_key=True)
    key: Mapped[str] = mapped_column(primary_key=True)
    count: Mapped[BigInt]
    estimates: Mapped[BigInt]
    charge: Mapped[Total]
    cost: Mapped[Total]
    metered: Mapped[Total] = mapped_column(server_default="0")
