"""One piece of work, as each provider and framework counts it.

It has 1,000 uncached tokens, 8,000 read from the cache and 1,000 of output. Where the shape can
say so, 1,000 more are written to the cache.
"""

READ_AND_WRITE, READ_ONLY = (1000, 8000, 1000, 1000), (1000, 8000, 0, 1000)
CHARGES = {READ_AND_WRITE: "0.02415", READ_ONLY: "0.0204"}

_IN_OUT = {"input_tokens": 10_000, "output_tokens": 1000}
_CHAT = {"prompt_tokens": 9000, "completion_tokens": 1000, "total_tokens": 10_000}
_AI_SDK_7 = {
    "inputTokens": 10_000,
    "outputTokens": 1000,
    "inputTokenDetails": {"cacheReadTokens": 8000, "cacheWriteTokens": 1000},
}
_RESPONSES = _IN_OUT | {
    "input_tokens_details": {"cached_tokens": 8000, "cache_write_tokens": 1000},
    "total_tokens": 11_000,
}
ANTHROPIC = {
    "input_tokens": 1000,
    "output_tokens": 1000,
    "cache_read_input_tokens": 8000,
    "cache_creation_input_tokens": 1000,
}

WRITING = {
    "OpenAI Chat": {
        "prompt_tokens": 10_000,
        "completion_tokens": 1000,
        "prompt_tokens_details": {"cached_tokens": 8000, "cache_write_tokens": 1000},
    },
    "OpenAI Responses": _RESPONSES,
    "Agents SDK": _RESPONSES | {"requests": 1, "request_usage_entries": [_RESPONSES]},
    "Anthropic": ANTHROPIC,
    "Anthropic, by lifetime": ANTHROPIC | {"cache_creation": {"ephemeral_5m_input_tokens": 1000}},
    "Bedrock": {
        "inputTokens": 1000,
        "outputTokens": 1000,
        "cacheReadInputTokens": 8000,
        "cacheWriteInputTokens": 1000,
        "cacheDetails": [{"ttl": "5m", "inputTokens": 1000}],
        "totalTokens": 11_000,
    },
    "LangChain": _IN_OUT | {"input_token_details": {"cache_read": 8000, "cache_creation": 1000}},
    "LangChain, by lifetime": _IN_OUT
    | {
        "input_token_details": {
            "cache_read": 8000,
            "cache_creation": 0,
            "ephemeral_5m_input_tokens": 1000,
        }
    },
    "LangChain, on a tier": _IN_OUT
    | {"input_token_details": {"flex_cache_read": 8000, "flex_cache_creation": 1000, "flex": 2000}},
    "pydantic-ai": _IN_OUT | {"cache_read_tokens": 8000, "cache_write_tokens": 1000},
    "pydantic-ai, with Anthropic's details": _IN_OUT
    | {"cache_read_tokens": 8000, "cache_write_tokens": 1000, "details": ANTHROPIC, "cost": "9"},
    "AI SDK 7": _AI_SDK_7,
    "AI SDK 6": _AI_SDK_7 | {"cachedInputTokens": 8000},
    "AI SDK, with the provider's object": _AI_SDK_7 | {"raw": ANTHROPIC},
    "AI SDK middleware": {
        "inputTokens": {"total": 10_000, "noCache": 1000, "cacheRead": 8000, "cacheWrite": 1000},
        "outputTokens": {"total": 1000, "text": 400, "reasoning": 600},
    },
    "LiteLLM": {
        "prompt_tokens": 10_000,
        "completion_tokens": 1000,
        "total_tokens": 11_000,
        "cache_read_input_tokens": 8000,
        "cache_creation_input_tokens": 1000,
        "prompt_tokens_details": {"cached_tokens": 8000, "cache_creation_tokens": 1000},
    },
    "OpenTelemetry": {
        "gen_ai.usage.input_tokens": 10_000,
        "gen_ai.usage.output_tokens": 1000,
        "gen_ai.usage.cache_read.input_tokens": 8000,
        "gen_ai.usage.cache_creation.input_tokens": 1000,
        "gen_ai.request.max_tokens": 4096,
    },
}
READING = {
    "AI SDK 5, Anthropic": {"inputTokens": 1000, "outputTokens": 1000, "cachedInputTokens": 8000},
    "AI SDK 5, OpenAI": {"inputTokens": 9000, "outputTokens": 1000, "cachedInputTokens": 8000},
    "AI SDK 5, Gemini": {
        "inputTokens": 9000,
        "outputTokens": 400,
        "reasoningTokens": 600,
        "cachedInputTokens": 8000,
        "totalTokens": 10_000,
    },
    "OpenAI Realtime": {
        "input_tokens": 9000,
        "output_tokens": 1000,
        "input_token_details": {"cached_tokens": 8000, "text_tokens": 9000},
    },
    "DeepSeek": _CHAT | {"prompt_cache_hit_tokens": 8000, "prompt_cache_miss_tokens": 1000},
    "Mistral": _CHAT | {"num_cached_tokens": 8000},
    "xAI": _CHAT
    | {"completion_tokens": 400, "reasoning_tokens": 600, "cached_prompt_text_tokens": 8000},
    "a gateway with the cache beside the prompt": _CHAT
    | {"prompt_tokens": 1000, "cache_read_input_tokens": 8000},
    "Gemini": {
        "promptTokenCount": 9000,
        "cachedContentTokenCount": 8000,
        "candidatesTokenCount": 400,
        "thoughtsTokenCount": 600,
        "totalTokenCount": 10_000,
    },
    "Gemini Live": {
        "prompt_token_count": 9000,
        "cached_content_token_count": 8000,
        "response_token_count": 1000,
    },
    "Gemini Interactions": {
        "total_input_tokens": 8900,
        "total_tool_use_tokens": 100,
        "total_cached_tokens": 8000,
        "total_output_tokens": 400,
        "total_thought_tokens": 600,
        "total_tokens": 10_000,
    },
}
SHAPES = {name: (usage, READ_AND_WRITE) for name, usage in WRITING.items()} | {
    name: (usage, READ_ONLY) for name, usage in READING.items()
}

LITELLM_FOR_AN_HOUR = {
    "prompt_tokens": 101_000,
    "completion_tokens": 1000,
    "cache_creation_input_tokens": 100_000,
    "prompt_tokens_details": {
        "cache_creation_token_details": {"ephemeral_1h_input_tokens": 100_000}
    },
}
COHERE = {
    "billed_units": {"input_tokens": 400, "output_tokens": 100},
    "tokens": {"input_tokens": 900, "output_tokens": 110},
    "cached_tokens": 500,
}
RUN = {"requests": 6, "input_tokens": 300_000, "output_tokens": 6000}
RUN_ENTRIES = {"request_usage_entries": [{"input_tokens": 50_000, "output_tokens": 1000}] * 6}
