"""Amazon Bedrock's Converse API. The input count leaves out the cache."""

from engine.usage.counts import Counts
from engine.usage.families import anthropic
from engine.usage.fields import EVERYWHERE, UNPRICED, Family, Fields, Split
from engine.usage.stated import Stated, cache_beside, finished

_OWN: Fields = {
    "cacheReadInputTokens": "cache_read",
    "cacheReadInputTokenCount": "cache_read",
    "cacheWriteInputTokens": "cache_write",
    "cacheWriteInputTokenCount": "cache_write",
    "cacheDetails": Split(
        "ttl", ("inputTokens",), {"5m": "cache_write_short", "1h": "cache_write_1h"}
    ),
    "serverToolUsage": UNPRICED,
}
_FIELDS: Fields = {
    **EVERYWHERE,
    **_OWN,
    "inputTokens": "input",
    "outputTokens": "output",
    "totalTokens": "total",
}


def _count(s: Stated, provider: str, model: str) -> Counts:
    anthropic.refuse_if_total_has_cache_inside(s)
    return finished(s, cache_beside(s))


# With none of these fields an object is read as the Vercel AI SDK's, to the same counts.
FAMILY = Family("Bedrock Converse", frozenset(_OWN), _FIELDS, _count)
