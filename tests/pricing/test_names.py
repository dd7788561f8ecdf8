"""Providers and models as libraries spell them, and names that follow another's price."""

import json
from datetime import timedelta

import pytest
from genai_prices import data

from engine.core.periods import utcnow
from engine.pricing import names
from tests.harness import hold, unique, usd
from tests.pricing.helpers import MONDAY, report

SONNET = "anthropic.claude-sonnet-4-5-20250929-v1:0"
REGIONAL, GLOBAL = ("aws", f"regional.{SONNET}"), ("aws", f"global.{SONNET}")
GPT, FLASH = ("openai", "gpt-4o"), ("google", "gemini-2.5-flash")


@pytest.fixture
def charge(site, tenant):
    def of(provider, model, **more):
        reply = report(site, tenant, provider, model, tokens={"input": 100_000}, **more).json()
        return reply.get("charge", reply.get("detail"))

    return of


def same_as(site, provider, model, other, **more):
    target = {"provider": other[0], "model": other[1]}
    price = {"provider": provider, "model": model, "same_as": target}
    return site.api.post("/v1/prices", price | more)


def set_price(site, provider, model, rate, **more):
    price = {"provider": provider, "model": model, "per_million": {"input": rate, "output": rate}}
    assert site.api.post("/v1/prices", price | more).status_code == 201


@pytest.mark.parametrize(
    ("provider", "model", "canonical"),
    [
        *(
            (provider, "gemini-2.5-flash", FLASH)
            for provider in (
                *("gemini", "vertex_ai", "google_genai", "google-gla", "google_vertexai"),
                *("google.generative-ai", "google.vertex.chat", "gcp.vertex_ai", "gcp.gemini"),
            )
        ),
        ("gemini", "gemini/gemini-2.5-flash", FLASH),
        ("vertex_ai", "projects/p/locations/global/publishers/google/models/gemini-2.5-flash", FLASH),
        ("openai.responses", "GPT-4o", GPT),
        ("openai", "openai/gpt-4o-2024-08-06", GPT),
        ("openai", "openai:gpt-4o", GPT),
        ("gateway", "openai/gpt-4o", GPT),
        ("azure", "gpt-4o", GPT),
        ("azure.chat", "azure/gpt-4o-2024-08-06", GPT),
        ("azure", "o3-mini", ("azure", "o3-mini")),
        ("azure_ai", "claude-sonnet-4-6", ("anthropic", "claude-sonnet-4-6")),
        ("anthropic.messages", "anthropic/claude-sonnet-4-6", ("anthropic", "claude-sonnet-4-6")),
        ("openai", "ft:gpt-4o-2024-08-06:org::id", ("openai", "ft:gpt-4o")),
        ("openai", "ft:gpt-4o-mini-2024-07-18:org:name:id:ckpt-step-9", ("openai", "ft:gpt-4o-mini")),
        ("openai", "ft:gpt-3.5-turbo-0125:org::id", ("openai", "ft:gpt-3.5-turbo-")),
        ("xai", "xai/grok-4.3", ("x-ai", "grok-4.3")),
        ("openrouter", "openrouter/openai/gpt-4o", ("openrouter", "openai/gpt-4o")),
        ("bedrock", f"bedrock/converse/us.{SONNET}", REGIONAL),
        ("amazon_bedrock", f"arn:aws:bedrock:us-east-1::foundation-model/{SONNET}", REGIONAL),
        ("aws.bedrock", f"arn:aws:bedrock:us-east-1:123:inference-profile/global.{SONNET}", GLOBAL),
    ],
)  # fmt: skip
def test_a_librarys_spelling_is_the_model_that_it_means(book, charge, provider, model, canonical):
    tx, edition = book
    assert edition.canonical(tx, provider, model, MONDAY) == canonical
    assert usd(charge(provider, model)) == usd(charge(*canonical))


@pytest.mark.parametrize(
    ("provider", "model", "suggests"),
    [
        ("openai", "gpt4o", "gpt-4o"),
        ("openai", "openai/gpt-5-fake", "gpt-5"),
        ("openai", "anthropic/claude-sonnet-4-6", ""),
        ("openai", "ft:gpt-5:org::id", ""),
        ("anthropic", "claude-sonet-4-6", "claude-sonnet-4-6"),
        ("azure", "gpt-4o-prod", "gpt-4o"),
        ("bedrock", "arn:aws:bedrock:us-east-1:123:application-inference-profile/abc", ""),
        ("antropic", "claude-sonnet-4-6", "providers: anthropic"),
    ],
)
def test_an_invented_name_is_unknown_and_the_nearest_are_suggested(
    charge, provider, model, suggests
):
    said = charge(provider, model)
    assert said.startswith(f"there is no price for the model {model} from {provider}")
    assert suggests in said.partition(f" from {provider}")[2]


def test_makers_lists_are_used_where_the_catalogue_says():
    says = {
        p.id: tuple(p.fallback_model_providers)
        for p in data.providers
        if p.fallback_model_providers
    }
    assert says == names.MAKERS


def test_an_own_price_applies_under_every_spelling_but_vertex_can_be_priced_apart(site, charge):
    model = unique("model")
    set_price(site, "gemini", model, "1")
    assert charge("google-gla", f"gemini/{model}") == charge("vertex_ai", model) == "0.10"

    set_price(site, "vertex_ai", model, "2")
    assert [charge("google", model), charge("google-vertex", model)] == ["0.10", "0.20"]


def test_a_turn_sent_again_under_another_spelling_of_its_provider_is_a_duplicate(site, tenant):
    again = {"event_id": unique("turn"), "tokens": {"input": 5}}
    replies = [report(site, tenant, name, FLASH[1], **again) for name in ("gemini", "google")]
    assert [reply.status_code for reply in replies] == [201, 200]


def test_an_alias_follows_its_models_changes_until_it_has_a_price_of_its_own(site, tenant, charge):
    model, alias, now = unique("model"), unique("deployment"), utcnow()
    set_price(site, "own", model, "1")
    reply = same_as(site, "Azure", alias, ("own", model.upper()))
    assert (reply.status_code, reply.json()["same_as"]["provider"]) == (201, "own")
    assert charge("azure", alias, occurred_at=(now - timedelta(days=9)).isoformat()) == "0.10"

    set_price(site, "own", model, "2")
    set_price(site, "own", model, "3", effective_from=(now + timedelta(minutes=3)).isoformat())
    assert charge("azure", alias) == "0.20"
    assert site.billing.hold(hold(tenant, "1", provider="azure", model=alias)).amount == usd("3")

    set_price(site, "azure", alias, "5")
    assert charge("azure", alias) == "0.50"
    assert site.faults(tenant) == []


def test_an_alias_needs_a_priced_model_that_does_not_lead_back_to_it(site, charge):
    first, second = unique("alias"), unique("alias")
    problem = same_as(site, "own", first, ("openai", "gpt4o")).json()
    assert (problem["code"], problem["field"]) == ("unknown_model", "same_as")
    assert "gpt-4o" in problem["detail"]

    assert same_as(site, "own", first, GPT).ok
    assert same_as(site, "own", second, ("own", first)).ok
    assert "circle" in same_as(site, "own", first, ("own", second)).json()["detail"]
    assert "circle" in same_as(site, *GPT, ("openai", "gpt-4o-2024-08-06")).json()["detail"]
    assert charge("own", second) == charge(*GPT) == "0.25"

    rates = {"input": "1", "output": "1"}
    assert same_as(site, "own", first, GPT, per_million=rates).status_code == 422
    assert site.api.post("/v1/prices", {"provider": "own", "model": first}).status_code == 422


def test_the_command_and_the_page_add_prices_and_aliases(site, charge):
    priced, typed, posted = unique("model"), unique("alias"), unique("alias")
    assert site.cli("prices", "set", "own", priced, "input=4", "output=8").returncode == 0
    assert site.cli("prices", "set", "azure", typed, "--same-as", "own", priced).returncode == 0
    assert "inptu is not one of" in site.cli("prices", "set", "own", priced, "inptu=4").stderr
    operator = site.browser("operator")
    form = {"alias_provider": "azure", "alias": posted, "same_as_provider": "openai"}

    assert "gpt-4o" in operator.submit("/staff/prices/same-as", **form, same_as_model="gpt4o").text
    operator.submit("/staff/prices/same-as", **form, same_as_model=" GPT-4o ")

    assert [charge("azure", typed), charge("azure", posted)] == ["0.40", "0.25"]
    assert "Same as" in operator.get(f"/staff/prices?q={posted}").text


def test_a_held_deployments_price_outranks_the_list_price_of_the_model_that_answered(site):
    tenant, deployment = site.tenant("5"), unique("deployment")
    set_price(site, "azure", deployment, "1")

    def charge(held):
        sent = hold(tenant, provider="azure", model=held)
        site.api.post("/v1/holds", sent)
        more = {"event_id": sent["event_id"], "tokens": {"input": 100_000}}
        return report(site, tenant, "azure", "gpt-4o-2024-08-06", **more).json()["charge"]

    assert [charge(deployment), charge("o3-mini")] == ["0.10", "0.25"]


def test_an_unpaid_turn_of_the_first_release_keeps_the_price_of_its_hold(site):
    tenant, event_id, at = site.tenant(), unique("turn"), utcnow().isoformat()
    counts = {"input": 100_000, "cache_read": 0, "cache_write": 0, "output": 0, "parts": None}
    kept = {
        "report": {"tenant": tenant.id, "event_id": event_id, "item": "gpt-4o", "occurred_at": at}
        | {"user": None, "tags": None, "provider": "azure", "counts": counts},
        "hold": {"amount": 1, "provider": "azure", "model": "o3-mini", "tier": "standard"}
        | {"max_input_tokens": 1, "user": None},
    }
    site.sql(
        "INSERT INTO unpaid_turns VALUES (%s, %s, %s, 1, now(), %s)",
        [tenant.key, event_id, usd("0.11"), json.dumps(kept)],
    )
    site.top_up(tenant, "1")
    assert site.balance(tenant) == usd("0.89")
