"""What a stored usage row would cost, and be charged, at the prices now in force."""

from datetime import UTC, date, datetime
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from engine.core.database import Tx
from engine.core.models.prices import Price, PriceRates
from engine.errors import UnknownModel
from engine.money import UNIT, Nanos, ceil_div
from engine.pricing import cost, rates
from engine.pricing.book import Edition
from engine.pricing.rate_cards import Card
from engine.pricing.rates import Rates
from engine.usage.counts import MAIN


class Row(NamedTuple):
    """The columns of a usage row that a correction reads."""

    id: int
    day: date
    occurred_at: datetime
    accrual_id: int | None
    provider: str | None
    item: str
    charge: Nanos
    cost: Nanos | None
    markup: Decimal | None
    minimum: Nanos | None
    cap: Nanos | None
    estimated: bool
    per_usd: Decimal | None
    rate_id: int | None
    input: int
    cache_read: int
    cache_write: int
    output: int
    extras: list[dict[str, Any]] | None
    units: int | None


class _Stored(NamedTuple):
    """The rates that a row was charged at. `has_bands` says that they go by the prompt's size."""

    rates: Rates
    has_bands: bool
    provider_and_model: tuple[str, str]


class Repricer:
    """A row keeps its own counts, tier, markup and exchange rate. Only the prices are today's,
    which for a meter can be the one on the tenant's card."""

    def __init__(self, tx: Tx, book: Edition, card: Card, now: datetime) -> None:
        self._tx, self._book, self._card, self._now = tx, book, card, now
        self._stored: dict[int, _Stored] = {}

    def figures(self, row: Row) -> tuple[Nanos, Nanos]:
        """The charge and the cost. A cost that the provider reported is not ours to revise."""
        if row.units is not None:
            each = self._card.meters.get(row.item) or self._book.meter(row.item, self._now).value
            price = Fraction(each) * row.units * UNIT
            return ceil_div(price.numerator, price.denominator), 0
        if row.rate_id is None or row.markup is None:
            return row.charge, row.cost or 0
        spent = cost.to_nanos(self._exact_cost(row, row.rate_id))
        numerator, denominator = row.markup.as_integer_ratio()
        charge, least = ceil_div(spent * numerator, denominator), row.minimum or self._card.minimum
        if row.estimated:
            return min(max(charge, least), row.cap or row.charge), spent
        return charge or least, spent

    def _exact_cost(self, row: Row, rate_id: int) -> int | Fraction:
        counts = row.input, row.cache_read, row.cache_write, row.output
        main = self._successor(row, rate_id, row.item)
        exact: int | Fraction = sum(
            count * self._rate(row, main, kind) for kind, count in zip(MAIN, counts, strict=True)
        )
        for extra in row.extras or ():
            kind, within = extra["kind"], extra.get("within")
            terms = self._successor(row, extra["rate_id"], extra.get("model") or row.item)
            if kind not in terms.scaled and not within:
                terms = self._rates(extra["rate_id"]).rates
            rate = self._rate(row, terms, kind if kind in terms.scaled else str(within))
            rate *= Fraction(str(extra.get("times") or 1))
            rate -= self._rate(row, main, within) if within else 0
            exact += rate * Fraction(str(extra["count"]))
        return exact

    def _rate(self, row: Row, terms: Rates, kind: str) -> int | Fraction:
        per_usd = terms.usd and (row.per_usd or self._book.per_usd(self._now))
        return terms.scaled[kind] * Fraction(per_usd) if per_usd else terms.scaled[kind]

    def _successor(self, row: Row, rate_id: int, model: str) -> Rates:
        """Today's rates for the tier, the size of prompt and the time of day that the row had."""
        old, has_bands, priced_as = self._rates(rate_id)
        prices = self._book.model(self._tx, row.provider or "", model)
        # A reply can name another model than the one that was held, and priced: a deployment, say.
        held = self._book.model(self._tx, *priced_as)
        if prices is None or (held and held.own and not prices.own):
            prices = held
        if prices is None:
            raise UnknownModel(f"{model} from {row.provider} has no price now")
        # A row can add up several calls, so the band that it was charged in says more than its sum.
        prompt = (
            old.terms.above_tokens + 1
            if has_bands
            else row.input + row.cache_read + row.cache_write
        )
        at = row.occurred_at.astimezone(UTC)
        return prices.version(self._now).rates(at, old.terms.tier, prompt)

    def _rates(self, rate_id: int) -> _Stored:
        if rate_id not in self._stored:
            price = self._tx.get_one(Price, self._tx.get_one(PriceRates, rate_id).price_id)
            found = rates.load(self._tx, PriceRates.price_id == price.id)
            has_bands = any(each.terms.above_tokens for each in found)
            name = price.provider, price.model
            self._stored |= {each.id: _Stored(each, has_bands, name) for each in found}
        return self._stored[rate_id]
