"""Pinning terms on a rate card. Only the schema owner can, since it rewrites a CHECK."""

from dataclasses import dataclass
from decimal import Decimal

from sqlalchemy import func, insert, select, update

from engine.admin.owner import between_debits
from engine.core.database import Tx
from engine.core.models.prices import PriceBookVersion, RateCard
from engine.core.periods import utcnow
from engine.errors import Invalid
from engine.money import Nanos, plain
from engine.pricing import rate_cards
from engine.pricing.book import Edition


@dataclass(slots=True)
class Terms:
    """A card's next version, while it is being put together."""

    name: str
    markup: Decimal
    minimum: Nanos
    models: dict[str, Decimal]
    meters: dict[str, Decimal]


def present(tx: Tx, name: str) -> Terms:
    """A card's terms. One that does not exist yet starts from the default markup and minimum."""
    cards = rate_cards.in_force(tx)
    if (card := cards.get(name)) is None:
        card = cards[rate_cards.DEFAULT]
        return Terms(name, card.markup.value, card.minimum, {}, {})
    models = {key: markup.value for key, markup in card.models.items()}
    return Terms(name, card.markup.value, card.minimum, models, dict(card.meters))


def model_key(tx: Tx, provider: str, model: str) -> str:
    """The price that a name is charged by now. A typo must not pin a markup that nothing uses."""
    book, provider, model = Edition(tx, 0), provider.strip().lower(), model.strip()
    if (prices := book.model(tx, provider, model)) is None:
        raise book.no_price(tx, provider, model)
    version = prices.version(utcnow())
    return rate_cards.model_key(version.provider, version.model)


def meter_name(tx: Tx, text: str) -> str:
    Edition(tx, 0).meter(name := text.strip().lower(), utcnow())
    return name


def pin(tx: Tx, terms: Terms) -> None:
    """From now on, PostgreSQL refuses the card's tenants a usage row on any other terms."""
    if not all(0 < markup <= 1000 for markup in (terms.markup, *terms.models.values())):
        raise Invalid("the markup must be above 0 and at most 1000; 1.25 adds 25%", "markup")
    if terms.minimum <= 0:
        raise Invalid("the minimum charge must be above zero", "minimum-charge")
    if not all(terms.meters.values()):
        raise Invalid("the unit price must be above zero", "unit-price")
    if terms.name in rate_cards.in_force(tx) and terms == present(tx, terms.name):
        return

    def add_version() -> None:
        # With debits held back, every row under the old terms is older than the new ones.
        tx.execute(
            insert(RateCard).values(
                id=(tx.scalar(select(func.max(RateCard.id))) or 0) + 1,
                name=terms.name,
                pinned_at=func.clock_timestamp(),
                markup=terms.markup,
                minimum=terms.minimum,
                models={key: plain(markup) for key, markup in terms.models.items()},
                meters={name: plain(price) for name, price in terms.meters.items()},
            )
        )
        tx.execute(update(PriceBookVersion).values(version=PriceBookVersion.version + 1))
        tx.plain.run("SELECT enforce_markup()")

    between_debits(tx, add_version)
