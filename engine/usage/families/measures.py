"""Work that is measured in seconds, characters or pages: transcription, speech and OCR."""

from engine.usage.families import openai
from engine.usage.fields import FREE, SECONDS, UNPRICED, Family, Fields

_OWN: Fields = {
    "seconds": SECONDS,
    "duration": SECONDS,
    "characters": "characters",
    "pages_processed": "pages",
}
_FIELDS: Fields = {
    **openai.FIELDS,
    **_OWN,
    "doc_size_bytes": FREE,
    # The first two add up to an OpenAI Live session's `seconds`.
    "active_seconds": FREE,
    "paused_seconds": FREE,
    "video_seconds": UNPRICED,
}

FAMILY = Family("Seconds, characters and pages", frozenset(_OWN), _FIELDS, openai.count)
