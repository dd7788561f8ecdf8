"""Flat sets of rates, each with the conditions under which it applies."""

from collections.abc import Iterable
from datetime import date, datetime
from decimal import ROUND_DOWN, Decimal
from functools import cached_property

from msgspec import Struct
from sqlalchemy import ColumnElement, select

from engine.core.database import Tx
from engine.core.models.prices import PriceRates
from engine.money import EXACT, plain, scaled
from engine.usage.counts import MAIN, PART_OF

# A rate is per million, to this many places. Scaled to an integer, count × rate is therefore
# in billionths of a billionth of the currency.
RATE_PLACES = 12
# Where these parts have no rate of their own, a price lacks something that staff should know of.
ALWAYS_DEARER = frozenset(["cache_write_1h", "cache_write_12h"])


class Terms(Struct):
    """Rates and their conditions. Minutes are of the UTC day, and `to_minute` is excluded."""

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

    def rate(self, kind: str) -> Decimal:
        return Decimal(getattr(self, kind) if kind in MAIN else self.others[kind])

    def every_rate(self) -> dict[str, Decimal]:
        return {kind: self.rate(kind) for kind in (*MAIN, *self.others)}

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


def is_token(kind: str) -> bool:
    return kind in MAIN or kind in PART_OF


def per_million(rate: Decimal, *, rounding: str = ROUND_DOWN) -> Decimal:
    """A worked-out rate as it is stored. A cost is rounded up, so rounding down here keeps an
    hour at 0.111 from costing a billionth more than that."""
    return Decimal(plain(rate.quantize(Decimal(1).scaleb(-RATE_PLACES), rounding, EXACT)))


def terms(rates: dict[str, Decimal], tier: str, above_tokens: int = 0) -> Terms:
    """Unconditional terms from the rates that are given. A missing cache rate is the input's."""
    uncached = rates.get("input", Decimal(0))
    return Terms(
        tier,
        above_tokens,
        None,
        None,
        None,
        False,
        uncached,
        rates.get("cache_read", uncached),
        rates.get("cache_write", uncached),
        rates.get("output", Decimal(0)),
        {kind: plain(rate) for kind, rate in sorted(rates.items()) if kind not in MAIN},
    )


class Rates:
    """Stored terms, with their rates also as integers for the debit.

    A process keeps these across transactions, so they hold no row of a session.
    """

    def __init__(self, row: PriceRates) -> None:
        self.id, self.price_id, self.usd = row.id, row.price_id, row.usd
        self.terms = Terms(*(getattr(row, name) for name in Terms.__struct_fields__))
        self.scaled = {k: scaled(rate, RATE_PLACES) for k, rate in self.terms.every_rate().items()}
        # Otherwise the model is priced by the second, the character or the page.
        self.by_token = self.terms.input > 0
        # These parts cost what their class does, and so need no line of their own.
        self.plain_parts = PART_OF.keys() - self.scaled.keys() - ALWAYS_DEARER

    @cached_property
    def dearest_input(self) -> int:
        return self._dearest("input", "cache_read", "cache_write")

    @cached_property
    def dearest_output(self) -> int:
        return self._dearest("output")

    def _dearest(self, *classes: str) -> int:
        """The highest rate that a token of these main classes can have."""
        return max(rate for kind, rate in self.scaled.items() if PART_OF.get(kind, kind) in classes)


def load(tx: Tx, which: ColumnElement[bool]) -> list[Rates]:
    return [
        Rates(row) for row in tx.scalars(select(PriceRates).where(which).order_by(PriceRates.id))
    ]


def by_price(found: Iterable[Rates]) -> dict[int, list[Rates]]:
    grouped: dict[int, list[Rates]] = {}
    for rates in found:
        grouped.setdefault(rates.price_id, []).append(rates)
    return grouped
