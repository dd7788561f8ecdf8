"""Turns the `genai-prices` catalogue into rates and exact names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from decimal import ROUND_HALF_EVEN, Decimal

from msgspec.structs import replace
lazy from genai_prices import data, types

from engine.money import EXACT
from engine.pricing import rates
from engine.pricing.rates import Terms
from engine.usage import tiers
from engine.usage.counts import MAIN, MEASURES, PART_OF

_CONTEXTS = {
    "flex": {"service_tier": "flex"},
    "priority": {"service_tier": "priority"},
    "fast": {"service_tier": "fast", "speed": "fast"},
    "ultrafast": {"service_tier": "ultrafast"},
    "batch": {"processing": "batch"},
}
# OpenAI renamed its priority tier, and answers a request for either name with the old one.
_OPENAI_SAME_TIER = {"priority": "fast", "fast": "priority"}
# The catalogue's names for rates: the kind that each is for, and of how many.
_UNITS = {f"{kind}_mtok": (kind, 10**6) for kind in (*MAIN, *PART_OF)} | {
    "web_searches_kcount": ("web_searches", 1000),
    "storage_searches_kcount": ("file_searches", 1000),
    "code_executions_kcount": ("code_executions", 1000),
    "rerank_searches_kcount": ("rerank_searches", 1000),
    "requests_kcount": ("requests", 1000),
    "input_text_messages_kcount": ("text_messages", 1000),
    "input_document_kpages": ("pages", 1000),
    "input_mchars": ("characters", 10**6),
    "audio_hours": ("audio_seconds", 3600),
    "input_audio_hours": ("audio_seconds", 3600),
}
_NAME_PREFIXES = {
    "aws": ("us.", "eu.", "apac.", "au.", "jp.", "us-gov.", "global."),
    "google": ("models/",),
}
# The catalogue cannot say so, but DeepSeek's two peak windows apply from Monday to Friday.
_WEEKDAY_WINDOWS = {("deepseek", 60, 240), ("deepseek", 360, 600)}
_DATED_PATTERN = re.compile(r"(-|\[-@\])\\d(\{8\}|\{4\}-\\d\{2\}-\\d\{2\})?$")


@dataclass(frozen=True, slots=True)
class Entry:
    provider: str
    model: str
    names: list[str]
    terms: list[Terms]


def entries(providers: list[types.Provider] | None = None) -> Iterator[Entry]:
    """Every model that has a price above zero for its input, in tokens or another measure."""
    for provider in providers or data.providers:
        for model, names in zip(provider.models, _names(provider), strict=True):
            if terms := _terms(provider.id, model):
                yield Entry(provider.id, model.id.lower(), names, terms)


def _literals(clause: types.MatchLogic) -> Iterator[str]:
    """The names that a rule spells out. Its looser reach (any prefix, any suffix) is dropped."""
    if isinstance(clause, types.ClauseOr | types.ClauseAnd):
        for each in clause.or_ if isinstance(clause, types.ClauseOr) else clause.and_:
            yield from _literals(each)
    elif isinstance(clause, types.ClauseRegex):
        bare = _DATED_PATTERN.sub("", clause.regex.removeprefix("^").removesuffix("$"))
        if re.fullmatch(r"(\\\W|[\w/:-])+", bare):
            yield bare.replace("\\", "").lower()
    else:
        yield next(iter(vars(clause).values())).lower()


def _names(provider: types.Provider) -> list[list[str]]:
    """Each model's names. An id belongs to its model; an alias to the first model that lists it."""
    owners = {model.id.lower(): model for model in reversed(provider.models)}
    for model in provider.models:
        for name in _literals(model.match):
            owners.setdefault(name, model)
    for prefix in _NAME_PREFIXES.get(provider.id, ()):
        for name, model in list(owners.items()):
            if not name.startswith(_NAME_PREFIXES[provider.id]) and (
                provider.find_model(prefix + name) is model or prefix == "models/"
            ):
                owners.setdefault(prefix + name, model)
    names: dict[int, list[str]] = {}
    for name, model in sorted(owners.items()):
        names.setdefault(id(model), []).append(name)
    return [names.get(id(model), []) for model in provider.models]


def _terms(provider: str, model: types.ModelInfo) -> list[Terms]:
    conditional = [] if isinstance(model.prices, types.ModelPrice) else model.prices
    constraints = [each.constraint for each in (*conditional, *(model.price_variants or ()))]
    days = sorted({c.start_date for c in constraints if isinstance(c, types.StartDateConstraint)})
    windows = sorted(
        (_minute(c.start_time), _minute(c.end_time))
        for c in constraints
        if isinstance(c, types.TimeOfDateConstraint)
    )
    off_peak = next(m for m in range(1440) if not any(rates.in_window(m, *w) for w in windows))

    def schedule(tier: str, context: dict[str, str] | None) -> list[Terms]:
        found: list[Terms] = []
        previous: list[Terms] = []
        for day in (None, *days):
            usual = _flat(provider, model.get_prices(_moment(day, off_peak), context), tier)
            current = list(usual)
            for start, end in windows:
                peak = _flat(provider, model.get_prices(_moment(day, start), context), tier)
                weekdays = (provider, start, end) in _WEEKDAY_WINDOWS
                current += [
                    replace(each, from_minute=start, to_minute=end, weekdays_only=weekdays)
                    for each in (peak if peak != usual else ())
                ]
            if usual and current != previous:
                found += [replace(each, starts_on=day if found else None) for each in current]
                previous = current
        return found

    standard = schedule(tiers.STANDARD, None)

    def apart(tier: str, context: dict[str, str]) -> list[Terms]:
        own = schedule(tier, context)
        return own if [replace(each, tier=tiers.STANDARD) for each in own] != standard else []

    found = list(standard)
    for tier, context in _CONTEXTS.items() if standard and model.price_variants else ():
        own = apart(tier, context)
        if not own and provider == "openai" and tier in _OPENAI_SAME_TIER:
            own = apart(tier, _CONTEXTS[_OPENAI_SAME_TIER[tier]])
        found += own
    return found


def _minute(moment: time) -> int:
    utc = datetime.combine(date(2000, 1, 1), moment, moment.tzinfo or UTC).astimezone(UTC)
    return utc.hour * 60 + utc.minute


def _moment(day: date | None, minute: int) -> datetime:
    return datetime.combine(day or date(2000, 1, 1), time(*divmod(minute, 60)), UTC)


def _flat(provider: str, price: types.ModelPrice, tier: str) -> list[Terms]:
    """One set of terms for each long-context threshold, or none if input has no price."""
    listed = {key: v for key, v in vars(price).items() if key in _UNITS and v is not None}
    stepped = [value for value in listed.values() if isinstance(value, types.TieredPrices)]
    found = []
    for above in sorted({0, *(step.start for value in stepped for step in value.tiers)}):
        flat: dict[str, Decimal] = {}
        for key, value in listed.items():
            if isinstance(value, types.TieredPrices):
                reached = [step.price for step in value.tiers if step.start <= above]
                value = reached[-1] if reached else value.base
            kind, per = _UNITS[key]
            # The catalogue's rates carry float residue, such as 0.18000000000000002.
            rate = rates.per_million(value, rounding=ROUND_HALF_EVEN)
            flat[kind] = rates.per_million(EXACT.divide(rate * 10**6, per))
        if not any(map(flat.get, ("input", *MEASURES))):
            return []
        if provider == "openai" and "cache_write" in flat:
            # The catalogue has only the rate for 30 minutes. Twelve hours cost twice that.
            flat.setdefault("cache_write_12h", 2 * flat["cache_write"])
        if "cache_read" not in flat:
            # With no cache discount, cached audio and images are still audio and images.
            for modality in ("audio", "image"):
                if f"input_{modality}" in flat:
                    flat.setdefault(f"cache_{modality}_read", flat[f"input_{modality}"])
        found.append(rates.terms(flat, tier, above))
    return found
