"""The price book: matching, rates, dates, currencies and the markup."""

import copy
import math
import random
from datetime import timedelta
from decimal import Decimal

import genai_prices
import pytest
from genai_prices import data
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.core.periods import utcnow
from engine.errors import UnknownModel
from engine.metering import charges
from engine.metering.requests import HoldRequest
from engine.pricing import catalogue, changes
from engine.usage import tiers
from engine.usage.counts import PART_OF, Counts
from tests.harness import hold, turn, unique, usd
from tests.pricing.helpers import MONDAY, lines_of, priced, report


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
        *(chance.randrange(bound) for _ in range(4)), parts={"web_searches": chance.randrange(2)}
    )
    # The library has no twelve-hour writes.
    for part, whole in (each for each in PART_OF.items() if each[0] != "cache_write_12h"):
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
                only_fast = tier == "priority" and model.id.endswith("-healthcare")
                context = contexts["fast" if only_fast else tier]
                exact = model.calc_price(
                    theirs, provider, genai_request_timestamp=at, price_context=context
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
    entries = [entry for entry in catalogue.entries() if entry.terms[-1].input]
    intricate = [entry for entry in entries if len(entry.terms) > 1 or entry.terms[0].others]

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
        card = book[1].cards["default"]
        held = charges.worst_case(*book, card, request, now, now + timedelta(seconds=ttl))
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
                counts.parts |= {part: count} if part and count else {}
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
