"""Gemini's generateContent, Live and Interactions APIs. The prompt count includes the cache."""

from engine.usage.counts import Counts
from engine.usage.fields import (
    EVERYWHERE,
    FREE,
    SECONDS,
    UNPRICED,
    Family,
    Fields,
    Label,
    Rule,
    Split,
    camel_too,
)
from engine.usage.stated import Stated, add_hidden_thinking, finished


def _by_modality(slot: str) -> Split:
    slots: dict[str, str | Rule] = {m: slot.format(m) for m in ("audio", "image", "video")}
    slots |= dict.fromkeys(["text", "document", "unspecified", "modality_unspecified"], FREE)
    return Split("modality", ("token_count", "tokenCount", "tokens"), slots)


_IN, _CACHED, _OUT = map(_by_modality, ["input_{}", "cache_{}_read", "output_{}"])

_GENERATE_CONTENT: Fields = {
    "prompt_token_count": "input",
    "cached_content_token_count": "cache_read",
    "tool_use_prompt_token_count": "tool_prompt",
    "candidates_token_count": "output",
    "response_token_count": "output",
    "thoughts_token_count": "output_reasoning",
    "total_token_count": "total",
    "initial_prompt_token_count": "prompt_size",
    "traffic_type": Label("type"),
}
_GENERATE_CONTENT_DETAILS: Fields = {
    "prompt_tokens_details": _IN,
    "prompt_token_details": _IN,
    "tool_use_prompt_tokens_details": _IN,
    "cache_tokens_details": _CACHED,
    "candidates_tokens_details": _OUT,
    "response_tokens_details": _OUT,
}
_INTERACTIONS: Fields = {
    "total_input_tokens": "input",
    "total_cached_tokens": "cache_read",
    "total_tool_use_tokens": "tool_prompt",
    "total_output_tokens": "output",
    "total_thought_tokens": "output_reasoning",
    "initial_input_tokens": "prompt_size",
    "input_tokens_by_modality": _IN,
    "tool_use_tokens_by_modality": _IN,
    "cached_tokens_by_modality": _CACHED,
    "output_tokens_by_modality": _OUT,
    "grounding_tool_count": Split(
        "type",
        ("count",),
        {"google_search": "web_searches", "google_maps": UNPRICED, "retrieval": UNPRICED},
    ),
    "total_audio_seconds": SECONDS,
    "total_audio_video_seconds": UNPRICED,
    "total_standby_seconds": UNPRICED,
}


def _count(s: Stated, provider: str, model: str) -> Counts:
    s.tier = s.tier or s.type
    # With grounding, the cached count can take in the tools' prompts and exceed the prompt's.
    prompt = s.input + s.tool_prompt
    read = min(s.cache_read, prompt) if prompt else s.cache_read
    counts = Counts(max(prompt - read, 0), read, 0, s.output + s.reasoning)
    add_hidden_thinking(s, counts)
    return finished(s, counts)


def _family(name: str, own: Fields, shared: Fields) -> Family:
    """Other families have fields of the same names as the `shared` ones."""
    return Family(name, frozenset(camel_too(own)), camel_too(EVERYWHERE | own | shared), _count)


GENERATE_CONTENT = _family("Gemini", _GENERATE_CONTENT, _GENERATE_CONTENT_DETAILS)
INTERACTIONS = _family("Gemini Interactions", _INTERACTIONS, {"total_tokens": "total"})
