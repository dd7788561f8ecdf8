"""Ollama's native API, whose counts stand in the response itself."""

from engine.usage.counts import Counts
from engine.usage.fields import EVERYWHERE, FREE, Family, Fields
from engine.usage.stated import Stated, cache_inside, finished

_COUNTS: Fields = {"prompt_eval_count": "input", "eval_count": "output"}
_BESIDE = """total_duration load_duration prompt_eval_duration eval_duration
    model message response thinking context logprobs embeddings completed total"""
_FIELDS: Fields = {**EVERYWHERE, **_COUNTS, **dict.fromkeys(_BESIDE.split(), FREE)}


def _count(s: Stated, provider: str, model: str) -> Counts:
    return finished(s, cache_inside(s))


FAMILY = Family("Ollama", frozenset(_COUNTS), _FIELDS, _count)
