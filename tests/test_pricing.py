"""Providers' usage, the price book, and the charges that come of them."""

import copy
import json
import math
import random
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import genai_prices
import pytest
from genai_prices import data
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from engine.errors import Invalid, UnknownModel
from engine.history import explanation, usage
from engine.periods import utcnow
from engine.pricing import catalogue, changes, charges, tiers
from engine.pricing.book import Edition
from engine.pricing.counts import PART_OF, Counts
from engine.pricing.provider_usage import read_usage
from engine.work import HoldRequest, Report
from tests.harness import SHARED, hold, turn, unique, usd

CASES = SHARED / "data" / "usage-cases.jsonl"
MONDAY = datetime(2026, 12, 7, tzinfo=UTC)


@pytest.fixture(scope="module")
def tenant(site):
    return site.tenant(postpaid=True)


@pytest.fixture
def book(site):
    with site.runtime.ingest.transaction() as tx:
        yield tx, Edition(tx, 0)


def report(site, tenant, provider, model, **fields):
    names = {"tenant": tenant.id, "event_id": unique("turn"), "provider": provider, "model": model}
    return site.api.post("/v1/turns", names | fields)


def priced(book, provider, model, counts, at, tier=None):
    sent = Report("t", "e", model, at, None, None, None, provider, counts, tier)
    return charges.price(*book, sent, None, at)


def lines_of(site, tenant, receipt):
    with site.staff() as tx:
        row = usage.get(tx, tenant.tenant, receipt["usage_id"])
        lines = explanation.explain(tx, row).lines
    assert sum(line.amount for line in lines) == row.charge == usd(receipt["charge"])
    return {line.label: line.amount for line in lines}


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
            counts, _ = read_usage(Raw(json.dumps(given_usage).encode()), "openai")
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


@pytest.mark.parametrize(
    ("provider", "model", "known"),
    [
        ("OpenAI", "GPT-4o", True),
        ("openai", "gpt-4o-2024-08-06", True),
        ("openai", "gpt-5-20991231", True),
        ("google", "models/gemini-2.5-flash", True),
        ("google", "claude-sonnet-4-5@20250929", True),
        ("aws", "us.amazon.nova-pro-v1:0", True),
        ("openai", "gpt-5-fake", False),
        ("anthropic", "claude-haiku-4-5-fake", False),
        ("google", "gemini-2.5-pro-anything", False),
        ("google", "my-claude-haiku-4-5-clone", False),
        ("google", "gemma-3-27b-it", False),
        ("anthropic", "gpt-4o", False),
        ("nobody", "gpt-4o", False),
    ],
)
def test_a_model_matches_only_by_name_alias_or_date(site, tenant, provider, model, known):
    for fields in ({"tokens": {"input": 1000}}, {}):
        reply = report(site, tenant, provider, model, **fields)
        assert (reply.status_code, reply.json().get("code")) == (
            (201, None) if known else (422, "unknown_model")
        )


def random_counts(chance, bound):
    """Counts, and the same counts as genai-prices takes them: each inclusive of its parts."""
    counts = Counts(
        *(chance.randrange(bound) for _ in range(4)), parts={"web_searches": chance.randrange(3)}
    )
    for part, whole in PART_OF.items():
        counts.parts[part] = chance.randrange(getattr(counts, whole) // 6 + 1)
    theirs = {f"{kind}_tokens": count for kind, count in counts.parts.items() if kind in PART_OF}
    theirs["input_audio_tokens"] += theirs["cache_audio_read_tokens"]
    theirs["input_image_tokens"] += theirs["cache_image_read_tokens"]
    return counts, genai_prices.Usage(
        input_tokens=counts.input + counts.cache_read + counts.cache_write,
        cache_read_tokens=counts.cache_read,
        cache_write_tokens=counts.cache_write,
        output_tokens=counts.output,
        web_searches=counts.parts["web_searches"],
        **theirs,
    )


def test_our_cost_is_the_catalogues_for_every_priced_model(book):
    chance, compared, models = random.Random(3), 0, 0
    contexts = {
        "standard": None,
        "batch": {"processing": "batch"},
        "fast": {"service_tier": "fast", "speed": "fast"},
    } | {tier: {"service_tier": tier} for tier in ("flex", "priority", "ultrafast")}
    for provider in data.providers:
        for model in provider.models:
            before = compared
            for tier in [*contexts] * 3 if model.price_variants else ["standard"] * 4:
                # Weekdays only: the library charges DeepSeek's peak rates at weekends too.
                at = MONDAY + timedelta(
                    weeks=chance.randint(-40, 20), minutes=chance.randrange(5 * 1440)
                )
                counts, theirs = random_counts(chance, chance.choice([2000, 150_000]))
                if not model.get_prices(at, contexts[tier]).input_mtok:
                    continue
                exact = model.calc_price(
                    theirs, provider, genai_request_timestamp=at, price_context=contexts[tier]
                ).total_price.scaleb(9)
                cost = priced(book, provider.id, model.id, counts, at, tier).cost
                # Rates are kept to twelve places, which drops the catalogue's float residue.
                residue = Decimal("0.001")
                assert cost in (
                    math.ceil(exact - residue),
                    math.ceil(exact + residue),
                ) or cost == math.ceil(exact), (provider.id, model.id, tier, at)
                compared += 1
            if compared > before:
                models += 1
            elif not model.get_prices(MONDAY).input_mtok and not isinstance(model.prices, list):
                with pytest.raises(UnknownModel):
                    priced(book, provider.id, model.id, Counts(1), MONDAY)
    print(f"{compared} turns over {models} models")
    assert models > 2000


def test_deepseeks_peak_rates_apply_on_weekdays_only(book):
    def cost(at):
        return priced(book, "deepseek", "deepseek-v4-flash", Counts(1_000_000), at).cost

    peak = MONDAY + timedelta(hours=2)
    assert [cost(MONDAY), cost(peak), cost(peak + timedelta(days=5))] == [
        usd("0.15"),
        usd("0.30"),
        usd("0.15"),
    ]


def test_no_counts_within_a_holds_bounds_cost_more_than_the_hold(book):
    entries = list(catalogue.entries())
    intricate = [entry for entry in entries if len(entry.cards) > 1 or entry.cards[0].others]

    @settings(max_examples=1500)
    @given(
        st.sampled_from(intricate) | st.sampled_from(entries),
        st.sampled_from([tiers.STANDARD, *tiers.PRICED]),
        st.integers(0, 600_000),
        st.integers(0, 100_000),
        st.integers(1, 86_400),
        st.randoms(use_true_random=False),
    )
    def check(entry, tier, max_input, max_output, ttl, chance):
        now = MONDAY + timedelta(minutes=chance.randint(-150_000, 100_000))
        request = HoldRequest(
            "t", "e", entry.provider, entry.model, max_input, max_output, ttl, tier
        )
        held = charges.worst_case(*book, request, now, now + timedelta(seconds=ttl))
        for _ in range(6):
            counts = Counts(parts={})
            for kinds, bound in [
                (("input", "cache_read", "cache_write"), max_input),
                (("output",), max_output),
            ]:
                whole, count = (
                    chance.choice(kinds),
                    chance.choice([bound, chance.randint(0, bound)]),
                )
                setattr(counts, whole, count)
                part = chance.choice([None, *(p for p in PART_OF if PART_OF[p] == whole)])
                counts.parts |= {part: count} if part else {}
            at = now + timedelta(seconds=chance.choice([0, ttl, chance.randint(0, ttl)]))
            assert priced(book, entry.provider, entry.model, counts, at, tier).charge <= held

    check()


def set_price(site, model, rate, provider="own", **more):
    price = {"provider": provider, "model": model, "per_million": {"input": rate, "output": rate}}
    return site.api.post("/v1/prices", price | more)


def test_prices_are_dated_and_only_a_models_first_covers_earlier_turns(site, tenant):
    model, now = unique("model"), utcnow()

    def charge(at=None):
        when = {"occurred_at": at.isoformat()} if at else {}
        return report(site, tenant, "own", model, tokens={"cache_read": 1_000_000}, **when).json()[
            "charge"
        ]

    assert report(site, tenant, "own", model).status_code == 422
    set_price(site, model, "1")
    assert charge(now - timedelta(days=300)) == charge() == "1.00"
    backdated = set_price(site, model, "9", effective_from=(now - timedelta(hours=1)).isoformat())
    assert (backdated.status_code, backdated.json()["field"]) == (422, "effective_from")

    set_price(site, model, "2")
    set_price(site, model, "3", effective_from=(now + timedelta(minutes=3)).isoformat())
    assert [charge(now), charge(), charge(now + timedelta(minutes=4))] == ["1.00", "2.00", "3.00"]
    # Another process sees it too, and a hold allows for the rise that is to come.
    assert site.billing.hold(hold(tenant, "1", provider="own", model=model)).amount == usd("3")


def test_the_operators_price_wins_over_a_synced_catalogue_from_its_own_time(new_site):
    site = new_site()
    tenant, before = site.tenant(postpaid=True), utcnow()

    def charge(model, at):
        sent = turn(tenant, "1", provider="openai", model=model, occurred_at=at)
        return site.billing.debit([sent])[0].receipt.charge

    newer = copy.deepcopy([provider for provider in data.providers if provider.id == "openai"])
    for model in newer[0].models:
        if model.id in ("gpt-4o", "gpt-4o-mini"):
            model.prices.input_mtok = Decimal(7)
    with site.staff() as tx:
        changes.add_price(tx, "openai", "gpt-4o", {"input": "1", "output": "1"})
        preview = changes.sync_catalogue(tx, catalogue.entries(newer), apply=False)
        assert changes.sync_catalogue(tx, catalogue.entries(newer), apply=True) == preview
        assert changes.sync_catalogue(tx, catalogue.entries(newer), apply=True) == []
    later = utcnow() + timedelta(minutes=1)

    assert {change.entry.model: change.overridden for change in preview} == {
        "gpt-4o": True,
        "gpt-4o-mini": False,
    }
    assert [charge("gpt-4o-mini", before), charge("gpt-4o-mini", later)] == [usd("0.15"), usd("7")]
    assert [charge("gpt-4o-2024-08-06", before), charge("gpt-4o-2024-08-06", later)] == [
        usd("2.5"),
        usd("1"),
    ]
    assert charge("gpt-4o-2024-05-13", later) == usd("5")
    shown = site.cli("prices", "sync", "--dry-run").stdout
    assert "openai gpt-4o-mini: $7 in, $0.6 out -> $0.15 in, $0.6 out" in shown


def test_another_currency_needs_a_dated_rate_for_the_catalogue(new_site):
    site = new_site(currency="JPY", markup="1.25").serve("--no-worker")
    tenant = site.tenant("5000")
    sent = turn(tenant, "1", provider="openai", model="gpt-4o")
    assert "exchange rate" in site.api.post("/v1/turns", sent).json()["detail"]

    assert site.cli("prices", "exchange-rate", "150").returncode == 0

    receipt = site.api.post("/v1/turns", sent).json()
    assert lines_of(site, tenant, receipt) == {"Input tokens": usd("468.75")}
    assert site.api.post("/v1/turns", turn(tenant, "1")).json()["charge"] == "1.25"
    assert site.api.post(f"/v1/tenants/{tenant.id}/topups", {"amount": "100.50"}).status_code == 422
    [intent] = site.stripe.get("/v1/payment_intents").json()["data"]
    assert (intent["amount"], intent["currency"]) == (5000, "jpy")
    assert "¥4,530" in site.browser("owner", tenant).get(f"/t/{tenant.id}/").text
    assert site.faults() == []


def test_cost_and_charge_round_up_and_a_new_markup_leaves_old_rows_valid(new_site):
    site = new_site(markup="1.25")
    tenant = site.tenant(postpaid=True)
    with site.staff() as tx:
        changes.add_price(tx, "own", "tiny", {"input": "0.0001", "output": "0"})

    def charge(**tokens):
        return site.billing.debit([turn(tenant, provider="own", model="tiny", tokens=tokens)])[
            0
        ].receipt.charge

    assert [charge(input=1), charge(input=41), charge(output=5)] == [2, 7, usd("0.001")]
    assert site.cli("pin", "--markup", "2", "--minimum-charge", "0.005").returncode == 0
    assert [charge(input=41), charge(output=5)] == [10, usd("0.005")]
    assert site.faults() == []
