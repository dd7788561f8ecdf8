"""The things that a turn is charged for."""

from decimal import Decimal

from msgspec import Struct

MAX_COUNT = 10**9

MAIN = ("input", "cache_read", "cache_write", "output")

# A part is counted inside a main class, and charged apart only where it has a rate of its own.
PART_OF = {
    "input_audio": "input",
    "input_image": "input",
    "input_video": "input",
    "cache_audio_read": "cache_read",
    "cache_image_read": "cache_read",
    "cache_write_1h": "cache_write",
    "output_audio": "output",
    "output_image": "output",
    "output_video": "output",
    "output_reasoning": "output",
    "output_citation": "output",
}
FEES = ("web_searches", "requests")

LABELS = {
    "input": "Input tokens",
    "cache_read": "Cache reads",
    "cache_write": "Cache writes",
    "output": "Output tokens",
    "input_audio": "Audio input",
    "input_image": "Image input",
    "input_video": "Video input",
    "cache_audio_read": "Cached audio",
    "cache_image_read": "Cached images",
    "cache_write_1h": "One-hour cache writes",
    "output_audio": "Audio output",
    "output_image": "Image output",
    "output_video": "Video output",
    "output_reasoning": "Reasoning",
    "output_citation": "Citations",
    "web_searches": "Web searches",
    "requests": "Request fee",
}


class Counts(Struct, gc=False):
    """Four disjoint token counts, with any parts and fees, other models, and a reported cost."""

    input: int = 0
    cache_read: int = 0
    cache_write: int = 0
    output: int = 0
    parts: dict[str, int] | None = None
    other_models: "dict[str, Counts] | None" = None
    reported_usd: Decimal | None = None

    @property
    def main(self) -> tuple[int, int, int, int]:
        return self.input, self.cache_read, self.cache_write, self.output


class Extra(Struct, gc=False, omit_defaults=True):
    """A line of a charge beyond the main model's four counts, as a usage row stores it.

    `within` names the main count that includes these tokens, which are then not charged there.
    """

    kind: str
    count: int
    rate_id: int
    within: str | None = None
    model: str | None = None
