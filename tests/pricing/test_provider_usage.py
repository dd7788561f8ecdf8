"""Usage as providers send it, and the charges that come of it."""

import json
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.errors import Invalid
from engine.usage.counts import PART_OF
from engine.usage.reader import read_usage
from tests.harness import SHARED, usd
from tests.pricing.helpers import MONDAY, lines_of, priced, report

CASES = SHARED / "data" / "usage-cases.jsonl"


@pytest.mark.skipif(not CASES.exists(), reason="the public cases are not beside the checkout")
def test_every_recorded_usage_object_gives_its_split(site, tenant):
    cases = [json.loads(line) for line in CASES.read_text().splitlines()]
    for case in cases:
        given_usage = case["body"].get("usage", case["body"].get("usageMetadata"))
        reply = report(site, tenant, case["provider"], case["model"], usage=given_usage)

        assert reply.status_code == 201, (case["id"], reply.text)
        receipt, expected = reply.json(), list((case["expect"] or {}).values()) or [0] * 4
        assert list(receipt["tokens"].values()) == expected, case["id"]
        assert receipt["estimated"] == (not any(expected))
        lines = lines_of(site, tenant, receipt)
        assert Decimal(receipt["charge"]) > 0
        for model in case.get("expect_other_models", ()):
            assert f"Input tokens, {model}" in lines
    assert len(cases) == 29
    assert site.faults(tenant) == []


@pytest.mark.parametrize(
    ("given_usage", "charge"),
    [
        (
            {
                "prompt_tokens": 100_000,
                "completion_tokens": 1000,
                "prompt_tokens_details": {"cached_tokens": 90_000},
            },
            "0.072",
        ),
        (
            {
                "input_tokens": 100_000,
                "output_tokens": 1000,
                "input_tokens_details": {"cached_tokens": 90_000},
            },
            "0.072",
        ),
        (
            {"input_tokens": 10_000, "output_tokens": 1000, "cache_read_input_tokens": 90_000},
            "0.072",
        ),
        ({"inputTokens": 10_000, "outputTokens": 1000, "cacheReadInputTokens": 90_000}, "0.072"),
        (
            {
                "prompt_cache_miss_tokens": 10_000,
                "prompt_cache_hit_tokens": 90_000,
                "completion_tokens": 1000,
            },
            "0.072",
        ),
        (
            {
                "promptTokenCount": 100_000,
                "cachedContentTokenCount": 90_000,
                "candidatesTokenCount": 1000,
            },
            "0.072",
        ),
        (
            {
                "prompt_token_count": 100_000,
                "cached_content_token_count": 90_000,
                "candidates_token_count": 1000,
            },
            "0.072",
        ),
        (
            {"input_tokens": 10, "cache_creation_input_tokens": 20_000, "output_tokens": 500},
            "0.08253",
        ),
        (
            {"promptTokenCount": 1000, "candidatesTokenCount": 200, "thoughtsTokenCount": 8000},
            "0.126",
        ),
        (
            {
                "prompt_tokens": 1000,
                "completion_tokens": 8200,
                "completion_tokens_details": {"reasoning_tokens": 8000},
            },
            "0.126",
        ),
        ({"prompt_tokens": 1000, "completion_tokens": 200, "total_tokens": 9200}, "0.126"),
        ({"prompt_tokens": 1000, "completion_tokens": 8200, "cost": 99}, "0.126"),
    ],
)
def test_the_same_work_costs_the_same_in_every_shape(site, tenant, given_usage, charge):
    assert report(site, tenant, "test", "model", usage=given_usage).json()["charge"] == charge


def test_parts_tools_and_other_models_each_have_their_line(site, tenant):
    advisor = {"type": "advisor_message", "model": "claude-opus-4-8", "input_tokens": 1000}
    given_usage = {
        "input_tokens": 1000,
        "output_tokens": 100,
        "cache_creation_input_tokens": 3000,
        "cache_creation": {"ephemeral_1h_input_tokens": 1000, "ephemeral_5m_input_tokens": 2000},
        "server_tool_use": {"web_search_requests": 2},
        "iterations": [
            advisor,
            {"type": "compaction", "input_tokens": 1000},
            {"type": "message", "input_tokens": 1000},
        ],
    }
    receipt = report(site, tenant, "anthropic", "claude-sonnet-4-6", usage=given_usage).json()

    assert lines_of(site, tenant, receipt) == {
        "Input tokens": usd("0.006"),
        "Cache writes": usd("0.0075"),
        "One-hour cache writes": usd("0.006"),
        "Output tokens": usd("0.0015"),
        "Web searches": usd("0.02"),
        "Input tokens, claude-opus-4-8": usd("0.005"),
    }
    assert site.faults(tenant) == []


def test_openrouters_reported_cost_is_the_cost_when_above_zero(site, tenant):
    counts = {"prompt_tokens": 1_000_000, "completion_tokens": 0}

    def charge(model, cost):
        return (
            report(site, tenant, "openrouter", model, usage=counts | {"cost": cost})
            .json()
            .get("charge")
        )

    assert charge("openai/gpt-4o-mini", 0.30000000000000004) == charge("not/listed", 0.3) == "0.30"
    assert charge("openai/gpt-4o-mini", 0) == charge("openai/gpt-4o-mini", -1) == "0.15"
    assert charge("not/listed", 0) is None


@pytest.mark.parametrize(
    ("reported", "charge"),
    [
        ({"is_byok": True, "cost": 0.01, "cost_details": {"upstream_inference_cost": 0.2}}, "0.21"),
        ({"is_byok": False, "cost": 0.2, "cost_details": {"upstream_inference_cost": 0.2}}, "0.20"),
        ({"is_byok": True, "cost": 0, "cost_details": {"upstream_inference_cost": 0.2}}, "0.15"),
        (
            {"is_byok": True, "cost": 0.01, "cost_details": {"upstream_inference_cost": None}},
            "0.15",
        ),
        ({"is_byok": True, "cost": 0.01}, "0.15"),
    ],
)
def test_openrouters_fee_for_an_own_key_never_stands_for_the_cost(site, tenant, reported, charge):
    usage = {"prompt_tokens": 1_000_000, "completion_tokens": 0} | reported

    reply = report(site, tenant, "openrouter", "openai/gpt-4o-mini", usage=usage)

    assert reply.json()["charge"] == charge


@pytest.mark.parametrize(
    "given_usage",
    [
        {"words": 120},
        {"usage": {"prompt_tokens": 5}},
        {"prompt_tokens": "many"},
        {"prompt_tokens": -5},
        {"prompt_tokens": 10**9 + 1},
        {"prompt_tokens": 0, "seconds": 12},
        {"total_tokens": 100},
        {"note": "none"},
        [1],
        "lots",
    ],
)
def test_usage_that_cannot_be_read_is_refused_and_never_estimated(site, tenant, given_usage):
    problem = report(site, tenant, "test", "model", usage=given_usage).json()
    assert (problem["status"], problem["code"], problem["field"]) == (
        422,
        "invalid_request",
        "usage",
    )


_counts = st.integers(0, 5000) | st.none()
_details = st.dictionaries(
    st.sampled_from(
        ["cached_tokens", "cache_write_tokens", "audio_tokens", "image_tokens", "reasoning_tokens"]
    ),
    _counts,
)
_modalities = st.lists(
    st.fixed_dictionaries({"modality": st.sampled_from(["AUDIO", "IMAGE"]), "tokenCount": _counts})
)
_FIELDS = """prompt_tokens completion_tokens total_tokens input_tokens output_tokens inputTokens
    cache_read_input_tokens cache_creation_input_tokens prompt_cache_hit_tokens cachedInputTokens
    promptTokenCount cachedContentTokenCount thoughtsTokenCount"""
_contradictions = st.fixed_dictionaries(
    {},
    optional=dict.fromkeys(_FIELDS.split(), _counts)
    | dict.fromkeys(["prompt_tokens_details", "completion_tokens_details"], _details)
    | dict.fromkeys(
        ["promptTokensDetails", "cacheTokensDetails", "candidatesTokensDetails"], _modalities
    )
    | {"cache_creation": st.fixed_dictionaries({"ephemeral_1h_input_tokens": _counts})},
)


def test_no_usage_however_contradictory_is_free_or_negative(book):
    @settings(max_examples=400)
    @given(_contradictions, st.sampled_from(["gpt-realtime", "text-embedding-3-small", "gpt-5"]))
    def check(given_usage, model):
        try:
            counts = read_usage(json.dumps(given_usage).encode(), "openai", model).counts
        except Invalid:
            return
        row = priced(book, "openai", model, counts, MONDAY)
        assert row.charge > 0
        assert min(*row.tokens, row.cost) >= 0
        for whole in set(PART_OF.values()):
            assert sum(e.count for e in row.extras or () if e.within == whole) <= getattr(
                row, whole
            )

    check()
