"""Picks the billable facts out of what a provider returns, and leaves all text behind."""

import math
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from turnledger_client.transport import Json

_TIERS = frozenset(
    {"standard", "default", "auto", "scale", "reserved", "on_demand", "standard_only"}
    | {"flex", "priority", "fast", "ultrafast", "batch"}
)
_USAGE_FIELDS = ("usage", "usage_metadata", "usageMetadata")
_ENVELOPES = ("message", "response", "metadata")
# The only words in a usage object that bear on its price.
_LABELS = frozenset(
    {"type", "model", "modality", "ttl", "speed", "inference_geo"}
    | {"service_tier", "serviceTier", "traffic_type", "trafficType"}
)
_NUMBER = re.compile(r"[0-9]{1,12}(\.[0-9]{1,20})?")
_COUNT = re.compile(r"(?!max).*token", re.IGNORECASE)
_NAME = re.compile(r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,255}")
_SNAPSHOT = re.compile(r"-(\d{4}-\d\d-\d\d|\d{8})$")
_MAX_TAGS = 20


def is_name(text: object) -> bool:
    return isinstance(text, str) and bool(_NAME.fullmatch(text) and text.strip())


def checked_tags(tags: Iterable[str]) -> list[str]:
    """A hold carries no tags, so a bad one would otherwise surface after the provider is paid."""
    listed = [tags] if isinstance(tags, str) else list(tags)
    if len(listed) > _MAX_TAGS or not all(map(is_name, listed)):
        raise ValueError("tags must be at most 20 strings of 1 to 255 printable characters")
    return listed


def known_tier(name: object) -> str | None:
    """The server refuses a tier that it does not know, and a new name must not lose a turn."""
    if not isinstance(name, str):
        return None
    tier = name.strip().lower().removeprefix("on_demand_").removeprefix("service_tier_")
    return tier if tier in _TIERS else None


def billed_model(requested: str, served: object) -> str:
    """The model that answered, unless it is only a dated snapshot of the one asked for.

    An operator's own price is filed under the name that the app uses.
    """
    if not isinstance(served, str) or not is_name(served):
        return requested
    return requested if _SNAPSHOT.sub("", served) == requested else served


def field(source: object, name: str) -> Any:
    return source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)


def find_usage(source: object) -> tuple[object, Json | None]:
    """The response inside `source` and its usage. `source` may also be a usage object itself."""
    for holder in (source, *(field(source, name) for name in _ENVELOPES)):
        for name in _USAGE_FIELDS:
            if (usage := field(holder, name)) is not None:
                counts = _counts(usage)
                return holder, counts if isinstance(counts, dict) else None
    fields = _fields(source) or {}
    if any(_COUNT.match(str(name)) and type(value) is int for name, value in fields.items()):
        return None, _counts(fields)
    return source, None


def replace_counts(earlier: Json | None, later: Json) -> Json:
    """Streams repeat running totals. Anthropic's later ones omit what has not changed."""
    if "output_tokens" in later and "total_tokens" not in later:
        return (earlier or {}) | later
    return later


def _fields(value: object) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    dump = getattr(value, "model_dump", None)
    return dump(mode="json", warnings=False) if dump else getattr(value, "__dict__", None)


def _counts(value: object, name: str = "") -> Any:
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, str):
        return value if (name in _LABELS and is_name(value)) or _NUMBER.fullmatch(value) else None
    if isinstance(value, list | tuple):
        return [kept for item in value if (kept := _counts(item)) is not None]
    if (fields := _fields(value)) is None:
        return None
    pairs = ((str(key), _counts(item, str(key))) for key, item in fields.items())
    return {key: kept for key, kept in pairs if kept is not None}
