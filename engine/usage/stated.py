"""What a usage object states, under one set of names, and how that becomes disjoint counts."""

from decimal import Decimal

from msgspec import Struct

from engine.errors import Invalid
from engine.usage.counts import LABELS, MAX_COUNT, PART_OF, Counts


class Stated(Struct, gc=False):
    """A family's table says which of these each of its fields fills."""

    # Whether `input` includes the cache differs from family to family. `uncached` never does.
    input: int = 0
    uncached: int = 0
    cache_read: int = 0
    cache_write: int = 0
    output: int = 0
    total: int = 0
    requests: int = 0
    prompt_size: int = 0

    # Providers disagree on whether this is inside `input`.
    tool_prompt: int = 0
    # Parts, tool calls and measures by kind. Input audio, images and video include the cached.
    # `cache_write_short` and `cache_video_read` only help to work out other counts.
    parts: dict[str, int] = {}
    audio_seconds: int | Decimal = 0

    # `cost` is the provider's own figure. `some_cost` may as well be a library's estimate.
    cost: Decimal | None = None
    some_cost: Decimal | None = None
    upstream_cost: Decimal | None = None
    own_key: bool = False

    tier: str = ""
    speed: str = ""
    region: str = ""
    type: str = ""
    model: str = ""

    # Objects within this one, such as the calls of a run or Anthropic's iterations.
    steps: list[Stated] | None = None
    inner: Stated | None = None
    # Numbers that no table lists, and listed ones for which no price can be found, by path.
    unknown: dict[str, int | Decimal] | None = None
    unpriced: tuple[str, ...] = ()

    @property
    def reasoning(self) -> int:
        return self.parts.get("output_reasoning", 0)


_CACHED = {f"input_{medium}": f"cache_{medium}_read" for medium in ("audio", "image", "video")}


def cache_inside(s: Stated) -> Counts:
    """The counts of a family whose input includes what was read from and written to the cache."""
    read, write = s.cache_read, written(s) if s.parts else s.cache_write
    if not s.input or read > s.input or write > s.input:
        # Some gateways pass on Anthropic's count, which is too small to include the cache.
        uncached = s.input or s.uncached
    elif read + write > s.input:
        # The same tokens can be reported as both written and read.
        uncached = s.input - max(read, write)
    else:
        uncached = s.input - read - write
    return Counts(uncached, read, write, s.output)


def cache_beside(s: Stated) -> Counts:
    """The counts of a family whose input leaves out the cache."""
    return Counts(s.input, s.cache_read, written(s) if s.parts else s.cache_write, s.output)


def written(s: Stated) -> int:
    part = s.parts.get
    by_lifetime = (
        part("cache_write_short", 0) + part("cache_write_1h", 0) + part("cache_write_12h", 0)
    )
    return by_lifetime if by_lifetime > s.cache_write else s.cache_write


def unexplained(s: Stated, counts: Counts) -> int:
    """How many tokens of the stated total the counts leave out."""
    gap = s.total - counts.input - counts.cache_read - counts.cache_write - counts.output
    return gap if gap > 0 else 0


def add_hidden_thinking(s: Stated, counts: Counts) -> None:
    """Gemini's compatible endpoint and xAI count thinking in the total but not in the output."""
    gap = unexplained(s, counts)
    if gap and counts.input + counts.cache_read and gap not in (s.unknown or {}).values():
        counts.output += gap


def finished(s: Stated, counts: Counts) -> Counts:
    """Check the counts against the total, and attach their parts, tool calls and measures."""
    tokens = counts.input + counts.cache_read + counts.cache_write + counts.output
    if s.total > tokens:
        raise total_differs(s, counts)
    if s.parts or s.audio_seconds:
        counts.parts = _parts(s, counts) or None
    if s.requests > 1:
        counts.requests = s.requests
    counts.prompt_size = s.prompt_size
    if tokens > MAX_COUNT and max(counts.main) > MAX_COUNT:
        raise Invalid(f"usage adds up to more than {MAX_COUNT:,} tokens of a kind", "usage")
    return counts


def total_differs(s: Stated, counts: Counts) -> Invalid:
    others = f" (not known: {', '.join(list(s.unknown)[:5])})" if s.unknown else ""
    return Invalid(
        f"usage has a total of {s.total:,} tokens, but its counts add up to "
        f"{sum(counts.main):,}{others}; give the counts as tokens",
        "usage",
    )


def _parts(s: Stated, counts: Counts) -> dict[str, int | Decimal]:
    """Parts are cut down where a contradictory report makes them exceed their class."""
    parts: dict[str, int | Decimal] = {}
    used: dict[str, int] = {}
    for kind, count in s.parts.items():
        if whole := PART_OF.get(kind):
            if kind in _CACHED:
                count -= s.parts.get(_CACHED[kind], 0)
            room = getattr(counts, whole) - used.get(whole, 0)
            if count > room:
                count = room
            if count <= 0:
                continue
            used[whole] = used.get(whole, 0) + count
        elif kind not in LABELS:
            continue
        parts[kind] = count
    if s.audio_seconds:
        parts["audio_seconds"] = s.audio_seconds
    return parts
