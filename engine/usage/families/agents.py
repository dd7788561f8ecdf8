"""The OpenAI Agents SDK: the total of a run, with each of its calls."""

from engine.errors import Invalid
from engine.usage.counts import Counts
from engine.usage.families import openai
from engine.usage.fields import Family, Fields, Steps
from engine.usage.stated import Stated

_OF_A_CALL = "input_tokens output_tokens total_tokens input_tokens_details output_tokens_details"
_ENTRY: Fields = {name: openai.FIELDS[name] for name in _OF_A_CALL.split()}
_FIELDS: Fields = openai.FIELDS | {"request_usage_entries": Steps(_ENTRY)}


def _count(s: Stated, provider: str, model: str) -> Counts:
    entries, s.steps = s.steps or [], None
    calls = [openai.count(entry, provider, model) for entry in entries]
    run = openai.count(s, provider, model)
    rest = Counts(*run.main)
    for call in calls:
        rest.input -= call.input
        rest.cache_read -= call.cache_read
        rest.cache_write -= call.cache_write
        rest.output -= call.output
    if min(rest.main) < 0:
        raise Invalid("usage.request_usage_entries do not add up to the run's totals", "usage")

    # A run can include calls that were added to it without their entries.
    if any(rest.main):
        rest.requests = max(run.requests - len(calls), 1)
        calls.append(rest)
    run.requests, run.calls = max(run.requests, len(calls)), calls
    return run


FAMILY = Family("OpenAI Agents SDK", frozenset(["request_usage_entries"]), _FIELDS, _count)
