"""The price book as one process remembers it, until its version in the database moves."""

import re
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Protocol, TypeVar

from engine.core import deployment
from engine.core.database import Tx
from engine.core.plain_sql import Model
from engine.errors import UnknownMeter, UnknownModel
from engine.pricing import tiers
from engine.pricing.rates import RateCard, Rates

_MAX_REMEMBERED = 10_000
_MONTH_DAY = r"(0[1-9]|1[0-2])-?(0[1-9]|[12]\d|3[01])"
_DATE_SUFFIX = re.compile(rf"([-@]20\d\d-?{_MONTH_DAY}|-preview-\d\d-(\d\d|20\d\d))$")
_BEDROCK_VERSION = re.compile(r"-v\d(:\d)?$")


class Price(Model):
    table = "prices"
    id: int
    provider: str
    model: str
    source: str
    names: list[str]
    effective_from: datetime


class Meter(Model):
    table = "meters"
    id: int
    event_type: str
    unit_price: Decimal
    effective_from: datetime


class ExchangeRate(Model):
    table = "exchange_rates"
    id: int
    per_usd: Decimal
    effective_from: datetime


class _Dated(Protocol):
    @property
    def effective_from(self) -> datetime: ...


D = TypeVar("D", bound=_Dated)


def in_force(history: Sequence[D], at: datetime) -> D:
    """The latest item that had begun. The first also covers the time before it."""
    for item in reversed(history):
        if item.effective_from <= at:
            return item
    return history[0]


class Version:
    """One dated price of a model, with its cards for each tier, most specific first."""

    def __init__(self, price: Price, cards: list[RateCard]) -> None:
        self.price = price
        self.effective_from = price.effective_from
        self._by_tier: dict[str, list[Rates]] = {}
        for card in sorted(cards, key=_specificity, reverse=True):
            self._by_tier.setdefault(card.tier, []).append(Rates(card))

    def cards(self, tier: str) -> list[Rates]:
        return self._by_tier.get(tier) or self._by_tier[tiers.STANDARD]

    def rates(self, at: datetime, tier: str, input_tokens: int) -> Rates:
        cards = self.cards(tier)
        for rates in cards:
            card = rates.card
            if (not card.above_tokens or input_tokens > card.above_tokens) and card.in_force(at):
                return rates
        return cards[-1]


def _specificity(card: RateCard) -> tuple[date, bool, int]:
    return card.starts_on or date.min, card.from_minute is not None, card.above_tokens


class ModelPrices:
    """The price histories that may apply to a name, the one that wins first."""

    def __init__(self, histories: list[list[Version]]) -> None:
        self._histories = histories
        self._first = min((history[0] for history in histories), key=lambda v: v.price.id)

    def version(self, at: datetime) -> Version:
        for history in self._histories:
            # A model's first price covers earlier turns, and no later one does.
            if history[0].effective_from <= at or history[0] is self._first:
                return in_force(history, at)
        return self._first

    def rates_within(
        self, start: datetime, end: datetime, tier: str, max_input: int
    ) -> Iterator[Rates]:
        """Every card that could apply to a turn of up to this size in this span."""
        versions = [version for history in self._histories for version in history]
        cards = [rates.card for version in versions for rates in version.cards(tier)]
        moments = {start, *(version.effective_from for version in versions)}
        minutes = {0, *(m for c in cards for m in (c.from_minute, c.to_minute) if m is not None)}
        for day in {start.date(), end.date()}:
            midnight = datetime(day.year, day.month, day.day, tzinfo=UTC)
            moments.update(midnight + timedelta(minutes=minute) for minute in minutes)
        sizes = {0, *(card.above_tokens + 1 for card in cards if card.above_tokens < max_input)}
        for at in moments:
            if start <= at <= end:
                version = self.version(at)
                yield from (version.rates(at.astimezone(UTC), tier, size) for size in sizes)


class Edition:
    """The book at one version. Providers are read when first asked for."""

    def __init__(self, tx: Tx, version: int) -> None:
        self.version = version
        self.currency = deployment.load(tx).currency
        [(markup, self.minimum)] = tx.plain.tuples(
            "SELECT markup, minimum FROM markups ORDER BY pinned_at DESC LIMIT 1"
        )
        self.markup = Decimal(markup)
        self.markup_ratio = self.markup.as_integer_ratio()
        self.exchange_rates = tx.plain.select(ExchangeRate, "ORDER BY effective_from, id")
        self._meters: dict[str, list[Meter]] = {}
        for meter in tx.plain.select(Meter, "ORDER BY effective_from, id"):
            self._meters.setdefault(meter.event_type, []).append(meter)
        self._providers: dict[str, dict[tuple[str, str], list[Version]]] = {}
        self._models: dict[tuple[str, str], ModelPrices | None] = {}

    def meter(self, event_type: str, at: datetime) -> Meter:
        if event_type not in self._meters:
            raise UnknownMeter(f"there is no meter named {event_type}", "event_type")
        return in_force(self._meters[event_type], at)

    def per_usd(self, at: datetime) -> Decimal | None:
        """What a dollar of catalogue price costs here. None in a deployment that bills dollars."""
        if self.currency.code == "USD":
            return None
        if not self.exchange_rates:
            raise UnknownModel(
                f"this price is in USD and no exchange rate to {self.currency.code} is set", "model"
            )
        return Decimal(in_force(self.exchange_rates, at).per_usd)

    def model(self, tx: Tx, provider: str, model: str) -> ModelPrices | None:
        try:
            return self._models[provider, model]
        except KeyError:
            if len(self._models) >= _MAX_REMEMBERED:
                self._models, self._providers = {}, {}
            found = self._models[provider, model] = self._match(tx, provider, model.lower())
            return found

    def _match(self, tx: Tx, provider: str, name: str) -> ModelPrices | None:
        known = self._providers.get(provider)
        if known is None:
            known = self._providers[provider] = _read_provider(tx, provider)
        bare = _BEDROCK_VERSION.sub("", name) if provider == "aws" else name
        spellings = list(dict.fromkeys([name, bare, _DATE_SUFFIX.sub("", bare)]))

        def listed(spelling: str) -> list[Version] | None:
            return known.get(("catalogue", spelling))

        catalogue = next(filter(None, map(listed, spellings)), None)
        if catalogue:
            # A dated release that the catalogue prices apart is not the undated model.
            model = catalogue[-1].price.model
            same = [s for s in spellings if (listed(s) or catalogue)[-1].price.model == model]
            spellings = list(dict.fromkeys([*same, model]))
        own = [known[key] for s in spellings if (key := ("operator", s)) in known]
        histories = [*own, catalogue] if catalogue else own
        return ModelPrices(histories) if histories else None


def versions_of(tx: Tx, prices: list[Price]) -> list[Version]:
    cards: dict[int, list[RateCard]] = {price.id: [] for price in prices}
    for card in (
        tx.plain.select(RateCard, "WHERE price_id = ANY(%s)", [list(cards)]) if cards else ()
    ):
        cards[card.price_id].append(card)
    return [Version(price, cards[price.id]) for price in prices]


def _read_provider(tx: Tx, provider: str) -> dict[tuple[str, str], list[Version]]:
    """A provider's price histories, by source and name."""
    prices = tx.plain.select(Price, "WHERE provider = %s ORDER BY effective_from, id", [provider])
    histories: dict[tuple[str, str], list[Version]] = {}
    for version in versions_of(tx, prices):
        for name in version.price.names:
            histories.setdefault((version.price.source, name), []).append(version)
    return histories


class PriceBook:
    def __init__(self) -> None:
        self._edition: Edition | None = None

    def at_version(self, tx: Tx, version: int) -> Edition:
        edition = self._edition
        if edition is None or edition.version != version:
            edition = self._edition = Edition(tx, version)
        return edition
