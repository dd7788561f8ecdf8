"""Anthropic's Messages API and managed agents. The input count leaves out the cache."""

from engine.usage.counts import Counts
from engine.usage.fields import EVERYWHERE, FREE, UNPRICED, Dollars, Family, Fields, Label, Steps
from engine.usage.stated import Stated, cache_beside, finished, total_differs, written

LIFETIMES: Fields = {
    "ephemeral_5m_input_tokens": "cache_write_short",
    "ephemeral_30m_input_tokens": "cache_write_short",
    "ephemeral_1h_input_tokens": "cache_write_1h",
    "ephemeral_12h_input_tokens": "cache_write_12h",
}
CACHE: Fields = {
    "cache_read_input_tokens": "cache_read",
    "cache_creation_input_tokens": "cache_write",
    "cache_creation": LIFETIMES,
}
SERVER_TOOLS: Fields = {
    "web_search_requests": "web_searches",
    "web_fetch_requests": FREE,
    "tool_search_requests": FREE,
    "browser_open_requests": UNPRICED,
}
_TOKENS: Fields = CACHE | {"input_tokens": "input", "output_tokens": "output"}
ITERATIONS = Steps(_TOKENS | {"type": Label("type"), "model": Label("model")})

_FIELDS: Fields = {
    **EVERYWHERE,
    **_TOKENS,
    "total_tokens": "total",
    "output_tokens_details": {
        "thinking_tokens": "output_reasoning",
        "reasoning_tokens": "output_reasoning",
    },
    "server_tool_use": SERVER_TOOLS,
    "iterations": ITERATIONS,
    "fallback_credit": FREE,
    "list_cost": {"amount": Dollars("cost", -2)},
    "active_seconds": UNPRICED,
    "cost": Dollars("some_cost"),
}


def _count(s: Stated, provider: str, model: str) -> Counts:
    refuse_if_total_has_cache_inside(s)
    # Compaction and advisor iterations are missing from the top-level counts.
    for step in s.steps or ():
        if step.type == "compaction" or (step.type == "advisor_message" and not step.model):
            _add(step, s)
    counts = finished(s, cache_beside(s))
    if s.steps:
        counts.other_models = advisors(s.steps)
    if provider == "openrouter":
        counts.reported_usd = s.some_cost
    return counts


def refuse_if_total_has_cache_inside(s: Stated) -> None:
    """With such a total, either the input includes the cache or the total leaves it out."""
    if s.total and s.total == s.input + s.output and 0 < s.cache_read + written(s) <= s.input:
        raise total_differs(s, cache_beside(s))


def advisors(steps: list[Stated]) -> dict[str, Counts] | None:
    """An advisor's tokens are charged at the prices of its own model."""
    by_model: dict[str, Stated] = {}
    for step in steps:
        if step.type == "advisor_message" and step.model:
            _add(step, by_model.setdefault(step.model, Stated()))
    counted = {model: finished(each, cache_beside(each)) for model, each in by_model.items()}
    return {model: counts for model, counts in counted.items() if any(counts.main)} or None


def _add(step: Stated, to: Stated) -> None:
    to.input += step.input
    to.cache_read += step.cache_read
    to.cache_write = written(to) + written(step)
    if hour := step.parts.get("cache_write_1h"):
        to.parts["cache_write_1h"] = to.parts.get("cache_write_1h", 0) + hour
    to.output += step.output


FAMILY = Family("Anthropic", frozenset([*CACHE, "iterations", "list_cost"]), _FIELDS, _count)
