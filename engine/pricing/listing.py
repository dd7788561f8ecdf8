"""The price book as staff see it."""

from dataclasses import dataclass
from datetime import UTC, datetime

from sqlalchemy import select

from engine.core.database import Tx
from engine.core.models.prices import ExchangeRate, Meter, Price, PriceRates
from engine.pricing import rates
from engine.pricing.rates import Rates
from engine.pricing.versions import Version
from engine.usage import tiers

_SHOWN = 100


@dataclass(frozen=True, slots=True)
class Listed:
    """`rates` are the standard ones for a short prompt. A `same_as` price has none."""

    price: Price
    rates: Rates | None


def prices(tx: Tx, search: str, now: datetime) -> list[Listed]:
    """The prices whose provider or model has this text or, without any, the operator's own."""
    named = (Price.provider + " " + Price.model).contains(search.lower(), autoescape=True)
    query = select(Price).where(named if search else Price.source == "operator")
    found = tx.scalars(
        query.order_by(Price.provider, Price.model, Price.id.desc()).limit(_SHOWN)
    ).all()
    stored = rates.by_price(rates.load(tx, PriceRates.price_id.in_([p.id for p in found])))

    def standard(p: Price) -> Rates:
        version = Version(p.id, p.provider, p.model, p.effective_from, stored[p.id])
        return version.rates(max(now, p.effective_from).astimezone(UTC), tiers.STANDARD, 0)

    return [Listed(price, standard(price) if price.id in stored else None) for price in found]


def meters(tx: Tx) -> list[Meter]:
    return list(tx.scalars(select(Meter).order_by(Meter.event_type, Meter.effective_from.desc())))


def exchange_rates(tx: Tx) -> list[ExchangeRate]:
    latest = select(ExchangeRate).order_by(ExchangeRate.effective_from.desc()).limit(10)
    return list(tx.scalars(latest))
