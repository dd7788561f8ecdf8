"""Rate cards: the terms on which a tenant is sold what the price book costs.

The schema owner pins a card, and each pin adds a whole new version of it. An operator only
chooses which card a tenant is on.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from operator import itemgetter

from sqlalchemy import func, insert, select

from engine.core.database import Tx
from engine.core.models.prices import RateCard, RateCardChoice
from engine.core.models.tenants import Wallet
from engine.errors import Invalid
from engine.money import Nanos, ceil_div
from engine.pricing.versions import Version

DEFAULT = "default"


class Markup:
    __slots__ = ("_denominator", "_numerator", "value")

    def __init__(self, value: Decimal) -> None:
        self.value = value
        self._numerator, self._denominator = value.as_integer_ratio()

    def on(self, cost: Nanos) -> Nanos:
        return ceil_div(cost * self._numerator, self._denominator)


def model_key(provider: str, model: str) -> str:
    """A markup follows the price, so it covers every name that is priced as this model."""
    return f"{provider} {model}"


@dataclass(frozen=True, slots=True)
class Card:
    """One version of a card. `models` is by `model_key`, and `meters` holds unit prices."""

    id: int
    name: str
    pinned_at: datetime
    markup: Markup
    minimum: Nanos
    models: Mapping[str, Markup]
    meters: Mapping[str, Decimal]

    @classmethod
    def of(cls, row: RateCard) -> Card:
        models = {key: Markup(Decimal(value)) for key, value in row.models.items()}
        meters = {name: Decimal(value) for name, value in row.meters.items()}
        return cls(row.id, row.name, row.pinned_at, Markup(row.markup), row.minimum, models, meters)

    def markup_of(self, price: Version) -> Markup:
        if not self.models:
            return self.markup
        return self.models.get(model_key(price.provider, price.model), self.markup)


def clean_name(text: str, field: str = "rate_card") -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,62}", name := text.strip().lower()):
        raise Invalid(f"{field} must be up to 63 letters, digits or the signs _ - .", field)
    return name


def in_force(tx: Tx) -> dict[str, Card]:
    """The latest version of each card, by name."""
    latest = RateCard.id.in_(select(func.max(RateCard.id)).group_by(RateCard.name))
    found = tx.scalars(select(RateCard).where(latest).order_by(RateCard.name))
    return {row.name: Card.of(row) for row in found}


def by_id(tx: Tx, card_id: int) -> Card:
    return Card.of(tx.get_one(RateCard, card_id))


def of_tenant(tx: Tx, tenant_key: int) -> Card:
    name = tx.scalars(select(Wallet.rate_card).where(Wallet.tenant_key == tenant_key)).one()
    return in_force(tx)[name]


def check_pinned(tx: Tx, text: str) -> str:
    """The card's name as it is stored."""
    if (name := text.strip().lower()) not in (cards := in_force(tx)):
        known = ", ".join(list(cards)[:20])
        raise Invalid(
            f"rate_card must be a pinned card ({known}); see `turnledger pin`", "rate_card"
        )
    return name


def choose(tx: Tx, wallet: Wallet, text: str) -> None:
    """Put a locked wallet on a card, from now on."""
    if (name := check_pinned(tx, text)) != wallet.rate_card:
        wallet.rate_card = name
        tx.execute(insert(RateCardChoice).values(tenant_key=wallet.tenant_key, rate_card=name))


type Timeline = list[tuple[datetime, int]]
# When a card was pinned, with the version's id, or when it was chosen, with none.
type _Change = tuple[datetime, str, int | None]


def timelines(tx: Tx, tenant_keys: Sequence[int]) -> dict[int, Timeline]:
    """For each tenant: from when each version applied to it, by its id, oldest first."""
    choices: dict[int, list[_Change]] = {key: [] for key in tenant_keys}
    names = {DEFAULT}
    chosen = select(RateCardChoice.tenant_key, RateCardChoice.since, RateCardChoice.rate_card)
    for key, since, name in tx.execute(chosen.where(RateCardChoice.tenant_key.in_(tenant_keys))):
        choices[key].append((since, name, None))
        names.add(name)
    pinned = select(RateCard.pinned_at, RateCard.name, RateCard.id).where(RateCard.name.in_(names))
    pins = tx.execute(pinned.order_by(RateCard.id)).all()
    return {key: _timeline([*pins, *theirs]) for key, theirs in choices.items()}


def _timeline(changes: Iterable[_Change]) -> Timeline:
    chosen, latest = DEFAULT, dict[str, int]()
    spans: Timeline = []
    for since, name, version in sorted(changes, key=itemgetter(0)):
        if version is None:
            chosen = name
        else:
            latest[name] = version
        if chosen in latest and (not spans or spans[-1][1] != latest[chosen]):
            spans.append((since, latest[chosen]))
    return spans
