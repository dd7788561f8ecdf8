"""Reads what bears on the charge from a response, beyond its usage object.

Each function takes a response or a stream event of any library, as an object or as JSON.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from enum import Enum

from turnledger_client.names import is_name, known_tier
from turnledger_client.usage import all_fields, field, items

_SNAPSHOT = re.compile(r"-(\d{4}-\d\d-\d\d|\d{8})$")
_TOOLS = ("web_search", "file_search")
_TOOL_CALL_BLOCKS = ("server_tool_use", "server_tool_call", "builtin-tool-call")
_REASON_FIELDS = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason")
_LIMIT_REASONS = ("length", "max_tokens", "max_output_tokens")
_TEXT_FIELDS = frozenset(
    {"content", "text", "arguments", "args", "thinking", "refusal", "reasoning_content"}
)
_TEXT_HOLDERS = ("choices", "candidates", "output", "steps", "content", "parts", "text")


def _details(response: object) -> Iterator[object]:
    """The response, and the places where LangChain and pydantic-ai keep its other fields."""
    yield response
    for name in ("response_metadata", "provider_details"):
        if details := field(response, name):
            yield details


def served_tier(response: object) -> str | None:
    tiers = (known_tier(field(each, "service_tier")) for each in _details(response))
    return next(filter(None, tiers), None)


def served_model(response: object, requested: str) -> str | None:
    """The model that answered. A dated snapshot of the requested one counts as that one."""
    names = (field(each, name) for each in _details(response) for name in ("model", "model_name"))
    served: str | None = next(filter(is_name, names), None)
    return served and (requested if _SNAPSHOT.sub("", served) == requested else served)


def fallback_model(response: object) -> str | None:
    """The model that Anthropic handed the call to, if the requested one declined it."""
    steps = [
        *items(field(response, "usage"), "iterations"),
        *items(response, "content"),
        field(response, "content_block"),
    ]
    for step in reversed(steps):
        if field(step, "type") in ("fallback", "fallback_message"):
            name: str = field(field(step, "to") or step, "model")
            return name if is_name(name) else None
    return None


def hit_output_limit(response: object) -> bool:
    places = [*_details(response), *items(response, "choices"), *items(response, "candidates")]
    places.append(field(response, "delta"))
    reasons = [field(place, name) for place in places for name in _REASON_FIELDS]
    reasons += [field(field(place, "incomplete_details"), "reason") for place in places]
    return any(isinstance(each, str) and each.lower() in _LIMIT_REASONS for each in reasons)


def search_queries(response: object) -> set[str]:
    """The queries with which Gemini grounded its answer. A stream may repeat them."""
    queries: list[object] = []
    for place in (*items(response, "candidates"), *_details(response)):
        grounding = field(place, "groundingMetadata") or field(place, "grounding_metadata")
        queries += items(grounding, "webSearchQueries") + items(grounding, "web_search_queries")
    return {query for query in queries if isinstance(query, str) and query.strip()}


def tool_calls(response: object) -> Counter[str]:
    """Count the calls to tools that the provider runs and charges for."""
    calls: Counter[str] = Counter()
    for block in (*items(response, "output"), *items(response, "content")):
        kind = str(field(block, "type"))
        name = field(block, "name") if kind in _TOOL_CALL_BLOCKS else kind.removesuffix("_call")
        # Opening a page or searching within it is part of a search, and has no fee of its own.
        action = field(field(block, "action") or field(block, "args"), "type") or "search"
        if name in _TOOLS and action == "search" and field(block, "status") != "failed":
            calls[name] += 1
    for part in items(response, "parts"):
        # pydantic-ai counts web searches in its usage, but not file searches.
        if field(part, "part_kind") in _TOOL_CALL_BLOCKS:
            calls["file_search"] += field(part, "tool_name") == "file_search"
    for details in _details(response):
        billed = field(field(field(details, "tool_usage"), "web_search"), "num_requests")
        if isinstance(billed, int):
            calls["web_search"] = billed
    return +calls


def output_bytes(response: object) -> int:
    """The size of a response's text and tool calls, which sizes an estimate."""
    sizes = (text_bytes(field(response, name), name) for name in _TEXT_HOLDERS)
    return next(filter(None, sizes), 0)


def text_bytes(value: object, name: str = "text") -> int:
    if isinstance(value, str):
        return len(value.encode(errors="replace")) if name in _TEXT_FIELDS else 0
    if isinstance(value, list):
        return sum(text_bytes(item, name) for item in value)
    if isinstance(value, dict) and name == "args":
        return len(json.dumps(value, default=str))
    if value is None or isinstance(value, int | float | Enum):
        return 0
    return sum(text_bytes(item, key) for key, item in (all_fields(value) or {}).items())
