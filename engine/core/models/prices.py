"""The price book. Its rows are never changed: a new price is a new, dated row."""

from datetime import date, datetime
from decimal import Decimal
from typing import Any

from sqlalchemy import ForeignKey, true
from sqlalchemy.orm import Mapped, mapped_column

from engine.core.models.base import Amount, Base, BigInt, Stamp


class PriceBookVersion(Base):
    """Every change raises it. Each debit reads it, so no process prices from a stale cache."""

    __tablename__ = "price_book"

    only_row: Mapped[bool] = mapped_column(primary_key=True, server_default=true())
    version: Mapped[BigInt]


class RateCard(Base):
    """One version of a named set of terms. `models` and `meters` hold decimals as text."""

    __tablename__ = "rate_cards"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    name: Mapped[str]
    pinned_at: Mapped[datetime]
    markup: Mapped[Decimal]
    minimum: Mapped[Amount]
    models: Mapped[dict[str, Any]]
    meters: Mapped[dict[str, Any]]


class RateCardChoice(Base):
    """A tenant is on `default` until its first of these. PostgreSQL alone sets `since`."""

    __tablename__ = "rate_card_choices"

    tenant_key: Mapped[int] = mapped_column("tenant", primary_key=True)
    since: Mapped[Stamp] = mapped_column(primary_key=True)
    rate_card: Mapped[str]


class Price(Base):
    """A model's price from a moment on. With `same_as_model` it has no rates of its own."""

    __tablename__ = "prices"

    id: Mapped[int] = mapped_column(primary_key=True)
    provider: Mapped[str]
    model: Mapped[str]
    source: Mapped[str]
    names: Mapped[list[str]]
    effective_from: Mapped[datetime]
    same_as_provider: Mapped[str | None]
    same_as_model: Mapped[str | None]


class PriceRates(Base):
    """One flat set of a price's rates, per million, with the conditions under which it applies."""

    __tablename__ = "price_rates"

    id: Mapped[int] = mapped_column(primary_key=True)
    price_id: Mapped[int] = mapped_column(ForeignKey(Price.id))
    usd: Mapped[bool]
    tier: Mapped[str]
    above_tokens: Mapped[int]
    starts_on: Mapped[date | None]
    from_minute: Mapped[int | None]
    to_minute: Mapped[int | None]
    weekdays_only: Mapped[bool]
    input: Mapped[Decimal]
    cache_read: Mapped[Decimal]
    cache_write: Mapped[Decimal]
    output: Mapped[Decimal]
    others: Mapped[dict[str, Any]]


class ExchangeRate(Base):
    __tablename__ = "exchange_rates"

    id: Mapped[int] = mapped_column(primary_key=True)
    per_usd: Mapped[Decimal]
    effective_from: Mapped[datetime]


class Meter(Base):
    __tablename__ = "meters"

    id: Mapped[int] = mapped_column(primary_key=True)
    event_type: Mapped[str]
    unit_price: Mapped[Decimal]
    effective_from: Mapped[datetime]


class UnchargedUsage(Base):
    """How many of a tenant's turns counted something that the price book could not price."""

    __tablename__ = "uncharged_usage"

    tenant_key: Mapped[int] = mapped_column("tenant", primary_key=True)
    provider: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    turns: Mapped[BigInt]
    last_seen: Mapped[datetime]
    event_id: Mapped[str]
