"""The lines that add up to a charge, at sale prices."""

import math
from dataclasses import dataclass, replace
from decimal import Context, Decimal
from fractions import Fraction

import msgspec

from engine.core.database import Tx
from engine.core.models.books import Usage
from engine.core.models.prices import Price, PriceRates
from engine.money import EXACT, UNIT, Nanos
from engine.pricing import rates, sale_prices
from engine.pricing.cost import Extra
from engine.pricing.rates import Terms
from engine.usage.counts import LABELS, MAIN


@dataclass(frozen=True, slots=True)
class ChargeLine:
    """`price` is the sale price of `per` of the things counted."""

    label: str
    amount: Nanos
    count: int | Decimal | None = None
    price: Decimal | None = None
    per: int = 1


@dataclass(frozen=True, slots=True)
class Explanation:
    lines: list[ChargeLine]
    card: Terms | None = None
    price: Price | None = None


def explain(tx: Tx, row: Usage) -> Explanation:
    if row.units is not None:
        unit_price = Decimal(row.unit_price or 0)
        return _balanced(row, [_line("Units", row.units, unit_price, 1)])
    markup = Decimal(row.markup or 1)
    if row.rate_id is None:
        sale = sale_prices.of_cost(Decimal(row.reported_usd or 0), markup, row.per_usd)
        label = "Priced from the provider's own report of this call"
        return _balanced(row, [ChargeLine(label, math.floor(Fraction(sale) * UNIT))])

    extras = msgspec.convert(row.extras or [], list[Extra])
    wanted = PriceRates.id.in_({row.rate_id, *(extra.rate_id for extra in extras)})
    by_id = {each.id: each for each in rates.load(tx, wanted)}
    main = by_id[row.rate_id]

    def line(extra: Extra) -> ChargeLine:
        its = by_id[extra.rate_id]
        price = sale_prices.per_million(its, extra.kind, extra.times, markup, row.per_usd)
        label = _label(extra, its.terms, main.terms)
        if rates.is_token(extra.kind) or extra.kind == "characters":
            return _line(label, extra.count, price, 10**6)
        each = _line(label, extra.count, price.scaleb(-6, EXACT), 1)
        if extra.kind == "audio_seconds":
            # A rate that the provider gives by the hour has endless digits by the second.
            return replace(each, price=price.scaleb(-6, Context(prec=10)))
        return each

    lines = []
    for kind, count in zip(MAIN, row.tokens or (), strict=True):
        parts = [extra for extra in extras if extra.within == kind]
        if rest := count - sum(part.count for part in parts):
            lines.append(line(Extra(kind, rest, main.id)))
        lines += map(line, parts)
    lines += [line(extra) for extra in extras if extra.within is None]
    return Explanation(_balanced(row, lines).lines, main.terms, tx.get(Price, main.price_id))


def _label(extra: Extra, terms: Terms, main: Terms) -> str:
    """What was counted, and whatever sets its rate apart from the row's."""
    words = [LABELS[extra.kind]]
    if extra.model:
        words.append(extra.model)
    elif terms.above_tokens != main.above_tokens:
        bound = (
            f"over {terms.above_tokens:,}" if terms.above_tokens else f"up to {main.above_tokens:,}"
        )
        words.append(f"prompts {bound}")
    if extra.times:
        words.append("US only")
    return ", ".join(words)


def _line(label: str, count: int | Decimal, price: Decimal, per: int) -> ChargeLine:
    amount = math.floor(Fraction(price) * Fraction(count) * UNIT / per)
    return ChargeLine(label, amount, count, price, per)


def _balanced(row: Usage, lines: list[ChargeLine]) -> Explanation:
    if rest := row.charge - sum(line.amount for line in lines):
        label = "Rounding up"
        if rest < 0:
            label = "Limited to the hold"
        elif row.charge == row.minimum:
            label = "Raised to the minimum charge"
        lines.append(ChargeLine(label, rest))
    return Explanation(lines)
