"""Rate cards: flat sets of rates, each with the conditions under which it applies."""

from datetime import date, datetime
from decimal import Decimal

from engine.core.plain_sql import Model
from engine.money import plain, scaled
from engine.pricing.counts import MAIN, PART_OF

# A rate is per million, to this many places. Scaled to an integer, count × rate is therefore
# in billionths of a billionth of the currency.
RATE_PLACES = 12


class Terms(Model):
    """A card before it is stored. Minutes are of the UTC day, and `to_minute` is excluded."""

    table = "price_rates"
    tier: str
    above_tokens: int
    starts_on: date | None
    from_minute: int | None
    to_minute: int | None
    weekdays_only: bool
    input: Decimal
    cache_read: Decimal
    cache_write: Decimal
    output: Decimal
    others: dict[str, str]


class RateCard(Terms):
    id: int
    price_id: int
    usd: bool

    def rate(self, kind: str) -> Decimal:
        return Decimal(getattr(self, kind) if kind in MAIN else self.others[kind])

    def terms(self) -> Terms:
        return Terms(*(getattr(self, name) for name in Terms.__struct_fields__))

    def in_force(self, at: datetime) -> bool:
        """`at` is in UTC."""
        if self.starts_on is not None and at.date() < self.starts_on:
            return False
        if self.from_minute is None or self.to_minute is None:
            return True
        if self.weekdays_only and at.weekday() >= 5:
            return False
        return in_window(at.hour * 60 + at.minute, self.from_minute, self.to_minute)


def in_window(minute: int, start: int, end: int) -> bool:
    """Whether a minute of the day lies in a window, which may run past midnight."""
    return (minute - start) % 1440 < (end - start) % 1440


def terms(rates: dict[str, Decimal], tier: str, above_tokens: int = 0) -> Terms:
    """Unconditional terms from the rates that are given. A missing cache rate is the input's."""
    return Terms(
        tier,
        above_tokens,
        None,
        None,
        None,
        False,
        rates["input"],
        rates.get("cache_read", rates["input"]),
        rates.get("cache_write", rates["input"]),
        rates.get("output", Decimal(0)),
        {kind: plain(rate) for kind, rate in sorted(rates.items()) if kind not in MAIN},
    )


class Rates:
    """A card's rates as integers, ready for the debit."""

    __slots__ = ("card", "dearest_input", "dearest_output", "main", "others")

    def __init__(self, card: RateCard) -> None:
        self.card = card
        every = {kind: scaled(card.rate(kind), RATE_PLACES) for kind in (*MAIN, *card.others)}
        self.main = (every["input"], every["cache_read"], every["cache_write"], every["output"])
        self.others = {kind: every[kind] for kind in card.others}
        tokens = {kind: PART_OF.get(kind, kind) for kind in every if kind in (*MAIN, *PART_OF)}
        self.dearest_input = max(every[kind] for kind in tokens if tokens[kind] != "output")
        self.dearest_output = max(every[kind] for kind in tokens if tokens[kind] == "output")
