"""The tables of the outbox and of the operator's webhook endpoints."""

from typing import Any

from sqlalchemy.orm import Mapped, mapped_column

from engine.core.models.base import Base, BigInt, Stamp


class Endpoint(Base):
    __tablename__ = "webhook_endpoints"

    id: Mapped[str] = mapped_column(primary_key=True)
    url: Mapped[str]
    secret: Mapped[str]
    created_at: Mapped[Stamp]


class Message(Base):
    """`address` is an email address or the id of a webhook endpoint."""

    __tablename__ = "outbox"

    id: Mapped[BigInt] = mapped_column(primary_key=True)
    message_id: Mapped[str]
    channel: Mapped[str]
    address: Mapped[str]
    subject: Mapped[str]
    body: Mapped[str]
    status: Mapped[str] = mapped_column(server_default="pending")
    attempts: Mapped[int] = mapped_column(server_default="0")
    next_attempt_at: Mapped[Stamp]
    log: Mapped[list[dict[str, Any]]] = mapped_column(server_default="[]")
    created_at: Mapped[Stamp]
