"""Tenants, their wallets, and the alerts raised about them."""

from datetime import date, datetime
from typing import Any
from zoneinfo import ZoneInfo

from sqlalchemy import false
from sqlalchemy.orm import Mapped, mapped_column

from engine.core.models.base import Amount, Base, BigInt, Stamp, Total


class Tenant(Base):
    """`id` is the operator's name for the tenant. `key` stands for it in every other table."""

    __tablename__ = "tenants"

    key: Mapped[int] = mapped_column("tenant", primary_key=True, autoincrement=False)
    id: Mapped[str]
    name: Mapped[str]
    timezone: Mapped[str]
    email: Mapped[str | None]
    low_balance: Mapped[Amount | None]
    created_at: Mapped[Stamp]

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.timezone)


class Wallet(Base):
    """Only the two posting functions in the database can change the money in this row.

    `last_id` is the number of the tenant's latest usage row or ledger entry, and `last_seq`
    counts its ledger entries. `accrued` is all its postpaid usage, invoiced or not.
    """

    __tablename__ = "wallets"

    tenant_key: Mapped[int] = mapped_column("tenant", primary_key=True, autoincrement=False)
    postpaid: Mapped[bool]
    suspended: Mapped[bool] = mapped_column(server_default=false())
    rate_card: Mapped[str] = mapped_column(server_default="default")
    balance: Mapped[Amount] = mapped_column(server_default="0")
    last_id: Mapped[BigInt] = mapped_column(server_default="0")
    last_seq: Mapped[BigInt] = mapped_column(server_default="0")
    refusals: Mapped[BigInt] = mapped_column(server_default="0")
    posted_at: Mapped[datetime | None]
    closed_until: Mapped[date | None]
    # Null if it has been postpaid from the start.
    postpaid_since: Mapped[datetime | None]
    accrued: Mapped[Total] = mapped_column(server_default="0")


class Alert(Base):
    """`crossing` names the occasion, so that each raises one alert.

    Alerts with the same `digest` share one email, which says that in place of their messages.
    """

    __tablename__ = "alerts"

    tenant_key: Mapped[int] = mapped_column("tenant", primary_key=True)
    kind: Mapped[str] = mapped_column(primary_key=True)
    crossing: Mapped[str] = mapped_column(primary_key=True)
    message: Mapped[str]
    digest: Mapped[str | None]
    data: Mapped[dict[str, Any]]
    raised_at: Mapped[Stamp]
    queued: Mapped[bool] = mapped_column(server_default=false())
