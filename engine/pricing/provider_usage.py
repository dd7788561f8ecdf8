"""Reads the usage objects that providers return. The shape, not the provider's name, decides."""

import re
from decimal import Decimal
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct, field

from engine.errors import Invalid
from engine.pricing import tiers
from engine.pricing.counts import MAX_COUNT, PART_OF, Counts

_N = Annotated[int, Meta(ge=0, le=MAX_COUNT)] | None
_MAX_REPORTED_USD = 1_000_000
_MAX_LISTED = Meta(max_length=1000)


class _Details(Struct, gc=False):
    """OpenAI's breakdown of an input or output count."""

    cached_tokens: _N = None
    cache_write_tokens: _N = None
    audio_tokens: _N = None
    image_tokens: _N = None
    video_tokens: _N = None
    reasoning_tokens: _N = None
    cached_tokens_details: "_Details | None" = None


class _Split(Struct, gc=False):
    """Anthropic's small counters."""

    ephemeral_5m_input_tokens: _N = None
    ephemeral_1h_input_tokens: _N = None
    web_search_requests: _N = None


class _Message(Struct, gc=False):
    """Anthropic's counts, for a whole message or one iteration of it."""

    input_tokens: _N = None
    output_tokens: _N = None
    cache_read_input_tokens: _N = None
    cache_creation_input_tokens: _N = None
    cache_creation: _Split | None = None


class _Iteration(_Message, gc=False):
    type: str | None = None
    model: Annotated[str, Meta(max_length=255, pattern=r"^[^\x00-\x1f]*$")] | None = None


class _Listed(Struct, gc=False):
    """An item of Gemini's lists by modality, or of Bedrock's cache writes by lifetime."""

    modality: str | None = None
    tokenCount: _N = None
    token_count: _N = None
    ttl: str | None = None
    inputTokens: _N = None


_List = Annotated[list[_Listed], _MAX_LISTED] | None


class _Gemini(Struct, gc=False):
    """As Google's Python SDK spells it."""

    prompt_token_count: _N = None
    candidates_token_count: _N = None
    response_token_count: _N = None
    cached_content_token_count: _N = None
    thoughts_token_count: _N = None
    tool_use_prompt_token_count: _N = None
    total_token_count: _N = None
    prompt_tokens_details: _List = None
    cache_tokens_details: _List = None
    candidates_tokens_details: _List = None
    tool_use_prompt_tokens_details: _List = None
    traffic_type: str | None = None
    service_tier: str | None = None


_GeminiWire = msgspec.defstruct(
    "_GeminiWire",
    [(item.name, item.type, None) for item in msgspec.structs.fields(_Gemini)],
    rename="camel",
)


class _CostDetails(Struct, gc=False):
    upstream_inference_cost: Raw = field(default_factory=Raw)


class _Usage(_Message, gc=False):
    """Every other shape. Their field names do not clash."""

    prompt_tokens: _N = None
    completion_tokens: _N = None
    total_tokens: _N = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None
    input_token_details: _Details | None = None
    output_token_details: _Details | None = None
    cached_tokens: _N = None
    prompt_cache_hit_tokens: _N = None
    prompt_cache_miss_tokens: _N = None
    reasoning_tokens: _N = None
    citation_tokens: _N = None
    num_search_queries: _N = None
    server_tool_use: _Split | None = None
    iterations: Annotated[list[_Iteration], _MAX_LISTED] | None = None
    service_tier: str | None = None
    speed: str | None = None
    cost: Raw = field(default_factory=Raw)
    cost_details: _CostDetails | None = None
    is_byok: bool | None = None
    inputTokens: _N = None
    outputTokens: _N = None
    totalTokens: _N = None
    cacheReadInputTokens: _N = None
    cacheWriteInputTokens: _N = None
    cachedInputTokens: _N = None
    cacheDetails: _List = None


_NO_DETAILS, _NO_SPLIT = _Details(), _Split()
_USAGE = msgspec.json.Decoder(_Usage | None, strict=False)
_GEMINI = msgspec.json.Decoder(_Gemini, strict=False)
_GEMINI_WIRE = msgspec.json.Decoder(_GeminiWire, strict=False)
_COST = msgspec.json.Decoder(Decimal | None)
_EMPTY = re.compile(rb"null|\{\s*\}")
_ANY_COUNT = re.compile(rb':\s*"?-?[0.]*[1-9]')
_KNOWN_COUNT = re.compile(rb'"(?:prompt|completion|input|output|total)_?[tT]oken(?:s|_?[cC]ount)"')


def read_usage(raw: Raw, provider: str) -> tuple[Counts | None, str | None]:
    """The counts, or None when usage is missing, and the tier if the object names one."""
    text = bytes(raw)
    try:
        counts, tier = _read(text, provider)
    except msgspec.ValidationError as error:
        raise Invalid(f"usage cannot be read: {str(error)[:300]}", "usage") from None
    except (RecursionError, UnicodeError):
        raise Invalid("usage is nested too deeply or is not UTF-8", "usage") from None

    for each in (counts, *(counts.other_models or {}).values()):
        if max(each.main) > MAX_COUNT:
            raise Invalid(f"usage adds up to more than {MAX_COUNT:,} tokens of a kind", "usage")
    if any(counts.main) or counts.parts or counts.other_models or counts.reported_usd:
        return counts, tier
    if _EMPTY.fullmatch(text) or (_KNOWN_COUNT.search(text) and not _ANY_COUNT.search(text)):
        return None, tier
    raise Invalid(
        "usage is in a shape that cannot be read: pass the provider's usage object itself, "
        "or give the counts as tokens",
        "usage",
    )


def _read(text: bytes, provider: str) -> tuple[Counts, str | None]:
    if b'TokenCount"' in text and b'"inputTokens"' not in text:
        return _gemini(_GEMINI_WIRE.decode(text))  # type: ignore[arg-type]
    if b'"prompt_token_count"' in text or b'"total_token_count"' in text:
        return _gemini(_GEMINI.decode(text))
    usage: _Usage | None = _USAGE.decode(text)
    if usage is None:
        return Counts(), None

    if usage.inputTokens is not None or usage.outputTokens is not None:
        counts = _bedrock(usage)
    elif usage.prompt_tokens or usage.completion_tokens or usage.prompt_cache_miss_tokens:
        counts = _openai(usage, provider)
    elif usage.cache_read_input_tokens or usage.cache_creation_input_tokens or usage.iterations:
        counts = _anthropic(usage)
    elif usage.cache_creation:
        counts = _message(usage)
    else:
        counts = _openai(usage, provider)

    searches = (usage.server_tool_use or _NO_SPLIT).web_search_requests or usage.num_search_queries
    if searches:
        counts.parts = (counts.parts or {}) | {"web_searches": searches}
    if provider == "openrouter":
        counts.reported_usd = _openrouter_cost(usage)
    fast = usage.speed == "fast"
    return counts, "fast" if fast else tiers.recognise(usage.service_tier)


def _openrouter_cost(usage: _Usage) -> Decimal | None:
    cost = _reported_cost(usage.cost, "cost")
    if cost is None or not usage.is_byok:
        return cost
    # With the operator's own provider key, `cost` is only OpenRouter's fee.
    details = usage.cost_details or _CostDetails()
    upstream = _reported_cost(
        details.upstream_inference_cost, "cost_details.upstream_inference_cost"
    )
    return upstream and upstream + cost


def _reported_cost(raw: Raw, name: str) -> Decimal | None:
    cost: Decimal | None = _COST.decode(raw) if raw else None
    if cost is None or (cost.is_finite() and cost <= 0):
        return None
    if not cost.is_finite() or cost > _MAX_REPORTED_USD:
        raise Invalid(f"usage.{name} must be a number up to {_MAX_REPORTED_USD:,}", "usage")
    # The provider sends a float; past twelve places its digits are residue, not money.
    smallest = Decimal("1e-12")
    return max(cost.quantize(smallest), smallest)


def _with_parts(counts: Counts, **parts: int | None) -> Counts:
    """Attach parts, cut down where a contradictory report makes them exceed their class."""
    used: dict[str, int] = {}
    for kind, count in parts.items():
        if count and count > 0:
            whole = PART_OF[kind]
            if kept := min(count, getattr(counts, whole) - used.get(whole, 0)):
                used[whole] = used.get(whole, 0) + kept
                counts.parts = (counts.parts or {}) | {kind: kept}
    return counts


def _openai(u: _Usage, provider: str) -> Counts:
    """Chat, Responses and their imitators: the prompt count includes what was cached."""
    into = u.prompt_tokens_details or u.input_tokens_details or u.input_token_details or _NO_DETAILS
    out = u.completion_tokens_details or u.output_tokens_details or u.output_token_details
    out = out or _NO_DETAILS
    cached = into.cached_tokens_details or _NO_DETAILS
    read = (
        u.prompt_cache_hit_tokens
        or into.cached_tokens
        or u.cached_tokens
        or u.cache_read_input_tokens
        or 0
    )
    write = into.cache_write_tokens or u.cache_creation_input_tokens or 0
    prompt = u.prompt_tokens or u.input_tokens or read + (u.prompt_cache_miss_tokens or 0)
    output = u.completion_tokens or u.output_tokens or 0
    reasoning = out.reasoning_tokens or u.reasoning_tokens or 0
    total = u.total_tokens or 0

    if not prompt and not output:
        # Voyage's embeddings report a total alone. From anyone else it cannot be split.
        return Counts(total if provider == "voyageai" else 0, 0, write, reasoning)
    uncached = prompt - read - write
    if uncached < 0:
        # The same tokens can be reported as both written and read.
        uncached = max(prompt - max(read, write), 0)
    if provider == "perplexity":
        output += (u.reasoning_tokens or 0) + (u.citation_tokens or 0)
    elif prompt and total > uncached + read + write + output:
        # Gemini's compatible endpoint and xAI leave thinking out of the output count.
        output = total - uncached - read - write
    elif reasoning > output:
        output += reasoning

    return _with_parts(
        Counts(uncached, read, write, output),
        input_audio=(into.audio_tokens or 0) - (cached.audio_tokens or 0),
        input_image=(into.image_tokens or 0) - (cached.image_tokens or 0),
        input_video=into.video_tokens,
        cache_audio_read=cached.audio_tokens,
        cache_image_read=cached.image_tokens,
        cache_write_1h=(u.cache_creation or _NO_SPLIT).ephemeral_1h_input_tokens,
        output_audio=out.audio_tokens,
        output_image=out.image_tokens,
        output_citation=u.citation_tokens,
        output_reasoning=reasoning,
    )


def _message(*messages: _Message) -> Counts:
    total, hour = Counts(), 0
    for m in messages:
        split = m.cache_creation or _NO_SPLIT
        long = split.ephemeral_1h_input_tokens or 0
        hour += long
        total.input += m.input_tokens or 0
        total.cache_read += m.cache_read_input_tokens or 0
        total.cache_write += max(
            m.cache_creation_input_tokens or 0, long + (split.ephemeral_5m_input_tokens or 0)
        )
        total.output += m.output_tokens or 0
    return _with_parts(total, cache_write_1h=hour)


def _anthropic(usage: _Usage) -> Counts:
    """Compaction and advisor iterations are missing from the top-level counts."""
    own: list[_Message] = [usage]
    advisors: dict[str, list[_Message]] = {}
    for step in usage.iterations or ():
        if step.type == "advisor_message" and step.model:
            advisors.setdefault(step.model, []).append(step)
        elif step.type in ("compaction", "advisor_message"):
            own.append(step)
    counts = _message(*own)
    others = {model: _message(*steps) for model, steps in advisors.items()}
    counts.other_models = {model: each for model, each in others.items() if any(each.main)} or None
    return counts


def _bedrock(u: _Usage) -> Counts:
    # The Vercel AI SDK uses the same names, with the cached count inside the input.
    inside = min(u.cachedInputTokens or 0, u.inputTokens or 0)
    counts = Counts(
        (u.inputTokens or 0) - inside,
        u.cacheReadInputTokens or inside,
        u.cacheWriteInputTokens or 0,
        u.outputTokens or 0,
    )
    hour = sum(item.inputTokens or 0 for item in u.cacheDetails or () if item.ttl == "1h")
    return _with_parts(counts, cache_write_1h=hour)


def _gemini(u: _Gemini) -> tuple[Counts, str | None]:
    def of(modality: str, *lists: list[_Listed] | None) -> int:
        return sum(
            item.tokenCount or item.token_count or 0
            for items in lists
            for item in items or ()
            if item.modality == modality
        )

    read, thoughts = u.cached_content_token_count or 0, u.thoughts_token_count or 0
    counts = Counts(
        max((u.prompt_token_count or 0) - read, 0) + (u.tool_use_prompt_token_count or 0),
        read,
        0,
        (u.candidates_token_count or u.response_token_count or 0) + thoughts,
    )
    prompts = u.prompt_tokens_details, u.tool_use_prompt_tokens_details
    cached, made = u.cache_tokens_details, u.candidates_tokens_details
    _with_parts(
        counts,
        input_audio=of("AUDIO", *prompts) - of("AUDIO", cached),
        input_image=of("IMAGE", *prompts) - of("IMAGE", cached),
        input_video=of("VIDEO", *prompts) - of("VIDEO", cached),
        cache_audio_read=of("AUDIO", cached),
        cache_image_read=of("IMAGE", cached),
        output_audio=of("AUDIO", made),
        output_image=of("IMAGE", made),
        output_video=of("VIDEO", made),
        output_reasoning=thoughts,
    )
    return counts, tiers.recognise(u.service_tier) or tiers.recognise(u.traffic_type)
