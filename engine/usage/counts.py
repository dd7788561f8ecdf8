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
    "cache_write_12h": "cache_write",
    "output_audio": "output",
    "output_image": "output",
    "output_video": "output",
    "output_reasoning": "output",
    "output_citation": "output",
}

# Some models are priced by one of these instead of by the token.
MEASURES = ("audio_seconds", "characters", "pages", "rerank_searches", "text_messages")

# The names that a turn's `tools` takes, and the kind that each is charged as.
TOOLS = {
    "web_search": "web_searches",
    "file_search": "file_searches",
    "code_interpreter": "code_executions",
}
_TOOL_KINDS = {
    **TOOLS,
    **{kind: kind for kind in TOOLS.values()},
    "web_search_preview": "web_searches",
    "google_search": "web_searches",
    "code_execution": "code_executions",
}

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
    "cache_write_12h": "Twelve-hour cache writes",
    "output_audio": "Audio output",
    "output_image": "Image output",
    "output_video": "Video output",
    "output_reasoning": "Reasoning",
    "output_citation": "Citations",
    "web_searches": "Web searches",
    "file_searches": "File searches",
    "code_executions": "Code executions",
    "requests": "Request fee",
    "audio_seconds": "Seconds of audio",
    "characters": "Characters",
    "pages": "Pages",
    "rerank_searches": "Rerank searches",
    "text_messages": "Text messages",
}


def tool_kind(name: str) -> str | None:
    """OpenAI's output items add `_call` to a tool's name."""
    spelled = name.strip().lower().replace("-", "_").replace(" ", "_")
    return _TOOL_KINDS.get(spelled.removesuffix("_call"))


class Counts(Struct, gc=False, omit_defaults=True):
    """Four disjoint token counts, and whatever else bears on what they cost."""

    input: int = 0
    cache_read: int = 0
    cache_write: int = 0
    output: int = 0
    # Parts of the four counts, tool calls and measures. Only seconds have a fraction.
    parts: dict[str, int | Decimal] | None = None
    other_models: dict[str, Counts] | None = None
    reported_usd: Decimal | None = None
    # How many calls the counts add up, and those calls where the usage object lists them.
    requests: int = 1
    calls: list[Counts] | None = None
    # The prompt's real size, where the counts add up several passes over it.
    prompt_size: int = 0
    us_only: bool = False

    @property
    def main(self) -> tuple[int, int, int, int]:
        return self.input, self.cache_read, self.cache_write, self.output
