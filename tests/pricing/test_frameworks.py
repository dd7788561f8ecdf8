"""What apps really hold, posted as it is: frameworks' usage, tools, measures and reported costs."""

import csv
import io
from decimal import Decimal

import pytest

from tests.harness import hold, unique, usd
from tests.pricing.helpers import lines_of, report
from tests.usage import shapes
from tests.usage.shapes import CHARGES, SHAPES

SONNET = "anthropic", "claude-sonnet-4-6"


@pytest.fixture
def lines(site, tenant):
    """A turn's lines. `verify` must agree with every turn that a test made."""

    def of(provider, model, **fields):
        reply = report(site, tenant, provider, model, **fields)
        assert reply.status_code == 201, reply.text
        return lines_of(site, tenant, reply.json())

    yield of
    assert site.faults(tenant) == []


@pytest.mark.parametrize(
    ("usage", "charge"),
    [
        *(
            pytest.param(usage, CHARGES[counts], id=name)
            for name, (usage, counts) in SHAPES.items()
        ),
        pytest.param(shapes.COHERE, "0.0027", id="Cohere"),
    ],
)
def test_each_shape_is_charged_what_the_provider_charges(site, tenant, usage, charge):
    assert report(site, tenant, "test", "model", usage=usage).json()["charge"] == charge


def test_litellms_cache_writes_for_an_hour(site, tenant):
    assert (
        report(site, tenant, *SONNET, usage=shapes.LITELLM_FOR_AN_HOUR).json()["charge"] == "0.618"
    )


def test_a_runs_calls_are_each_priced_by_their_own_size(site, tenant, lines):
    run = shapes.RUN | shapes.RUN_ENTRIES
    assert sum(lines("openai", "gpt-5.4", usage=run).values()) == usd("0.84")

    entries = [{"input_tokens": n, "output_tokens": 1000} for n in (100_000, 300_000, 400_000)]
    run = {"requests": 3, "input_tokens": 800_000, "output_tokens": 3000}
    assert lines("openai", "gpt-5.4", usage=run | {"request_usage_entries": entries}) == {
        "Input tokens": usd("0.25"),
        "Input tokens, prompts over 272,000": usd("3.50"),
        "Output tokens": usd("0.015"),
        "Output tokens, prompts over 272,000": usd("0.045"),
    }


def test_a_runs_total_alone_is_refused_only_where_the_size_of_its_calls_matters(site, tenant):
    in_javascript = {"requests": 6, "inputTokens": 300_000, "outputTokens": 6000}
    for usage in (shapes.RUN, shapes.RUN | {"tool_calls": 5}, in_javascript):
        problem = report(site, tenant, "openai", "gpt-5.4", usage=usage).json()
        assert (problem["status"], problem["field"]) == (422, "usage")
        assert "report each call" in problem["detail"]

    short = shapes.RUN | {"input_tokens": 200_000}
    assert report(site, tenant, "openai", "gpt-5.4", usage=short).json()["charge"] == "0.59"
    assert report(site, tenant, *SONNET, usage=shapes.RUN).json()["charge"] == "0.99"


def test_a_request_fee_is_charged_for_each_call_of_a_run(lines):
    assert lines("perplexity", "sonar", usage=shapes.RUN)["Request fee"] == usd("0.072")


def test_gemini_live_audio_is_charged_as_audio(lines):
    usage = {
        "response_token_count": 1000,
        "response_tokens_details": [{"modality": "AUDIO", "token_count": 1000}],
    }
    assert lines("gemini", "gemini-live-2.5-flash", usage=usage) == {"Audio output": usd("0.012")}


def test_openais_twelve_hour_cache_writes_cost_twice_the_short_ones(lines):
    lifetimes = {"ttl_12h_tokens": 100_000, "ttl_30m_tokens": 20_000}
    details = {"cache_write_tokens": 120_000, "cache_write_tokens_details": lifetimes}
    usage = {"input_tokens": 120_000, "input_tokens_details": details}
    assert lines("openai", "gpt-6.1-terra", usage=usage) == {
        "Cache writes": usd("0.025"),
        "Twelve-hour cache writes": usd("0.25"),
    }


@pytest.mark.parametrize(
    ("provider", "model", "usage", "charge"),
    [
        ("openai", "whisper-1", {"type": "duration", "seconds": 60}, "0.006"),
        ("openai", "whisper-1", {"type": "duration", "seconds": 8.47}, "0.000847"),
        ("groq", "whisper-large-v3", {"seconds": 3600}, "0.111"),
        ("openai", "tts-1", {"characters": 1000}, "0.015"),
        ("openai", "tts-1", {"input_characters": 1000}, "0.015"),
        ("mistral", "mistral-ocr-latest", {"pages_processed": 10, "doc_size_bytes": 9}, "0.04"),
        (
            "mistral",
            "voxtral-mini-2602",
            {"prompt_audio_seconds": 200, "prompt_tokens": 4, "total_tokens": 3264},
            "0.01",
        ),
    ],
)
def test_work_that_is_not_priced_by_the_token(lines, provider, model, usage, charge):
    assert sum(lines(provider, model, usage=usage).values()) == usd(charge)


def test_a_measure_is_held_and_estimated_by_the_holds_bound(site):
    tenant = site.tenant("1")
    sent = hold(tenant, provider="openai", model="whisper-1", max_input_tokens=600)
    assert site.api.post("/v1/holds", sent).json()["held"] == "0.006"

    receipt = report(site, tenant, "openai", "whisper-1", event_id=sent["event_id"]).json()

    assert (receipt["charge"], receipt["estimated"]) == ("0.006", True)
    assert site.faults(tenant) == []


def test_tokens_are_refused_for_a_model_that_is_priced_by_the_second(site, tenant):
    problem = report(site, tenant, "openai", "whisper-1", tokens={"input": 50}).json()
    assert (
        problem["detail"] == "whisper-1 is priced by its seconds of audio, and the turn counts none"
    )


SOME = {"input_tokens": 1000}
LITELLM_SEARCHES = {"prompt_tokens": 1000, "prompt_tokens_details": {"web_search_requests": 3}}
GROUNDED = {
    "total_input_tokens": 9,
    "grounding_tool_count": [{"type": "google_search", "count": 3}],
}


@pytest.mark.parametrize(
    ("provider", "model", "fields", "fee"),
    [
        ("openai", "gpt-5", {"usage": SOME, "tools": {"web_search": 5}}, "0.05"),
        ("openai", "gpt-5", {"tokens": {"input": 9}, "tools": {"Web Search": 5}}, "0.05"),
        ("openai", "gpt-5", {"usage": SOME | {"tool_usage": {"web_search": {"num_requests": 5}}}}, "0.05"),
        ("google", "gemini-2.5-flash", {"usage": SOME, "tools": {"web_search": 3}}, "0.035"),
        ("google", "gemini-3-flash-preview", {"usage": SOME, "tools": {"web_search": 3}}, "0.042"),
        ("google", "gemini-3-flash-preview", {"usage": GROUNDED}, "0.042"),
        ("vertex_ai", "gemini-2.5-flash", {"usage": LITELLM_SEARCHES}, "0.035"),
        (*SONNET, {"usage": LITELLM_SEARCHES, "tools": {"web_search": 3}}, "0.03"),
        (*SONNET, {"usage": SOME | {"details": {"web_search_requests": 3}}}, "0.03"),
    ],
)  # fmt: skip
def test_searches_are_charged_once_however_they_are_reported(lines, provider, model, fields, fee):
    assert lines(provider, model, **fields)["Web searches"] == usd(fee)


def test_a_hold_limits_an_estimate_but_not_its_tool_calls(site):
    tenant = site.tenant("1")
    sent = hold(tenant, provider="openai", model="gpt-4o", max_input_tokens=1000)
    site.api.post("/v1/holds", sent)
    more = {"event_id": sent["event_id"], "prompt_bytes": 10**6, "tools": {"file_search": 4}}

    assert report(site, tenant, "openai", "gpt-4o", **more).json()["charge"] == "0.0125"
    assert site.faults(tenant) == []


def test_us_only_inference_adds_a_tenth_to_every_token_and_the_export_agrees(site, lines):
    usage = shapes.ANTHROPIC | {
        "inference_geo": "us",
        "cache_creation": {"ephemeral_1h_input_tokens": 1000},
        "server_tool_use": {"web_search_requests": 1},
    }
    assert lines(*SONNET, usage=usage) == {
        "Input tokens, US only": usd("0.0033"),
        "Cache reads, US only": usd("0.00264"),
        "One-hour cache writes, US only": usd("0.0066"),
        "Output tokens, US only": usd("0.0165"),
        "Web searches": usd("0.01"),
    }
    tenant = site.tenant(postpaid=True)
    report(site, tenant, *SONNET, usage=usage)
    export = site.browser("owner", tenant).get(f"/t/{tenant.id}/usage.csv")
    [row] = csv.DictReader(io.StringIO(export.content.decode("utf-8-sig")))
    tokens = sum(
        Decimal(row[f"{kind}_tokens"]) * Decimal(row[f"{kind}_price_per_million"])
        for kind in ("input", "cache_read", "cache_write", "output")
    )
    assert tokens / 10**6 + Decimal(row["other_charges"]) == Decimal("0.03904")


@pytest.mark.parametrize(
    ("provider", "reported", "charge"),
    [
        ("xai", {"cost_in_usd_ticks": 123_450_000, "num_sources_used": 3}, "0.012345"),
        ("xai", {"cost_in_usd_ticks": "123450000", "new_cache_tokens": 3}, "0.012345"),
        ("perplexity", {"cost": {"request_cost": 0.006, "total_cost": 0.0071}}, "0.0071"),
    ],
)
def test_a_cost_that_the_provider_reports_is_the_cost(site, tenant, provider, reported, charge):
    usage = {"prompt_tokens": 1000, "completion_tokens": 10} | reported
    reply = report(site, tenant, provider, unique("model"), usage=usage, tools={"web_search": 2})
    assert reply.json()["charge"] == charge


def test_fast_and_priority_are_one_tier_at_openai_only(site, tenant):
    def charge(provider, model, tier):
        reply = report(site, tenant, provider, model, tokens={"input": 1000}, service_tier=tier)
        return usd(reply.json()["charge"])

    only_fast = "openai", "gpt-6-astra-healthcare"
    assert (
        charge(*only_fast, "priority")
        == charge(*only_fast, "fast")
        == 2 * charge(*only_fast, "auto")
    )
    opus = "anthropic", "claude-opus-4-8"
    assert charge(*opus, "priority") == charge(*opus, "auto") < charge(*opus, "fast")


def test_langchain_names_the_tier_in_its_details(lines):
    usage = {"input_tokens": 100_000, "input_token_details": {"priority": 100_000}}
    assert lines("openai", "gpt-5", usage=usage) == {"Input tokens": usd("0.25")}
