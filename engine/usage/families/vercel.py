"""The Vercel AI SDK, versions 4 to 7: a result's `usage`, and that of the provider interface."""

from engine.usage import providers
from engine.usage.counts import Counts
from engine.usage.families import openai
from engine.usage.fields import EVERYWHERE, FREE, Family, Fields, Json
from engine.usage.stated import Stated, cache_beside, cache_inside, finished, unexplained

_FIELDS: Fields = {
    **EVERYWHERE,
    "totalTokens": "total",
    "inputTokens": "input",
    "outputTokens": "output",
    "inputTokenDetails": {
        "noCacheTokens": "uncached",
        "cacheReadTokens": "cache_read",
        "cacheWriteTokens": "cache_write",
    },
    "outputTokenDetails": {"textTokens": FREE, "reasoningTokens": "output_reasoning"},
    # `providers_own` gives this one to the reader of its own family.
    "raw": FREE,
    # Version 5. The last is in `providerMetadata`, from where an app can copy it.
    "reasoningTokens": "output_reasoning",
    "cachedInputTokens": "cache_read",
    "cacheCreationInputTokens": "cache_write",
    # Version 4, and embeddings.
    "promptTokens": "input",
    "completionTokens": "output",
    "tokens": "total",
    # The Agents SDK for JavaScript has the same names, for the sum of this many calls.
    "requests": "requests",
}
# What middleware sees, since version 6.
_PROVIDER_INTERFACE: Fields = {
    **EVERYWHERE,
    "inputTokens": {
        "total": "input",
        "noCache": "uncached",
        "cacheRead": "cache_read",
        "cacheWrite": "cache_write",
    },
    "outputTokens": {"total": "output", "text": FREE, "reasoning": "output_reasoning"},
    "raw": FREE,
}
_ALSO_CLAUDE = (*providers.GOOGLE, *providers.GATEWAYS)


def _is_provider_interface(usage: Json) -> bool:
    return type(usage.get("inputTokens") or usage.get("outputTokens")) is dict


def providers_own(usage: Json) -> Json | None:
    raw = usage.get("raw")
    return raw if isinstance(raw, dict) and "raw" not in raw else None


def _count(s: Stated, provider: str, model: str) -> Counts:
    counts = cache_inside(s)
    if s.uncached >= s.input:
        # Some of its providers give an input count that leaves out the cache.
        counts.input = s.uncached
    return _with_total(s, counts, provider, model)


def _count_version_5(s: Stated, provider: str, model: str) -> Counts:
    """Version 5 passes on the provider's input count, and Claude's leaves out the cache."""
    if provider in ("anthropic", "aws") or (provider in _ALSO_CLAUDE and "claude" in model):
        return _with_total(s, cache_beside(s), provider, model)
    counts = cache_inside(s)
    if 0 < unexplained(s, counts) == counts.cache_read + counts.cache_write != s.reasoning:
        counts = cache_beside(s)
    return _with_total(s, counts, provider, model)


def _with_total(s: Stated, counts: Counts, provider: str, model: str) -> Counts:
    gap = unexplained(s, counts)
    if s.parts and (gap >= s.reasoning or s.reasoning > s.output):
        counts.output += s.reasoning
    # What Gemini's total has beyond that is the prompts of its tools.
    if gap and ((s.input and provider in providers.GOOGLE) or openai.only_reads(provider, model)):
        counts.input += unexplained(s, counts)
    return finished(s, counts)


_SINCE_6 = frozenset(["inputTokenDetails", "outputTokenDetails"])
RESULT = Family("Vercel AI SDK", _SINCE_6, _FIELDS, _count)
MIDDLEWARE = Family("Vercel AI SDK, provider interface", frozenset(), _PROVIDER_INTERFACE, _count)
VERSION_5 = Family(
    "Vercel AI SDK 4 and 5",
    frozenset(_FIELDS.keys() - EVERYWHERE.keys() - _SINCE_6 - {"raw", "requests"}),
    _FIELDS,
    _count_version_5,
    unless=(_is_provider_interface, MIDDLEWARE),
)
