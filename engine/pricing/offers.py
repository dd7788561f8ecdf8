"""The prices at which a tenant is sold models and meters now. They hold no cost and no markup."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

from engine.core.database import Tx
from engine.errors import UnknownModel
from engine.pricing import listing, sale_prices
from engine.pricing.book import Edition, Name
from engine.pricing.listing import PriceState
from engine.pricing.rate_cards import Card
from engine.usage import tiers


@dataclass(frozen=True, slots=True)
class Offer:
    """`per_million` is by kind, for a short prompt on the standard tier. `varies` says that
    longer prompts, other tiers or other hours cost something else."""

    provider: str
    model: str
    per_million: dict[str, Decimal]
    varies: bool


def models(tx: Tx, book: Edition, card: Card, names: Iterable[Name], now: datetime) -> list[Offer]:
    """Those of the named models that can be billed."""
    offers = []
    for provider, model in names:
        with suppress(UnknownModel):
            if (prices := book.model(tx, provider, model)) is None:
                continue
            version = prices.version(now)
            rates, markup = version.rates(now, tiers.STANDARD, 0), card.markup_of(version).value
            per_usd = book.per_usd(now) if rates.usd else None
            sold = {
                kind: sale_prices.per_million(rates, kind, None, markup, per_usd)
                for kind in rates.terms.every_rate()
            }
            varies = any(
                other.terms.tier != tiers.STANDARD
                or other.terms.above_tokens
                or other.terms.from_minute is not None
                for on_tier in version.by_tier.values()
                for other in on_tier
            )
            offers.append(Offer(provider, model, sold, varies))
    return offers


def search(tx: Tx, book: Edition, text: str, now: datetime) -> list[Name]:
    """The catalogue's models that match. One of the operator's own may be another customer's, so
    it is found only by its whole name."""
    found = (each.row for each in listing.search(tx, book, text, now))
    whole = text.strip().lower()
    return list(
        dict.fromkeys(
            (price.provider, price.model)
            for price in found
            if price.source == "catalogue"
            or whole in (price.model, f"{price.provider} {price.model}")
        )
    )


def meters(tx: Tx, book: Edition, card: Card, now: datetime) -> list[tuple[str, Decimal]]:
    """Each meter's name and unit price."""
    return [
        (each.row.event_type, card.meters.get(each.row.event_type, each.row.unit_price))
        for each in listing.meters(tx, book, now)
        if each.state == PriceState.IN_FORCE
    ]
