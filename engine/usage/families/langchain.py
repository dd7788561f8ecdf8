"""LangChain's `usage_metadata`. The input count includes the cache, whoever the provider is."""

from engine.usage.counts import Counts
from engine.usage.families import anthropic, openai
from engine.usage.fields import EVERYWHERE, Family, Fields, Json, Rule
from engine.usage.stated import Stated, add_hidden_thinking, cache_inside, finished


class _Tier(Rule):
    """A count under a tier's name repeats the tokens, and says which tier served them."""

    def take(self, value: object, into: Stated, path: str) -> None:
        into.tier = path.rpartition(".")[2]


def _in_each_tier(fields: Fields) -> Fields:
    """On these two tiers, LangChain puts the tier's name before each of OpenAI's details."""
    tiered: Fields = dict(fields)
    for tier in ("priority", "flex"):
        tiered[tier] = _Tier()
        tiered |= {f"{tier}_{name}": field for name, field in fields.items()}
    return tiered


_INPUT_DETAILS: Fields = {
    **_in_each_tier({"cache_read": "cache_read", "cache_creation": "cache_write"}),
    **anthropic.LIFETIMES,
    "audio": "input_audio",
    "image": "input_image",
    "video": "input_video",
}
_OUTPUT_DETAILS: Fields = {
    **_in_each_tier({"reasoning": "output_reasoning"}),
    "audio": "output_audio",
    "image": "output_image",
}
_DETAILS = {"input_token_details": _INPUT_DETAILS, "output_token_details": _OUTPUT_DETAILS}
_FIELDS: Fields = {
    **EVERYWHERE,
    **_DETAILS,
    "input_tokens": "input",
    "output_tokens": "output",
    "total_tokens": "total",
}


def _is_realtime(usage: Json) -> bool:
    """OpenAI's Realtime API has details of the same two names, with other fields in them."""
    return not any(
        isinstance(details := usage.get(name), dict) and not fields.keys().isdisjoint(details)
        for name, fields in _DETAILS.items()
    )


def _count(s: Stated, provider: str, model: str) -> Counts:
    counts = cache_inside(s)
    add_hidden_thinking(s, counts)
    return finished(s, counts)


FAMILY = Family(
    "LangChain", frozenset(_DETAILS), _FIELDS, _count, unless=(_is_realtime, openai.RESPONSES)
)
