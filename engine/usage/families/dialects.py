"""The fields that other providers and LiteLLM add to OpenAI's usage object."""

from engine.usage.families import anthropic
from engine.usage.fields import FREE, SECONDS, UNPRICED, Dollars, Fields, Flag, NumberOr

_DEEPSEEK: Fields = {
    "prompt_cache_hit_tokens": "cache_read",
    "prompt_cache_miss_tokens": "uncached",
}
_MOONSHOT_AND_TOGETHER: Fields = {"cached_tokens": "cache_read"}
_GROQ: Fields = dict.fromkeys(["queue_time", "prompt_time", "completion_time", "total_time"], FREE)
_MISTRAL: Fields = {
    "num_cached_tokens": "cache_read",
    "prompt_audio_seconds": SECONDS,
    "request_count": FREE,
    "connector_tokens": "tool_prompt",
    "connectors": {
        "web_search": "web_searches",
        "document_library": "file_searches",
        "code_interpreter": "code_executions",
    },
}
_XAI: Fields = {
    "cost_in_usd_ticks": Dollars("cost", -10),
    "cached_prompt_text_tokens": "cache_read",
    "prompt_text_tokens": FREE,
    "prompt_image_tokens": "input_image",
    "reasoning_tokens": "output_reasoning",
    "billable_audio_seconds": SECONDS,
    "input_text_messages": "text_messages",
    "num_sources_used": UNPRICED,
    "num_server_side_tools_used": UNPRICED,
    "server_side_tools_used": UNPRICED,
    "server_side_tool_usage_details": {
        "web_search_calls": "web_searches",
        "file_search_calls": "file_searches",
        "code_interpreter_calls": "code_executions",
    },
}
_PERPLEXITY: Fields = {
    "citation_tokens": "output_citation",
    "num_search_queries": "web_searches",
    "tool_calls_details": {"search_web": {"invocation": "web_searches"}},
}
_COST_BY_ITEM = """input output input_tokens output_tokens citation_tokens reasoning_tokens request
    search_queries cache_creation cache_read tool_calls"""
_PERPLEXITY_COST: Fields = {
    "total_cost": Dollars("cost"),
    **{f"{item}_cost": FREE for item in _COST_BY_ITEM.split()},
}
_OPENROUTER: Fields = {
    "cost": NumberOr(Dollars("some_cost"), _PERPLEXITY_COST),
    "is_byok": Flag("own_key"),
    "cost_details": {
        "upstream_inference_cost": Dollars("upstream_cost"),
        "upstream_inference_prompt_cost": FREE,
        "upstream_inference_completions_cost": FREE,
        "upstream_inference_input_cost": FREE,
        "upstream_inference_output_cost": FREE,
    },
    "server_tool_use_details": {
        "web_search_requests": "web_searches",
        "tool_calls_executed": UNPRICED,
        "tool_calls_requested": FREE,
    },
}
_LITELLM: Fields = {
    **anthropic.CACHE,
    "_cache_read_input_tokens": "cache_read",
    "_cache_creation_input_tokens": "cache_write",
    "server_tool_use": anthropic.SERVER_TOOLS,
    "iterations": anthropic.ITERATIONS,
}

FIELDS: Fields = {
    **_DEEPSEEK,
    **_MOONSHOT_AND_TOGETHER,
    **_GROQ,
    **_MISTRAL,
    **_XAI,
    **_PERPLEXITY,
    **_OPENROUTER,
    **_LITELLM,
}

INPUT_DETAILS: Fields = {
    # Perplexity and Alibaba use Anthropic's names.
    **anthropic.CACHE,
    # The rest are LiteLLM's.
    "cache_creation_tokens": "cache_write",
    "cache_creation_token_details": anthropic.LIFETIMES,
    "video_tokens": "input_video",
    "tool_use_tokens": "tool_prompt",
    "initial_prompt_tokens": "prompt_size",
    "web_search_requests": "web_searches",
    "character_count": "characters",
    "audio_length_seconds": SECONDS,
    "google_maps_grounding_requests": UNPRICED,
    "image_count": UNPRICED,
    "video_length_seconds": UNPRICED,
    "query_count": UNPRICED,
}
