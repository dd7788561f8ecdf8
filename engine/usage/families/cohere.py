"""Cohere's `usage` and `meta`. It charges for the billed units, whatever was cached."""

from engine.usage.counts import Counts
from engine.usage.fields import EVERYWHERE, FREE, UNPRICED, Family, Fields, camel_too
from engine.usage.stated import Stated, finished

_BILLED: Fields = {
    "input_tokens": "input",
    "text_tokens": "uncached",
    "image_tokens": "input_image",
    "output_tokens": "output",
    "search_units": "rerank_searches",
    "pages": "pages",
    "images": UNPRICED,
    "classifications": UNPRICED,
}
_FIELDS: Fields = camel_too(
    {
        **EVERYWHERE,
        "billed_units": _BILLED,
        # These two include Cohere's own preamble, which it does not charge for.
        "tokens": FREE,
        "cached_tokens": FREE,
        "api_version": FREE,
    }
)


def _count(s: Stated, provider: str, model: str) -> Counts:
    # Where text and images are told apart, the input count is either the text or their sum.
    images = s.parts.get("input_image", 0)
    tokens = max(s.input, s.uncached + images) if s.uncached else s.input + images
    return finished(s, Counts(tokens, 0, 0, s.output))


FAMILY = Family("Cohere", frozenset(["billed_units", "billedUnits"]), _FIELDS, _count)
