"""pydantic-ai's `RequestUsage` and `RunUsage`. The input count includes the cache."""

from engine.usage import providers
from engine.usage.counts import Counts
from engine.usage.families import openai
from engine.usage.fields import EVERYWHERE, FREE, SECONDS, UNPRICED, Dollars, Family, Fields, Inner
from engine.usage.stated import Stated, cache_inside, finished

_MEDIA = ("text", "audio", "image", "video")
# These are shares of other counts, and no price list has a rate for them.
_SHARES = [
    "input_text_tokens",
    "output_text_tokens",
    "cache_text_read_tokens",
    "input_tool_tokens",
    *(f"input_{medium}_tool_tokens" for medium in _MEDIA),
    *(f"cache_{medium}_write{ttl}_tokens" for medium in _MEDIA for ttl in ("", "_5m", "_1h")),
    *(f"output_{medium}_{of}_tokens" for medium in _MEDIA for of in ("reasoning", "citation")),
]
COUNTS: Fields = {
    **dict.fromkeys(_SHARES, FREE),
    "cache_read_tokens": "cache_read",
    "cache_write_tokens": "cache_write",
    "cache_write_5m_tokens": "cache_write_short",
    "cache_write_1h_tokens": "cache_write_1h",
    "cache_write_12h_tokens": "cache_write_12h",
    **{f"input_{medium}_tokens": f"input_{medium}" for medium in _MEDIA[1:]},
    **{f"output_{medium}_tokens": f"output_{medium}" for medium in _MEDIA[1:]},
    **{f"cache_{medium}_read_tokens": f"cache_{medium}_read" for medium in _MEDIA[1:]},
    "output_reasoning_tokens": "output_reasoning",
    "output_citation_tokens": "output_citation",
    "web_searches": "web_searches",
    "storage_searches": "file_searches",
    "code_executions": "code_executions",
    "rerank_searches": "rerank_searches",
    "audio_seconds": SECONDS,
    "input_audio_seconds": SECONDS,
    "input_characters": "characters",
    "input_document_pages": "pages",
    "input_text_messages": "text_messages",
    "input_annotated_document_pages": UNPRICED,
    "output_audio_seconds": UNPRICED,
    "input_pixels": UNPRICED,
    "social_searches": UNPRICED,
}

# `details` mostly repeats the provider's own fields, which the counts above have taken in.
_OF_AN_ITERATION = """input_tokens output_tokens cache_creation_input_tokens cache_read_input_tokens
    ephemeral_1h_input_tokens"""
_REPEATED = [
    *(f"compaction_{name}" for name in _OF_AN_ITERATION.split()),
    *(f"{kind}_iterations" for kind in ("message", "compaction", "advisor")),
    *(
        f"{medium}_{where}_tokens"
        for medium in (*_MEDIA, "document")
        for where in ("prompt", "cache", "candidates", "response", "tool_use_prompt")
    ),
    *(f"{name}_tokens" for name in (*_MEDIA, "reasoning", "thinking", "thoughts", "citation")),
    *(f"{name}_tokens" for name in ("tool_use", "tool_use_prompt", "prompt_cache_miss")),
    *(f"{name}_prediction_tokens" for name in ("accepted", "rejected")),
]
DETAILS: Fields = {
    **{name: field for name, field in openai.FIELDS.items() if not isinstance(field, dict)},
    **COUNTS,
    **dict.fromkeys(_REPEATED, FREE),
    "cached_content_tokens": "cache_read",
    "cacheReadInputTokenCount": "cache_read",
    "cacheWriteInputTokenCount": "cache_write",
    "ephemeral_1h_input_tokens": "cache_write_1h",
    "web_search_requests": "web_searches",
    "server_side_tools_web_search": "web_searches",
    "search_units": "rerank_searches",
    # The advisor's model is not named.
    **{f"advisor_{name}": UNPRICED for name in _OF_AN_ITERATION.split()},
}
_FIELDS: Fields = {
    **EVERYWHERE,
    **COUNTS,
    "input_tokens": "input",
    "request_tokens": "input",
    "output_tokens": "output",
    "response_tokens": "output",
    "total_tokens": "total",
    "requests": "requests",
    "unmeasured_requests": UNPRICED,
    "tool_calls": FREE,
    "cache_hit_ratio": FREE,
    "cost": Dollars("some_cost"),
    "details": Inner(DETAILS),
}


def _count(s: Stated, provider: str, model: str) -> Counts:
    details = s.inner or Stated()
    if provider == "cohere" and details.input:
        # Cohere charges for its billed units, which only `details` has.
        s.input, s.output, s.cache_read, s.total = details.input, details.output, 0, 0
    if providers.grounds_by_prompt(model):
        # These are the queries. `web_searches` says whether they were charged for.
        details.parts.pop("web_searches", None)
    # Older versions, and providers that pydantic-ai has no rule for, leave these in `details`.
    s.cache_read = s.cache_read or details.cache_read
    s.cache_write = s.cache_write or details.cache_write
    s.cost = details.cost
    s.parts = details.parts | s.parts

    counts = finished(s, cache_inside(s))
    if not any(counts.main):
        # Nothing was measured, so the turn is estimated.
        s.unpriced = tuple(name for name in s.unpriced if name != "unmeasured_requests")
    if provider == "openrouter":
        # Elsewhere `cost` is pydantic-ai's own estimate.
        counts.reported_usd = s.some_cost
    return counts


FAMILY = Family("pydantic-ai", frozenset(_FIELDS.keys() - openai.FIELDS.keys()), _FIELDS, _count)
