"""Reads a usage object. Its shape, not the provider's name, decides which family it is of."""

from decimal import Decimal

import msgspec
from msgspec import Raw, Struct

from engine.errors import Invalid
from engine.usage import providers, tiers
from engine.usage.counts import Counts
from engine.usage.families import (
    agents,
    anthropic,
    bedrock,
    cohere,
    gemini,
    langchain,
    measures,
    ollama,
    openai,
    opentelemetry,
    pydantic_ai,
    vercel,
)
from engine.usage.fields import Family, Json, speaks_of_a_cache, take
from engine.usage.stated import Stated

# An object is of the first family whose marks it has, and of the last if it has none.
FAMILIES = (
    opentelemetry.FAMILY,
    gemini.GENERATE_CONTENT,
    gemini.INTERACTIONS,
    cohere.FAMILY,
    ollama.FAMILY,
    bedrock.FAMILY,
    vercel.RESULT,
    vercel.VERSION_5,
    openai.CHAT,
    agents.FAMILY,
    pydantic_ai.FAMILY,
    langchain.FAMILY,
    anthropic.FAMILY,
    measures.FAMILY,
    openai.RESPONSES,
)
_LAST = len(FAMILIES) - 1
_PLACE = {mark: n for n, family in reversed(list(enumerate(FAMILIES))) for mark in family.marks}
_KNOWN = frozenset(name for family in FAMILIES for name in family.fields)
_decode = msgspec.json.Decoder(float_hook=Decimal).decode


class Reading(Struct, gc=False):
    """`counts` is None when the object counts nothing, so that the turn has to be estimated."""

    counts: Counts | None = None
    tier: str | None = None
    # The fields that were not zero and are not in the counts.
    uncharged: tuple[str, ...] = ()


def read_usage(raw: Raw | bytes, provider: str, model: str) -> Reading:
    """Raises `Invalid` rather than give counts that are likely to be far off."""
    try:
        usage = _decode(raw)
        if type(usage) is dict and usage:
            return _read(usage, providers.canonical(provider), model.lower())
        if usage is None or usage == {}:
            return Reading()
        raise _unknown_shape()
    except RecursionError, UnicodeError:
        raise Invalid("usage is nested too deeply or is not UTF-8", "usage") from None
    except msgspec.DecodeError, ArithmeticError:
        raise Invalid("usage holds a number or text that cannot be read", "usage") from None


def family_of(usage: Json) -> Family:
    """Empty fields are no marks, because gateways pad one shape with the fields of another."""
    first = _LAST
    for name in usage:
        if name in _PLACE and _PLACE[name] < first and usage[name]:
            first = _PLACE[name]
    family = FAMILIES[first]
    return family.unless[1] if family.unless and family.unless[0](usage) else family


def _read(usage: Json, provider: str, model: str) -> Reading:
    family = family_of(usage)
    if family is opentelemetry.FAMILY:
        usage = opentelemetry.usage_attributes(usage)
    stated = take(usage, family.fields, Stated())
    if stated.unknown and not stated.cost:
        _refuse_unknown_cache(stated.unknown, usage)
    counts = family.count(stated, provider, model)
    if stated.cost:
        counts.reported_usd = stated.cost
    counts.us_only = stated.region == "us"
    tier = "fast" if stated.speed == "fast" else stated.tier
    reading = Reading(counts, tiers.recognise(tier) if tier else None)
    if (stated.unknown or stated.unpriced) and not counts.reported_usd:
        reading.uncharged = (*(stated.unknown or ()), *stated.unpriced)

    if not counts.input and _is_nothing(counts):
        if reading.uncharged or _KNOWN.isdisjoint(usage):
            raise _unknown_shape()
        reading.counts = None
    elif "raw" in usage and "raw" in family.fields and (raw := vercel.providers_own(usage)):
        return _fuller(reading, counts, raw, provider, model)
    return reading


def _is_nothing(counts: Counts) -> bool:
    return not (any(counts.main) or counts.parts or counts.other_models or counts.reported_usd)


def _fuller(summary: Reading, counts: Counts, raw: Json, provider: str, model: str) -> Reading:
    """The provider's own object also has lifetimes, tools and costs, if it is all there."""
    try:
        own = _read(raw, provider, model)
    except _UnknownShape:
        return summary
    if own.counts is None or any(
        theirs < ours for theirs, ours in zip(_sizes(own.counts), _sizes(counts), strict=True)
    ):
        return summary
    own.counts.us_only |= counts.us_only
    uncharged = (*summary.uncharged, *(f"raw.{name}" for name in own.uncharged))
    return Reading(own.counts, own.tier or summary.tier, uncharged)


def _sizes(counts: Counts) -> tuple[int, int, int]:
    return sum(counts.main), counts.cache_read, counts.cache_write


def _refuse_unknown_cache(unknown: dict[str, int | Decimal], usage: Json) -> None:
    if _KNOWN.isdisjoint(usage):
        raise _unknown_shape()
    if name := next(filter(speaks_of_a_cache, unknown), None):
        raise Invalid(
            f"usage.{name} seems to count cached tokens but is not a known field, so the charge "
            "could be far off; give the counts as tokens",
            "usage",
        )


class _UnknownShape(Invalid):
    pass


def _unknown_shape() -> Invalid:
    return _UnknownShape(
        "usage is in a shape that cannot be read: pass the provider's or framework's usage object "
        "itself, or give the counts as tokens",
        "usage",
    )
