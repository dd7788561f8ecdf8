"""What a provider charges for a turn's counts, and the lines that this is made of."""

from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from fractions import Fraction

from msgspec import Struct

from engine.errors import Invalid, UnknownModel
from engine.money import UNIT, Nanos, ceil_div
from engine.pricing.book import Edition
from engine.pricing.rates import ALWAYS_DEARER, Rates, is_token
from engine.pricing.versions import Version
from engine.usage.counts import LABELS, MAIN, MEASURES, PART_OF, Counts

# Anthropic charges this much more for every token when inference stays in the United States.
US_ONLY = Decimal("1.1")
# Where a model is not priced by the token, a hold's `max_input_tokens` bounds its measure.
MEASURE_PER_TOKEN = {"characters": Decimal(1), "audio_seconds": Decimal("0.1")}


class Extra(Struct, gc=False, omit_defaults=True):
    """A line of a charge beyond the row's four counts at the row's rates, as the row stores it.

    `within` names the main count that includes these tokens, which are then not charged there.
    `times` multiplies the line's rate.
    """

    kind: str
    count: int | Decimal
    rate_id: int
    within: str | None = None
    model: str | None = None
    times: Decimal | None = None


class Cost(Struct, gc=False):
    """`exact` is in billionths of a billionth. `rates` are those of the row's four counts."""

    rates: Rates
    exact: int | Fraction
    per_usd: Decimal | None = None
    extras: list[Extra] | None = None
    # The kinds that were counted, and for which the model has no rate.
    unrated: tuple[str, ...] = ()


def to_nanos(exact: int | Fraction) -> Nanos:
    return ceil_div(exact.numerator, exact.denominator * UNIT)


def of_counts(
    book: Edition,
    version: Version,
    counts: Counts,
    at: datetime,
    tier: str,
    other_models: Sequence[tuple[str, Version, Counts]] = (),
) -> Cost:
    """The four counts at one set of rates, and an extra line for all that differs from that."""
    rates = _rates_for(version, counts.calls[0] if counts.calls else counts, at, tier)
    rate = rates.scaled
    cost = Cost(
        rates,
        counts.input * rate["input"]
        + counts.cache_read * rate["cache_read"]
        + counts.cache_write * rate["cache_write"]
        + counts.output * rate["output"],
    )
    if rates.usd and (per_usd := book.per_usd(at)):
        cost.per_usd, cost.exact = per_usd, cost.exact * Fraction(per_usd)
    has_lines = counts.parts and not rates.plain_parts.issuperset(counts.parts)
    if not (has_lines or counts.calls or counts.us_only or other_models or "requests" in rate):
        return cost

    lines = _Lines(book, cost, at, US_ONLY if counts.us_only else None)
    for call in counts.calls or (counts,):
        lines.add_tokens(call, rates if call is counts else _rates_for(version, call, at, tier))
    lines.add_fees(counts, rates, by_prompt=version.grounds_by_prompt)
    for model, its_version, its_counts in other_models:
        lines.add_tokens(its_counts, _rates_for(its_version, its_counts, at, tier), model)
    return cost


def of_bounds(rates: Rates, max_input: int, max_output: int) -> int | Fraction:
    """The most that one call within these bounds costs, leaving out its tools."""
    if rates.by_token:
        work: int | Fraction = max_input * rates.dearest_input + max_output * rates.dearest_output
    else:
        work = sum(
            max_input * Fraction(each) * rates.scaled.get(kind, 0)
            for kind, each in MEASURE_PER_TOKEN.items()
        )
    return work + rates.scaled.get("requests", 0)


def check_measured(cost: Cost, counts: Counts, model: str) -> None:
    """Refuse counts that the model's price has no rate for at all, which would cost nothing."""
    if cost.extras or (cost.rates.by_token and (any(counts.main) or not cost.unrated)):
        return
    if not cost.rates.by_token:
        units = " or ".join(LABELS[kind].lower() for kind in MEASURES if kind in cost.rates.scaled)
        raise UnknownModel(f"{model} is priced by its {units}, and the turn counts none", "model")
    counted = ", ".join(LABELS[kind].lower() for kind in cost.unrated)
    raise Invalid(
        f"usage counts only {counted}, for which {model} has no rate; add one with POST /v1/prices",
        "usage",
    )


def _rates_for(version: Version, counts: Counts, at: datetime, tier: str) -> Rates:
    prompt = counts.prompt_size or counts.input + counts.cache_read + counts.cache_write
    rates = version.rates(at, tier, prompt)
    if counts.requests > 1 and rates.terms.above_tokens:
        raise Invalid(
            f"usage adds up {counts.requests:,} calls, and {version.model} costs more for a prompt "
            f"above {rates.terms.above_tokens:,} tokens, so the total cannot be priced; report "
            "each call, or include request_usage_entries",
            "usage",
        )
    return rates


class _Lines:
    """Adds extra lines to a cost."""

    __slots__ = ("_at", "_book", "_cost", "_lines", "_times")

    def __init__(self, book: Edition, cost: Cost, at: datetime, times: Decimal | None) -> None:
        self._book, self._cost, self._at, self._times = book, cost, at, times
        self._lines: dict[tuple[str, int, str | None], Extra] = {}

    def add_tokens(self, counts: Counts, rates: Rates, model: str | None = None) -> None:
        """The row's counts leave out another model's, so no line of that is within them."""
        apart: dict[str, int | Decimal] = {}
        for kind, count in counts.parts.items() if counts.parts else ():
            if kind in rates.scaled and (whole := PART_OF.get(kind)):
                apart[whole] = apart.get(whole, 0) + count
                self._add(kind, count, rates, None if model else whole, model)
            elif kind in ALWAYS_DEARER:
                self._cost.unrated += (kind,)
        if model or self._times or rates is not self._cost.rates:
            for kind, total in zip(MAIN, counts.main, strict=True):
                if rest := total - apart.get(kind, 0):
                    self._add(kind, rest, rates, None if model else kind, model)

    def add_fees(self, counts: Counts, rates: Rates, *, by_prompt: bool) -> None:
        if "requests" in rates.scaled:
            self._add("requests", counts.requests, rates)
        for kind, count in counts.parts.items() if counts.parts else ():
            if kind in PART_OF:
                continue
            if kind not in rates.scaled:
                self._cost.unrated += (kind,)
            elif by_prompt and kind == "web_searches":
                self._add(kind, min(count, counts.requests), rates)
            else:
                self._add(kind, count, rates)

    def _add(
        self,
        kind: str,
        count: int | Decimal,
        rates: Rates,
        within: str | None = None,
        model: str | None = None,
    ) -> None:
        cost, times = self._cost, self._times if self._times and is_token(kind) else None
        rate: int | Fraction = rates.scaled[kind] * Fraction(times) if times else rates.scaled[kind]
        if within:
            rate -= cost.rates.scaled[within]
        if rates.usd and (per_usd := self._book.per_usd(self._at)):
            cost.per_usd, rate = per_usd, rate * Fraction(per_usd)
        cost.exact += rate * (count if isinstance(count, int) else Fraction(count))

        if earlier := self._lines.get((kind, rates.id, model)):
            earlier.count += count
        else:
            extra = self._lines[kind, rates.id, model] = Extra(
                kind, count, rates.id, within, model, times
            )
            cost.extras = cost.extras or []
            cost.extras.append(extra)
