"""The tables of the outbox and of the operator's webhook endpoints."""

from datetime import datetime
from enum import StrEnum, auto
from typing import Any

from sqlalchemy import false
from sqlalchemy.orm import Mapped, mapped_column

from engine.core.models.base import Base, BigInt, Stamp
from engine.core.periods import utcnow
from engine.core.queue import Queued


class DeliveryState(StrEnum):
    PENDING = auto()
    SENT = auto()
    FAILED = auto()
    CANCELLED = auto()


class Endpoint(Base):
    """`gone_at` is when it answered 410, and `not_before` the end of a `Retry-After`."""

    __tablename__ = "webhook_endpoints"

    id: Mapped[str] = mapped_column(primary_key=True)
    url: Mapped[str]
    secret: Mapped[str]
    gone_at: Mapped[datetime | None]
    not_before: Mapped[datetime | None]
    created_at: Mapped[Stamp]

    @property
    def resting(self) -> bool:
        return self.not_before is not None and self.not_before > utcnow()


class Message(Queued):
    """`address` is an email address or the id of a webhook endpoint. It waits while pending.

    A `confidential` body has a link that signs someone in, and is encrypted.
    """

    __tablename__ = "outbox"

    id: Mapped[BigInt] = mapped_column(primary_key=True)
    message_id: Mapped[str]
    tenant_key: Mapped[int | None] = mapped_column("tenant")
    channel: Mapped[str]
    address: Mapped[str]
    subject: Mapped[str]
    body: Mapped[str]
    confidential: Mapped[bool] = mapped_column(server_default=false())
    status: Mapped[str] = mapped_column(server_default="pending")
    attempt: Mapped[int] = mapped_column("attempts", server_default="0")
    next_attempt_at: Mapped[Stamp] = mapped_column(nullable=False)
    log: Mapped[list[dict[str, Any]]] = mapped_column(server_default="[]")
    created_at: Mapped[Stamp]
