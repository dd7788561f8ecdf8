"""Which of a model's prices and rates apply at a moment, on a tier and to a size of prompt."""

from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, timedelta
from functools import cached_property
from typing import Protocol

from engine.pricing.rates import Rates
from engine.usage import providers, tiers


class _Dated(Protocol):
    @property
    def effective_from(self) -> datetime: ...


def in_force[D: _Dated](history: Sequence[D], at: datetime) -> D:
    """The latest item that had begun. The first also covers the time before it."""
    for item in reversed(history):
        if item.effective_from <= at:
            return item
    return history[0]


class Version:
    """One dated price of a model, with its rates for each tier, most specific first."""

    def __init__(
        self, price_id: int, provider: str, model: str, start: datetime, rates: list[Rates]
    ) -> None:
        self.price_id, self.provider, self.model = price_id, provider, model
        self.effective_from = start
        from_google = providers.canonical(provider) in providers.GOOGLE
        self.grounds_by_prompt = from_google and providers.grounds_by_prompt(model)
        self.by_tier: dict[str, list[Rates]] = {}
        for each in sorted(rates, key=_specificity, reverse=True):
            self.by_tier.setdefault(each.terms.tier, []).append(each)

    def on_tier(self, tier: str) -> list[Rates]:
        return self.by_tier.get(tier) or self.by_tier[tiers.STANDARD]

    def rates(self, at: datetime, tier: str, prompt_tokens: int) -> Rates:
        candidates = self.on_tier(tier)
        if len(candidates) > 1:
            for rates in candidates:
                terms = rates.terms
                fits = not terms.above_tokens or prompt_tokens > terms.above_tokens
                if fits and terms.in_force(at):
                    return rates
        return candidates[-1]


def _specificity(rates: Rates) -> tuple[date, bool, int]:
    terms = rates.terms
    return terms.starts_on or date.min, terms.from_minute is not None, terms.above_tokens


class SameAs:
    """One dated price that has no rates of its own, and follows another model's."""

    def __init__(self, price_id: int, start: datetime, target: ModelPrices) -> None:
        self.price_id, self.effective_from, self.target = price_id, start, target


History = list[Version | SameAs]


class ModelPrices:
    """The prices that may apply to a name: the operator's, the closest first, then the catalogue's.

    `respelled` says that they were found only under a library's spelling or a maker's list.
    """

    def __init__(self, own: list[History], listed: list[Version], *, respelled: bool) -> None:
        self.own, self.listed, self.respelled = own, listed, respelled
        self._histories: list[Sequence[Version | SameAs]] = [*own, listed] if listed else [*own]
        self._first = min((history[0] for history in self._histories), key=lambda v: v.price_id)

    def version(self, at: datetime) -> Version:
        found = self.entry(at)
        return found.target.version(at) if isinstance(found, SameAs) else found

    def canonical(self, at: datetime) -> tuple[str, str]:
        """The provider and model that this name stands for, whatever its spelling or price."""
        found = self.entry(at)
        if isinstance(found, SameAs):
            return found.target.canonical(at)
        found = self.listed[-1] if self.listed else found
        return providers.canonical(found.provider), found.model

    def entry(self, at: datetime) -> Version | SameAs:
        """The price that applies, which may only name another."""
        for history in self._histories:
            # A model's first price covers earlier turns, and no later one does.
            if history[0].effective_from <= at or history[0] is self._first:
                return in_force(history, at)
        return self._first

    @cached_property
    def _changes(self) -> tuple[set[datetime], set[timedelta]]:
        """When the rates may change: at these moments, and at these times of each UTC day."""
        dated = list(self._everything())
        versions = [each for each in dated if isinstance(each, Version)]
        terms = [r.terms for v in versions for rates in v.by_tier.values() for r in rates]
        moments = {each.effective_from for each in dated}
        moments |= {_midnight(t.starts_on) for t in terms if t.starts_on}
        minutes = {m for t in terms for m in (t.from_minute, t.to_minute) if m is not None}
        minutes |= {0 for t in terms if t.weekdays_only}
        return moments, {timedelta(minutes=minute) for minute in minutes}

    def _everything(self) -> Iterator[Version | SameAs]:
        for history in self._histories:
            for each in history:
                yield each
                if isinstance(each, SameAs):
                    yield from each.target._everything()

    def rates_within(
        self, start: datetime, end: datetime, tier: str, max_input: int
    ) -> Iterator[Rates]:
        """All the rates that could apply to a turn of up to this size in this span."""
        dated, daily = self._changes
        changes = [*dated, *(_midnight(at.date()) + time for time in daily for at in (start, end))]
        for at in (start, *(at for at in changes if start < at <= end)):
            version, in_utc = self.version(at), at.astimezone(UTC)
            for above in {0, *(rates.terms.above_tokens for rates in version.on_tier(tier))}:
                yield version.rates(in_utc, tier, above + 1 if above < max_input else 0)


def _midnight(day: date) -> datetime:
    return datetime(day.year, day.month, day.day, tzinfo=UTC)
