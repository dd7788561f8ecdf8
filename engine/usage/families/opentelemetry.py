"""A span's `gen_ai.usage.*` attributes. By the conventions, the input count includes the cache."""

from engine.usage.counts import Counts
from engine.usage.families import pydantic_ai
from engine.usage.fields import EVERYWHERE, FREE, Family, Fields, Json, speaks_of_a_cache
from engine.usage.stated import Stated, add_hidden_thinking, cache_inside, finished

_PREFIX = "gen_ai.usage."
_ATTRIBUTES: Fields = {
    "input_tokens": "input",
    "output_tokens": "output",
    "cache_read.input_tokens": "cache_read",
    "cache_creation.input_tokens": "cache_write",
    "reasoning.output_tokens": "output_reasoning",
    # Earlier conventions, and what instrumentations add.
    "prompt_tokens": "input",
    "completion_tokens": "output",
    "total_tokens": "total",
    "cache_read_input_tokens": "cache_read",
    "cache_creation_input_tokens": "cache_write",
    "reasoning_tokens": "output_reasoning",
    "cost": FREE,
    **{f"details.{name}": field for name, field in pydantic_ai.DETAILS.items()},
}
_OWN: Fields = {_PREFIX + name: field for name, field in _ATTRIBUTES.items()}


def usage_attributes(span: Json) -> Json:
    """A span's other numbers, such as a port or a temperature, are not usage."""
    return {k: v for k, v in span.items() if k.startswith(_PREFIX) or k in EVERYWHERE or _cache(k)}


def _cache(name: str) -> bool:
    return speaks_of_a_cache(name) and "request" not in name


def _count(s: Stated, provider: str, model: str) -> Counts:
    counts = cache_inside(s)
    add_hidden_thinking(s, counts)
    return finished(s, counts)


FAMILY = Family("OpenTelemetry", frozenset(_OWN), EVERYWHERE | _OWN, _count)
