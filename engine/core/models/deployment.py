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
    """When a background job is next due. While `holder` runs it, `due_at` ends the lease.

    `problem` says why its latest run failed, and `failing_since` when the failures began.
    """

    __tablename__ = "schedules"

    job: Mapped[str] = mapped_column(primary_key=True)
    due_at: Mapped[datetime]
    holder: Mapped[str | None]
    memo: Mapped[dict[str, Any] | None]
    problem: Mapped[str | None]
    failing_since: Mapped[datetime | None]


class SetAside(Base):
    """An item that a background job could not handle. `subject` names it within the tenant."""

    __tablename__ = "set_aside"

    job: Mapped[str] = mapped_column(primary_key=True)
    tenant_key: Mapped[int] = mapped_column("tenant", primary_key=True)
    subject: Mapped[str] = mapped_column(primary_key=True)
    problem: Mapped[str]
    first_failed_at: Mapped[Stamp]
    tried_at: Mapped[datetime]


class SchemaSupport(Base):
    """The oldest program that can run on this schema, by the last migration that it knows."""

    __tablename__ = "schema_support"

    only_row: Mapped[bool] = mapped_column(primary_key=True, server_default=true())
    oldest: Mapped[str]
