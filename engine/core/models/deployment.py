"""What belongs to the deployment as a whole."""

from datetime import datetime
from typing import Any

from sqlalchemy import true
from sqlalchemy.orm import Mapped, mapped_column

from engine.core.models.base import Base, Stamp


class DeploymentStamp(Base):
    """What `init` fixed for good."""

    __tablename__ = "deployment"

    only_row: Mapped[bool] = mapped_column(primary_key=True, server_default=true())
    payments: Mapped[str]
    currency: Mapped[str]
    secret: Mapped[str]
    created_at: Mapped[Stamp]


class Reconciliation(Base):
    __tablename__ = "reconciliations"

    ran_at: Mapped[datetime] = mapped_column(primary_key=True)
    report: Mapped[dict[str, Any]]


class Schedule(Base):
    """When a background job is next due. While `holder` runs it, `due_at` ends the lease."""

    __tablename__ = "schedules"

    job: Mapped[str] = mapped_column(primary_key=True)
    due_at: Mapped[datetime]
    holder: Mapped[str | None]
    memo: Mapped[dict[str, Any] | None]
