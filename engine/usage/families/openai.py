"""OpenAI's APIs and the many that imitate them. The input count includes the cache."""

from decimal import Decimal

from engine.usage import providers
from engine.usage.counts import Counts
from engine.usage.families import anthropic, dialects
from engine.usage.fields import EVERYWHERE, FREE, UNPRICED, Family, Fields
from engine.usage.stated import Stated, add_hidden_thinking, cache_inside, finished, unexplained

_INPUT_DETAILS: Fields = {
    **dialects.INPUT_DETAILS,
    "text_tokens": FREE,
    "audio_tokens": "input_audio",
    "image_tokens": "input_image",
    "cached_tokens": "cache_read",
    "cached_tokens_details": {
        "text_tokens": FREE,
        "audio_tokens": "cache_audio_read",
        "image_tokens": "cache_image_read",
        "video_tokens": "cache_video_read",
    },
    "cache_write_tokens": "cache_write",
    "cache_write_tokens_details": {
        "ttl_30m_tokens": "cache_write_short",
        "ttl_12h_tokens": "cache_write_12h",
    },
}
_OUTPUT_DETAILS: Fields = {
    "text_tokens": FREE,
    "audio_tokens": "output_audio",
    "image_tokens": "output_image",
    "video_tokens": "output_video",
    "reasoning_tokens": "output_reasoning",
    "thinking_tokens": "output_reasoning",
    "accepted_prediction_tokens": FREE,
    "rejected_prediction_tokens": FREE,
}
FIELDS: Fields = {
    **EVERYWHERE,
    **dialects.FIELDS,
    "total_tokens": "total",
    "requests": "requests",
    # Chat Completions and embeddings.
    "prompt_tokens": "input",
    "completion_tokens": "output",
    "prompt_tokens_details": _INPUT_DETAILS,
    "completion_tokens_details": _OUTPUT_DETAILS,
    # Responses and images.
    "input_tokens": "input",
    "output_tokens": "output",
    "input_tokens_details": _INPUT_DETAILS,
    "output_tokens_details": _OUTPUT_DETAILS,
    # Realtime and transcription.
    "input_token_details": _INPUT_DETAILS,
    "output_token_details": _OUTPUT_DETAILS,
    # A response has this beside its usage. It does not name the model that drew the images.
    "tool_usage": {"web_search": {"num_requests": "web_searches"}, "image_gen": UNPRICED},
}


def count(s: Stated, provider: str, model: str) -> Counts:
    """Also the reader for frameworks that follow OpenAI's conventions."""
    counts = cache_inside(s)
    if provider == "perplexity":
        counts.output += s.reasoning + s.parts.get("output_citation", 0)
    elif s.parts and s.reasoning > s.output:
        counts.output += s.reasoning
    if s.total > s.input + counts.output and unexplained(s, counts):
        _explain_total(s, counts, provider, model)
    finished(s, counts)
    if s.steps:
        # LiteLLM's counts take in every iteration of Anthropic's except an advisor's.
        counts.other_models = anthropic.advisors(s.steps)
    if s.some_cost and provider in ("openrouter", "perplexity"):
        counts.reported_usd = _with_upstream(s.some_cost, s)
    return counts


def _count_chat(s: Stated, provider: str, model: str) -> Counts:
    if provider == "x-ai" and not s.total:
        # xAI's completion count leaves out reasoning, and here no total says so.
        s.output += s.reasoning
    return count(s, provider, model)


def _explain_total(s: Stated, counts: Counts, provider: str, model: str) -> None:
    """Find a class for the tokens that only the total counts."""
    gap = unexplained(s, counts)
    if not any(counts.main):
        counts.input = gap if only_reads(provider, model) else 0
    elif s.audio_seconds:
        # Mistral's total includes the tokens of audio that it charges for by the second.
        s.total = 0
    elif s.tool_prompt and gap >= s.tool_prompt:
        counts.input += s.tool_prompt
    elif gap == counts.cache_read + counts.cache_write != s.reasoning and (
        provider not in providers.GOOGLE
    ):
        # Some gateways count the cache in the total but not in the prompt.
        counts.input = s.input
    add_hidden_thinking(s, counts)


def only_reads(provider: str, model: str) -> bool:
    """Whether a model has no output, so that a lone total is its input."""
    return provider == "voyageai" or "embed" in model or "rerank" in model


def _with_upstream(cost: Decimal, s: Stated) -> Decimal | None:
    """With the operator's own provider key, OpenRouter's `cost` is only its fee."""
    return (s.upstream_cost and s.upstream_cost + cost) if s.own_key else cost


_CHAT_MARKS = frozenset(["prompt_tokens", "completion_tokens", "prompt_cache_miss_tokens"])
CHAT = Family("OpenAI Chat", _CHAT_MARKS, FIELDS, _count_chat)
RESPONSES = Family("OpenAI Responses", frozenset(), FIELDS, count)
