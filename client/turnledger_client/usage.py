"""Finds the usage object in whatever a library returns, and copies it without any text.

The counts are not interpreted here. The server has the rules for every shape.
"""

import dataclasses
import functools
import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from enum import Enum
from typing import Any

from turnledger_client.names import is_name
from turnledger_client.transport import Json

_USAGE_FIELDS = ("totalUsage", "usage", "usage_metadata", "usageMetadata")
# The fields under which stream events and agent results keep a response.
_ENVELOPES = (
    "message",
    "response",
    "metadata",
    "interaction",
    "delta",
    "context_wrapper",
    "x_groq",
    "data",
    "raw",
)
# The only words in a usage object that bear on its price.
_LABELS = frozenset(
    {"type", "model", "modality", "ttl", "speed", "inference_geo", "currency"}
    | {"service_tier", "serviceTier", "traffic_type", "trafficType"}
)
_NUMBER = re.compile(r"[0-9]{1,20}(\.[0-9]{1,20})?")
_COUNT_NAME = re.compile(
    r"(?!max).*(token|cost)|(seconds|characters|pages_processed|billed_units)$", re.IGNORECASE
)
# Ollama and OpenTelemetry put their counts among a response's or a span's other fields.
_LOOSE_COUNT_NAME = re.compile(r"(prompt_)?eval_.*count$|gen_ai\.usage\.")
_MAX_DEPTH = 8


def field(source: object, name: str) -> Any:
    """Read a key of a mapping or an attribute of an object, as libraries return both."""
    kind: Any = type(source)
    return _field_reader(kind)(source, name)


@functools.lru_cache(maxsize=1024)
def _field_reader(kind: type) -> Callable[[Any, str], Any]:
    """Most fields that are looked for are missing, which a pydantic model is slow to find out."""
    if issubclass(kind, Mapping):
        return kind.get
    if not hasattr(kind, "__pydantic_fields__"):
        return lambda source, name: getattr(source, name, None)
    of_class = frozenset(dir(kind))

    def read(model: Any, name: str) -> Any:
        if name in of_class or name in model.__dict__ or name.startswith("_"):
            return getattr(model, name, None)
        return (getattr(model, "__pydantic_extra__", None) or {}).get(name)

    return read


def items(source: object, name: str) -> list[Any]:
    """A field that should hold a list, or no items if it does not."""
    value = field(source, name)
    return list(value) if isinstance(value, list | tuple) else []


def find_usage(source: object) -> tuple[object, Json | None]:
    """The response inside `source`, and its usage. `source` may also be a usage object itself."""
    for response in _responses(source):
        for name in _USAGE_FIELDS:
            if (usage := field(response, name)) is not None:
                counts = _without_text(usage() if inspect.isroutine(usage) else usage)
                return response, counts if isinstance(counts, dict) else None
    for holder in (source, field(source, "meta"), field(source, "attributes")):
        if counts := _own_counts(holder):
            return source, counts
    return source, None


def merge_counts(earlier: Json | None, later: Json, response: object) -> Json:
    """Combine the usage in two events of one stream. Most streams repeat running totals."""
    if earlier is None:
        return later
    if field(response, "type") == "AIMessageChunk":
        # LangChain's chunks carry increments. A sum of chunks is told apart by its full input.
        is_sum = later.get("input_tokens", 0) >= earlier.get("input_tokens", 0) > 0
        is_sum &= later.get("output_tokens", 0) >= earlier.get("output_tokens", 0)
        return later if is_sum else add_counts(earlier, later)
    if "output_tokens" in later and "total_tokens" not in later:
        # Anthropic's later events leave out what has not changed.
        return earlier | later
    return later


def add_counts(first: Json, second: Json) -> Json:
    total = first | second
    for name in first.keys() & second.keys():
        if isinstance(first[name], dict) and isinstance(second[name], dict):
            total[name] = add_counts(first[name], second[name])
        elif _is_number(first[name]) and _is_number(second[name]):
            total[name] = first[name] + second[name]
    return total


def _responses(source: object) -> Iterator[object]:
    yield source
    yield from filter(None, (field(source, name) for name in _ENVELOPES))
    # Each of LangChain's generations carries the usage of the whole call.
    for first in items(source, "generations")[:1]:
        yield field(first[0] if isinstance(first, list) and first else first, "message")


def _own_counts(holder: object) -> Json | None:
    """The counts of something that has no usage field, if it has counts of its own."""
    fields = all_fields(holder) or {}
    if loose := {name: v for name, v in fields.items() if _LOOSE_COUNT_NAME.match(str(name))}:
        return _without_text(loose) or None
    named = {name: value for name, value in fields.items() if _COUNT_NAME.match(str(name))}
    counts: Json | None = _without_text(fields) if any(_without_text(named).values()) else None
    return counts


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def all_fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if hasattr(value, "ListFields"):  # A protocol buffer, as xAI's SDK returns.
        return {descriptor.name: item for descriptor, item in value.ListFields()}
    if hasattr(value, "_asdict"):
        return dict(value._asdict())
    declared = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    fields = {each.name: getattr(value, each.name, None) for each in declared}
    fields |= getattr(value, "__dict__", {})
    fields |= getattr(value, "__pydantic_extra__", None) or {}
    return {name: item for name, item in fields.items() if not name.startswith("_")} or None


def _without_text(value: object, name: str = "", depth: int = 0) -> Any:
    if isinstance(value, Enum):
        value = value.value
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, str):
        is_count = _NUMBER.fullmatch(value) and _COUNT_NAME.match(name)
        return value if is_count or (name in _LABELS and is_name(value)) else None
    if depth == _MAX_DEPTH:
        return None
    if (fields := all_fields(value)) is not None:
        pairs = ((str(k), _without_text(item, str(k), depth + 1)) for k, item in fields.items())
        return {key: kept for key, kept in pairs if kept is not None}
    if isinstance(value, list | tuple):
        # A list of bare numbers is token ids or an embedding, either of which gives the text away.
        kept = (_without_text(item, "", depth + 1) for item in value if not _is_number(item))
        return [item for item in kept if item is not None]
    return None
