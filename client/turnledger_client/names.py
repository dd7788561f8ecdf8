"""Checks the names that go into a report, before the provider is called."""

import re
from collections.abc import Iterable

_NAME = re.compile(r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,255}")
_MAX_TAGS = 20
_TIERS = frozenset(
    {"standard", "default", "auto", "scale", "reserved", "on_demand", "standard_only"}
    | {"flex", "priority", "fast", "ultrafast", "batch"}
)


def is_name(text: object) -> bool:
    return isinstance(text, str) and bool(_NAME.fullmatch(text) and text.strip())


def checked_tags(tags: Iterable[str]) -> list[str]:
    """A hold carries no tags, so a bad one would otherwise surface after the provider is paid."""
    listed = [tags] if isinstance(tags, str) else list(tags)
    if not all(map(is_name, listed)) or len(set(listed)) > _MAX_TAGS:
        raise ValueError("tags must be at most 20 strings of 1 to 255 printable characters")
    return list(dict.fromkeys(listed))


def known_tier(name: object) -> str | None:
    """The server refuses a tier that it does not know, and a new name must not lose a turn."""
    if not isinstance(name, str):
        return None
    tier = name.strip().lower().removeprefix("on_demand_").removeprefix("service_tier_")
    return tier if tier in _TIERS else None
