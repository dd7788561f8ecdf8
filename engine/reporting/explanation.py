"""The lines that add up to a charge, at sale prices."""

import math
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from engine.core.database import Tx
from engine.metering.usage_rows import Usage
from engine.money import EXACT, UNIT, Nanos
from engine.pricing.book import Price
from engine.pricing.counts import LABELS, MAIN
from engine.pricing.rates import RateCard


@dataclass(frozen=True, slots=True)
class ChargeLine:
    """`price` is the sale price of `per` of the things counted."""

    label: str
    amount: Nanos
    count: int | None = None
    price: Decimal | None = None
    per: int = 1


@dataclass(frozen=True, slots=True)
class Explanation:
    lines: list[ChargeLine]
    card: RateCard | None = None
    price: Price | None = None


def explain(tx: Tx, row: Usage) -> Explanation:
    if row.units is not None:
        unit_price = Decimal(row.unit_price or 0)
        return _balanced(row, [_line("Units", row.units, unit_price, 1)])
    markup, per_usd = Decimal(row.markup or 1), Decimal(row.per_usd or 1)
    if row.rate_id is None:
        sale = Fraction(row.reported_usd or 0) * Fraction(per_usd) * Fraction(markup)
        label = "Priced from the provider's own report of this call"
        return _balanced(row, [ChargeLine(label, math.floor(sale * UNIT))])

    extras = row.extras or []
    wanted = [row.rate_id, *(extra.rate_id for extra in extras)]
    cards = {card.id: card for card in tx.plain.select(RateCard, "WHERE id = ANY (%s)", [wanted])}

    def line(kind: str, count: int, rate_id: int, model: str | None = None) -> ChargeLine:
        card = cards[rate_id]
        price = EXACT.multiply(EXACT.multiply(card.rate(kind), markup), per_usd if card.usd else 1)
        label = f"{LABELS[kind]}, {model}" if model else LABELS[kind]
        if kind in ("web_searches", "requests"):
            return _line(label, count, price.scaleb(-6, EXACT), 1)
        return _line(label, count, price, 10**6)

    lines = []
    for kind, count in zip(MAIN, row.tokens or (), strict=True):
        parts = [extra for extra in extras if extra.within == kind]
        if rest := count - sum(part.count for part in parts):
            lines.append(line(kind, rest, row.rate_id))
        lines += [line(part.kind, part.count, part.rate_id) for part in parts]
    lines += [line(e.kind, e.count, e.rate_id, e.model) for e in extras if e.within is None]
    card = cards[row.rate_id]
    price = tx.plain.find(Price, "WHERE id = %s", [card.price_id])
    return Explanation(_balanced(row, lines).lines, card, price)


def _line(label: str, count: int, price: Decimal, per: int) -> ChargeLine:
    return ChargeLine(label, math.floor(Fraction(price) * count * UNIT / per), count, price, per)


def _balanced(row: Usage, lines: list[ChargeLine]) -> Explanation:
    if rest := row.charge - sum(line.amount for line in lines):
        label = "Rounding up"
        if rest < 0:
            label = "Limited to the hold"
        elif row.charge == row.minimum:
            label = "Raised to the minimum charge"
        lines.append(ChargeLine(label, rest))
    return Explanation(lines)
