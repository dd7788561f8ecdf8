"""Each tenant is charged on its card's terms of the time, and PostgreSQL holds it to them."""

import csv
import json

import psycopg
import pytest

from engine import upkeep
from tests.harness import CITUS_URL, Site, event, hold, turn, usd


def pin(site, *options):
    result = site.cli("pin", *options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def move(site, tenant, card):
    return site.api.request("PATCH", f"/v1/tenants/{tenant.id}", {"rate_card": card})


def charges(site, *reports):
    return [outcome.receipt.charge for outcome in site.billing.debit(reports)]


@pytest.fixture(scope="module")
def shop(postgres, tmp_path_factory):
    """`enterprise` is 15% off the default markup of 2, with one model and one meter apart."""
    site = Site(postgres, tmp_path_factory.mktemp("cards"), markup="2").serve("--no-worker")
    card = "--rate-card", " Enterprise "
    pin(site, *card, "--markup", "1.7")
    pin(site, *card, "--markup", "1.1", "--provider", "OpenAI", "--model", "gpt-4o-2024-08-06")
    pin(site, *card, "--meter", "Page", "--unit-price", "0.008")
    yield site
    site.close()


def gpt(tenant, model="gpt-4o", **more):
    """It costs 0.25."""
    return turn(tenant, provider="openai", model=model, **more)


def test_turns_holds_estimates_and_meters_follow_the_card_of_their_time(shop):
    tenant, other = shop.tenant("50"), shop.tenant("50")
    assert charges(shop, turn(tenant), gpt(tenant), event(tenant, 10)) == [
        usd(amount) for amount in ("0.20", "0.50", "0.10")
    ]

    assert move(shop, tenant, "ENTERPRISE").json()["rate_card"] == "enterprise"

    assert charges(
        shop,
        turn(tenant),
        turn(other),
        gpt(tenant),
        gpt(tenant, "GPT-4o-2024-08-06"),
        gpt(tenant, tokens=None, prompt_bytes=400_000),
        gpt(tenant, tokens=None, usage={"prompt_tokens": 1, "cost_in_usd_ticks": 10**10}),
        event(tenant, 10),
    ) == [usd(amount) for amount in ("0.17", "0.20", "0.275", "0.275", "0.275", "1.10", "0.08")]
    held = [hold(tenant), hold(tenant, provider="openai", model="gpt-4o")]
    assert [shop.billing.hold(request).amount for request in held] == [usd("0.17"), usd("0.275")]
    assert shop.faults() == []
    exported = shop.browser("owner", tenant).get(f"/t/{tenant.id}/usage.csv").text
    prices = {row["input_price_per_million"] for row in csv.DictReader(exported.splitlines())}
    assert prices == {"2", "5", "1.7", "2.75", ""}


def test_a_customer_sees_its_own_sale_prices_and_nobody_elses_deployments(shop):
    tenant = shop.tenant("5")
    move(shop, tenant, "enterprise")
    shop.billing.debit([gpt(tenant, "gpt-4o-2024-08-06")])
    viewer, path = shop.browser("viewer", tenant), f"/t/{tenant.id}/prices"

    page = viewer.get(path).text

    assert all(text in page for text in ("gpt-4o", "$2.75", "$11.00", "$0.008"))
    assert not any(text in page for text in ("penny", "$2.50", "1.1<", "enterprise"))
    assert "$0.255" in viewer.get(path, params={"q": "GPT-4o-mini"}).text
    assert ["$1.70" in viewer.get(path, params={"q": q}).text for q in ("test pe", "penny")] == [
        False,
        True,
    ]


def test_a_tenant_is_made_on_a_pinned_card_or_not_at_all(shop):
    new = {"id": "big-co", "name": "Big Co", "rate_card": "enterprise"}
    replies = [shop.api.post("/v1/tenants", new | {"rate_card": c}) for c in ("gold", "enterprise")]
    assert [reply.status_code for reply in replies] == [422, 201]
    assert "default, enterprise" in replies[0].json()["detail"]
    assert shop.api.post("/v1/tenants", new).status_code == 200
    assert shop.api.post("/v1/tenants", new | {"rate_card": "default"}).status_code == 409


def test_an_unpaid_turn_keeps_the_terms_under_which_it_was_reported(shop):
    tenant = shop.tenant("1")
    pin(shop, "--rate-card", "trial", "--markup", "1.05")
    move(shop, tenant, "trial")
    shop.billing.hold(hold(tenant, "0.50", "dear"))
    assert shop.billing.debit([turn(tenant, "2", "dear")])[0].required == usd("2.10")
    pin(shop, "--rate-card", "trial", "--markup", "3")
    move(shop, tenant, "default")

    shop.top_up(tenant, "10")

    assert (shop.balance(tenant), shop.wallet(tenant).unpaid) == (usd("8.90"), 0)
    assert shop.faults(tenant) == []


def test_an_unreadable_unpaid_turn_is_set_aside_and_stops_no_credit(shop):
    tenant = shop.tenant("1")
    for name in ("garbled", "sound"):
        shop.billing.hold(hold(tenant, "0.10", name))
    shop.billing.debit([turn(tenant, "2", "garbled"), turn(tenant, "1", "sound")])
    shop.sql("UPDATE unpaid_turns SET report = '{' WHERE event_id = 'garbled'")

    shop.top_up(tenant, "10")
    upkeep.collect_unpaid(shop.runtime.payments_billing)

    assert shop.balance(tenant) == usd("9")
    assert "garbled" in shop.browser("operator").get("/staff/").text
    assert charges(shop, turn(tenant, "2", "garbled")) == [usd("4")]


@pytest.mark.parametrize("role", ["ingest", "payments"])
def test_postgresql_refuses_terms_that_are_not_pinned_for_that_tenant_and_model(shop, role):
    plain, special, owing = shop.tenant("5"), shop.tenant("5"), shop.tenant("1")
    move(shop, special, "enterprise")
    shop.billing.debit([gpt(special), turn(special)])
    shop.billing.hold(hold(owing, "0.10", "forged"))
    shop.billing.debit([turn(owing, "2", "forged")])
    [(gpt_rates,), (penny_rates,)] = shop.sql(
        "SELECT rate_id FROM usage_events WHERE tenant = %s ORDER BY id", [special.key]
    )
    [(reported_at,)] = shop.sql(
        "SELECT reported_at FROM unpaid_turns WHERE tenant = %s", [owing.key]
    )

    def accepted(tenant, **terms):
        row = {"tenant": tenant.key, "id": 99, "entry_id": 99, "event_id": "forged", "item": "x"}
        row |= {"occurred_at": "now", "day": "today", "estimated": False, "late": False}
        route = [tenant.key if CITUS_URL else None, [tenant.key]]
        with psycopg.connect(shop.urls[role]) as connection:
            try:
                rows = json.dumps([row | terms], default=str)
                connection.execute("SELECT insert_usage(%s::int, %s::int[], %s)", [*route, rows])
                connection.execute("SELECT post_usage(%s::int, %s::int[])", route)
            except psycopg.errors.CheckViolation:
                return False
            finally:
                connection.rollback()
        return True

    def at(markup, rates):
        return {"cost": 100, "markup": markup / 100, "charge": markup, "rate_id": rates}

    def markups(tenant, rates):
        return [markup for markup in (110, 150, 170, 200) if accepted(tenant, **at(markup, rates))]

    assert (markups(plain, gpt_rates), markups(plain, penny_rates)) == ([200], [200])
    assert (markups(special, gpt_rates), markups(special, penny_rates)) == ([110], [170])
    pages = {"item": "page", "meter_id": 1, "units": 1}
    assert accepted(special, **pages, unit_price="0.008", charge=8_000_000)
    assert not accepted(special, **pages, unit_price="0.01", charge=10_000_000)
    assert not accepted(owing, **at(200, penny_rates), reported_at=reported_at), "a debt, cheaply"


def test_verify_finds_a_row_on_another_cards_terms(new_site):
    site = new_site()
    tenant = site.tenant(postpaid=True)
    pin(site, "--rate-card", "dear", "--markup", "3")
    site.sql("UPDATE wallets SET rate_card = 'dear' WHERE tenant = %s", [tenant.key])
    site.billing.debit([turn(tenant)])
    assert "was not pinned at its time" in site.faults(tenant)[0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--rate-card gold", "must be a pinned card"),
        ("--rate-card a/b --markup 1", "letters, digits"),
        ("--markup 0", "above 0"),
        ("--markup 1 --model gpt-4o", "give --provider and --model"),
        ("--markup 1 --provider openai --model gpt-4p", "no price for the model"),
        ("--meter nothing --unit-price 1", "no meter named"),
        ("--meter page", "with --unit-price"),
    ],
)
def test_a_mistaken_pin_names_its_cause(shop, options, cause):
    assert cause in shop.cli("pin", *options.split()).stderr


def test_pinning_again_changes_nothing_and_a_term_can_be_removed(shop):
    card, meter = ("--rate-card", "again"), ("--meter", "page")
    said = [pin(shop, *card, *meter, "--unit-price", "0.5") for _ in range(2)]
    assert (
        said == ["Pinned on again: markup 2, minimum charge 0.001, unit price of page 0.5.\n"] * 2
    )
    assert "page" not in pin(shop, *card, *meter, "--remove")
    assert shop.sql("SELECT count(*) FROM rate_cards WHERE name = 'again'") == [(2,)]
