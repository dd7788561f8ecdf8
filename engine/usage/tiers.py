"""Service tiers, under the many names that providers give them."""

import functools

from engine.errors import Invalid

STANDARD = "standard"
PRICED = ("flex", "priority", "fast", "ultrafast", "batch")
_PLAIN = ("standard", "default", "auto", "scale", "reserved", "on_demand", "standard_only")
NAMES = (*_PLAIN, *PRICED)

_TIERS = dict.fromkeys(_PLAIN, STANDARD) | {name: name for name in PRICED}


@functools.lru_cache(maxsize=256)
def recognise(name: str | None) -> str | None:
    """The tier, if the name is one. Gemini spells them ON_DEMAND_FLEX or SERVICE_TIER_FLEX."""
    if not name:
        return None
    return _TIERS.get(name.strip().lower().removeprefix("on_demand_").removeprefix("service_tier_"))


def parse(name: str) -> str:
    tier = recognise(name)
    if tier is None:
        raise Invalid(f"service_tier must be one of {', '.join(NAMES)}", "service_tier")
    return tier
