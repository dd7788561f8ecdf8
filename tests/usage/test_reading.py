"""The readers by themselves: the right counts or a refusal, never other counts."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.errors import Invalid
from engine.usage.fields import MAX_LISTED, speaks_of_a_cache
from engine.usage.reader import FAMILIES, read_usage
from tests.usage import shapes
from tests.usage.shapes import SHAPES


def read(usage, provider="test", model="model"):
    return read_usage(json.dumps(usage).encode(), provider, model)


def paths(value, path=()):
    items = enumerate(value) if isinstance(value, list) else getattr(value, "items", tuple)()
    for name, item in items:
        if isinstance(name, str):
            yield (*path, name)
        yield from paths(item, (*path, name))


def renamed(usage, path, name):
    holder = usage = copy.deepcopy(json.loads(json.dumps(usage)))
    for step in path[:-1]:
        holder = holder[step]
    holder[name] = holder.pop(path[-1])
    return usage


EVERY_SHAPE = [usage for usage, _ in SHAPES.values()] + [shapes.LITELLM_FOR_AN_HOUR, shapes.COHERE]
CACHE_FIELDS = [
    (usage, path) for usage in EVERY_SHAPE for path in paths(usage) if speaks_of_a_cache(path[-1])
]
KNOWN_NAMES = {path[-1] for family in FAMILIES for path in paths(family.fields)}
_letters = st.text("abcXYZ_.-019", max_size=8)
RENAMINGS = st.one_of(
    st.sampled_from([str.upper, str.title, lambda old: old.replace("_", "")]),
    st.builds(lambda a, b: lambda old: a + old + b, _letters, _letters),
    st.builds(
        lambda a, word, b: lambda old: a + word + b,
        _letters,
        st.sampled_from(["cache", "cached", "Cache", "CACHED", "caching"]),
        _letters,
    ),
)


@pytest.mark.parametrize("name", SHAPES)
def test_each_shape_gives_the_same_counts_and_leaves_nothing_out(name):
    usage, counts = SHAPES[name]
    reading = read(usage)
    assert (reading.counts.main, reading.uncharged) == (counts, ())


@settings(max_examples=40)
@given(RENAMINGS)
def test_any_renamed_cache_field_gives_the_right_counts_or_a_refusal(rename):
    assert len(CACHE_FIELDS) > 50
    for usage, path in CACHE_FIELDS:
        if (name := rename(path[-1])) in KNOWN_NAMES:
            continue
        try:
            counts = read(renamed(usage, path, name)).counts
        except Invalid:
            continue
        right = read(usage).counts
        assert (counts.main, counts.parts) == (right.main, right.parts), (usage, path, name)


@pytest.mark.parametrize("name", SHAPES)
def test_any_other_new_number_is_noted_and_the_rest_is_read(name):
    usage, counts = SHAPES[name]
    new = "gen_ai.usage.widgets" if name == "OpenTelemetry" else "widgets"
    reading = read(usage | {new: {"made": 7, "kept": 0, "kind": "blue"}, "new_cache_tokens": 0})
    assert (reading.counts.main, reading.uncharged) == (counts, (f"{new}.made",))


def test_many_unknown_fields_do_not_hide_one_that_speaks_of_a_cache():
    padding = {f"field_{n}": 1 for n in range(500)}
    assert len(read(shapes.ANTHROPIC | padding).uncharged) == 20
    with pytest.raises(Invalid, match="warm_cache"):
        read(shapes.ANTHROPIC | padding | {"warm_cache": 5})


@pytest.mark.parametrize(
    "usage",
    [
        {"inputTokens": 1000, "outputTokens": 1000, "totalTokens": 10_000},
        {"prompt_tokens": 1000, "completion_tokens": 10, "reused": 8000, "total_tokens": 9010},
        {"input_tokens": 1000, "output_tokens": 10, "cache_read_tokens": 10, "total_tokens": 9010},
        shapes.ANTHROPIC | {"total_tokens": 20_000},
        shapes.ANTHROPIC | {"input_tokens": 10_000, "total_tokens": 11_000},
    ],
)
def test_counts_that_do_not_account_for_the_total_are_refused(usage):
    with pytest.raises(Invalid, match="has a total of"):
        read(usage)


@pytest.mark.parametrize(
    ("provider", "model", "uncached"),
    [
        ("anthropic.messages", "claude-sonnet-4-6", 9000),
        ("amazon-bedrock", "us.amazon.nova-pro-v1:0", 9000),
        ("vertex.anthropic.messages", "claude-sonnet-4-6", 9000),
        ("gateway", "anthropic/claude-sonnet-4.6", 9000),
        ("openrouter", "anthropic/claude-sonnet-4.6", 1000),
        ("openai.responses", "gpt-5", 1000),
    ],
)
def test_the_provider_says_whether_ai_sdk_5_counts_the_cache_as_input(provider, model, uncached):
    usage = {"inputTokens": 9000, "outputTokens": 5, "cachedInputTokens": 8000, "totalTokens": 9005}
    assert read(usage, provider, model).counts.main == (uncached, 8000, 0, 5)


@pytest.mark.parametrize(
    ("usage", "provider", "model", "main"),
    [
        ({"prompt_eval_count": 26, "eval_count": 9, "total_duration": 10**11}, "ollama", "m", (26, 9)),
        ({"promptTokens": 26, "completionTokens": 9, "totalTokens": 35}, "openai", "m", (26, 9)),
        ({"tokens": 26}, "openai.embedding", "text-embedding-3-small", (26, 0)),
        ({"total_tokens": 26}, "voyage", "voyage-3", (26, 0)),
        ({"billedUnits": {"inputTokens": 26.0, "outputTokens": "9"}}, "cohere", "m", (26, 9)),
        ({"prompt_tokens": 26, "completion_tokens": 5, "reasoning_tokens": 4}, "xai", "m", (26, 9)),
        ({"prompt_tokens": 26, "completion_tokens": 9, "reasoning_tokens": 4}, "own", "m", (26, 9)),
        (
            {"prompt_tokens": 6, "completion_tokens": 9, "connector_tokens": 20, "total_tokens": 35},
            "mistral",
            "m",
            (26, 9),
        ),
        (
            {"input_tokens": 90, "output_tokens": 12, "cache_read_tokens": 50}
            | {"details": {"input_tokens": 26, "output_tokens": 9}},
            "cohere",
            "m",
            (26, 9),
        ),
    ],
)  # fmt: skip
def test_shapes_without_a_cache(usage, provider, model, main):
    reading = read(usage, provider, model)
    assert (reading.counts.main, reading.uncharged) == ((main[0], 0, 0, main[1]), ())


def test_the_providers_object_inside_the_ai_sdks_is_used_only_when_it_is_whole():
    summary, _ = SHAPES["AI SDK 7"]
    hour = {"cache_creation": {"ephemeral_1h_input_tokens": 1000}}
    assert read(summary | {"raw": shapes.ANTHROPIC | hour}).counts.parts == {"cache_write_1h": 1000}
    for partial in (
        {"output_tokens": 1000},
        {"input_tokens": 10_000, "output_tokens": 1000},
        {"a": 1},
    ):
        assert read(summary | {"raw": partial}).counts.main == shapes.READ_AND_WRITE


@pytest.mark.parametrize(
    "usage",
    [
        None,
        {},
        {"promptTokenCount": 0},
        {"inputTokens": None, "inputTokenDetails": {"cacheReadTokens": None}},
        {"input_tokens": 0, "output_tokens": 0, "details": {}, "unmeasured_requests": 1},
        {"requests": 1, "input_tokens": 0, "request_usage_entries": []},
    ],
)
def test_an_object_that_counts_nothing_leaves_the_turn_to_be_estimated(usage):
    assert read(usage).counts is None


@pytest.mark.parametrize(
    "text",
    [
        b'{"prompt_tokens": 1.5}',
        b'{"prompt_tokens": true}',
        b'{"prompt_tokens": 1e999999999}',
        b'{"prompt_tokens": 1e99999999999999999999}',
        b'{"prompt_tokens": 5, "cost_in_usd_ticks": 1e30}',
        b'{"prompt_tokens": 5, "prompt_tokens_details": 5}',
        b'{"prompt_tokens": 5, "service_tier": 5}',
        b'{"seconds": -1}',
        b'{"input_tokens": 5, "iterations": [' + b"{}," * MAX_LISTED + b"{}]}",
        b'{"input_tokens": 5, "a":' + b"[" * 5000 + b"]" * 5000 + b"}",
        b'{"input_tokens": 5, "request_usage_entries": [{"input_tokens": 6}]}',
        b'{"\xff": 1}',
    ],
    ids=lambda text: repr(text[:45]),
)
def test_bad_values_are_refused(text):
    with pytest.raises(Invalid, match=r"^usage"):
        read_usage(text, "test", "model")
