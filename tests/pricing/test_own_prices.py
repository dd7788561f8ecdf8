"""The operator's price for a model that the catalogue lists, and upgrades of the catalogue."""

import copy
from dataclasses import replace
from decimal import Decimal

import pytest
from genai_prices import data

from engine.errors import Invalid
from engine.pricing import catalogue, changes
from engine.usage.counts import LABELS
from portal.api.schemas import PerMillion
from tests.harness import turn, usd

HALF = {"input": "1.5", "output": "10"}


@pytest.fixture
def charge(site, tenant):
    def of(provider, model, site=site, tenant=tenant, **fields):
        sent = turn(tenant, provider=provider, model=model, tokens=None) | fields
        return site.billing.debit([sent])[0].receipt.charge

    return of


def add(site, provider, model, rates, **options):
    with site.staff() as tx:
        start = changes.add_price(tx, provider, model, rates, **options)
    changes.wait_until_in_force(start)


def test_rates_left_out_keep_their_proportion_to_input_and_fees_stay(new_site, charge):
    site = new_site()
    mine = {"site": site, "tenant": site.tenant(postpaid=True)}
    sonnet, gpt = ("anthropic", "claude-sonnet-4-6"), ("openai", "gpt-5.4")
    add(site, *sonnet, HALF)
    hour = {"cache_creation": {"ephemeral_1h_input_tokens": 10**6}}

    assert charge(*sonnet, **mine, tokens={"cache_read": 10**6}) == usd("0.15")
    assert charge(*sonnet, **mine, tokens={"cache_write": 10**6}) == usd("1.875")
    assert charge(*sonnet, **mine, usage=hour) == usd("3")
    assert charge(*sonnet, **mine, tokens={"output": 10**6}, tools={"web_search": 3}) == usd(
        "10.03"
    )
    assert charge(*sonnet, **mine, tokens={"output": 10**6}, service_tier="batch") == usd("5")

    add(site, *gpt, HALF | {"cache_read": "1", "web_searches": "0"})
    assert charge(*gpt, **mine, tokens={"cache_read": 10**5}, tools={"web_search": 3}) == usd("0.1")
    assert charge(*gpt, **mine, tokens={"input": 10**6}) == usd("3")
    add(site, *gpt, HALF, flat=True)
    assert charge(*gpt, **mine, tokens={"input": 10**6}, service_tier="flex") == usd("1.5")
    assert site.faults() == []


def test_the_catalogues_fees_are_converted_into_an_own_price(new_site, charge):
    site = new_site(currency="JPY")
    with site.staff() as tx:
        changes.add_exchange_rate(tx, "150")
    add(site, "openai", "gpt-5", {"input": "100", "output": "800"})
    mine = {"site": site, "tenant": site.tenant(postpaid=True), "tokens": {"cache_read": 10**6}}

    assert charge("openai", "gpt-5", **mine, tools={"web_search": 2}) == usd("13")
    assert site.faults() == []


def test_an_own_price_can_be_for_a_measure_alone(site, charge):
    add(site, "own", "listener", {"audio_seconds": "100"})
    assert charge("own", "listener", usage={"seconds": 90}) == usd("0.009")
    for rates in (
        {"input": "1"},
        {"web_searches": "1"},
        {"pages": "0"},
        {"input": "0", "output": "1"},
    ):
        with pytest.raises(Invalid, match=r"per_million\.(input|output)"):
            add(site, "own", "listener", rates)


def test_the_api_takes_a_rate_for_everything_that_is_counted():
    assert set(PerMillion.__struct_fields__) == set(LABELS)


def test_an_upgrade_adds_rates_and_models_and_changes_none(site):
    newer = copy.deepcopy([provider for provider in data.providers if provider.id == "openai"])
    models = {model.id: model for model in newer[0].models}
    models["gpt-4o-mini"].prices.input_mtok = Decimal(7)
    models["gpt-4o"].prices.input_audio_mtok = Decimal(7)
    entries = list(catalogue.entries(newer))
    entries.append(replace(entries[0], model="new", names=["new"]))

    with site.staff() as tx:
        found = changes.sync_catalogue(tx, entries, apply=False, only_additions=True)

    assert {change.entry.model for change in found} == {"gpt-4o", "new"}
