"""What is in force, scheduled and past, on the Prices page and in the API's lists."""

from datetime import timedelta

import pytest

from engine.core.periods import DAY, utcnow
from engine.pricing import changes
from tests.callers import Api
from tests.harness import event, turn, unique, usd
from tests.pages import link, table, words


@pytest.fixture
def operator(site):
    return site.browser("operator")


def add(operator, model, rate, start=""):
    typed = {"provider": "own", "model": model, "input": rate, "output": rate}
    return words(operator.submit("/staff/prices", effective_from=start, **typed))


def listed(site, model):
    return [each for each in site.api.all("/v1/prices", limit=2) if each["model"] == model]


def charged(site, model, **more):
    tenant = site.tenant("100")
    [billed] = site.billing.debit([turn(tenant, "1", provider="own", model=model, **more)])
    return billed.receipt.charge


def test_a_mistyped_price_for_tomorrow_is_shown_and_can_be_withdrawn(site, operator):
    model, tomorrow = unique("tuned"), (utcnow() + DAY).date()
    add(operator, model, "1")
    assert "The price is scheduled for" in add(operator, model, "50", tomorrow)
    assert "in force now. Another replaces it on" in add(operator, model, "5")
    page = operator.get("/staff/prices", params={"q": model})
    shown = [[row[-1] for row in table(page, name)] for name in ("Scheduled", "Prices in", "Past")]
    assert shown == [["$50.00"], ["$5.00"], ["$1.00"]]

    for _ in range(2):
        assert operator.submit(f"/staff/prices/{listed(site, model)[1]['id']}/withdraw").ok

    assert [(each["per_million"]["input"], each["state"]) for each in listed(site, model)] == [
        ("5", "in_force"),
        ("50", "withdrawn"),
        ("1", "past"),
    ]
    assert site.sql(
        "SELECT count(*) FROM audit_log WHERE action = 'price withdrawn' AND detail LIKE %s",
        [f"own {model},%"],
    ) == [(1,)]


def test_a_withdrawn_price_or_meter_price_never_bills(site):
    model, meter, soon = unique("tuned"), unique("scan"), utcnow() + timedelta(minutes=2)
    for start, rate in [(None, "1"), (soon.isoformat(), "50")]:
        rates = {"provider": "own", "model": model, "per_million": {"input": rate, "output": rate}}
        site.api.post("/v1/prices", rates | {"effective_from": start})
        site.api.post(
            "/v1/meters", {"event_type": meter, "unit_price": rate, "effective_from": start}
        )
    later, tenant = soon + timedelta(seconds=1), site.tenant("100")
    assert charged(site, model, occurred_at=later) == usd("50")

    for path in ("/v1/prices", "/v1/meters"):
        scheduled, current = site.api.get(path).json()["data"][:2]
        assert site.api.request("DELETE", f"{path}/{scheduled['id']}").status_code == 200
        assert site.api.request("DELETE", f"{path}/{current['id']}").status_code == 409

    [metered] = site.billing.debit([event(tenant, event_type=meter, occurred_at=later)])
    assert (charged(site, model, occurred_at=later), metered.receipt.charge) == (usd("1"), usd("1"))
    assert site.faults(tenant) == []


def test_a_first_price_dated_tomorrow_is_said_to_apply_already(site, operator):
    model = unique("tuned")

    said = add(operator, model, "2", (utcnow() + DAY).date())

    assert "in force now: a first price also covers the time before its date" in said
    assert charged(site, model) == usd("2")
    [row] = table(operator.get("/staff/prices", params={"q": model}), "Prices in force")
    assert row[1] == "Already, as the first price"


def test_your_price_is_scheduled_until_its_day_and_then_replaces_the_catalogues(new_site):
    site = new_site().serve("--no-worker")
    operator, rates = site.browser("operator"), {"input": "9", "output": "9"}

    def states():
        page = operator.get("/staff/prices", params={"q": "openai o3-pro"})
        return [
            [row[0] for row in table(page, name)] for name in ("Scheduled", "Prices in", "Past")
        ]

    own, catalogue = "o3-pro openai, your price", "o3-pro openai, the catalogue's"
    typed = {"provider": "openai", "model": "o3-pro"} | rates
    operator.submit("/staff/prices", effective_from=(utcnow() + DAY).date(), **typed)
    assert states() == [[own], [catalogue], []]
    operator.submit("/staff/prices", **typed)
    assert states() == [[own], [own], [catalogue]]


@pytest.mark.parametrize(
    "name", ["gpt-4o-2024-08-06", "GPT-4o-2031-01-01", "openai/gpt-4o", "azure_openai gpt-4o"]
)
def test_look_up_finds_any_name_that_would_bill(operator, name):
    page = operator.get("/staff/prices", params={"q": name})

    assert "gpt-4o from" in words(page).partition("is billed as")[2]
    assert any(row[0].startswith("gpt-4o ") for row in table(page, "Prices in force"))


def test_the_page_states_the_real_minimum_and_pages_a_long_list(site, operator):
    family = unique("family")
    with site.staff() as tx:
        for n in range(30):
            changes.add_price(tx, "own", f"{family}-{n}", {"input": "1", "output": "1"})

    first = operator.get("/staff/prices", params={"q": f"{family}-"})
    second = operator.get(link(first, "Next →"))

    assert len({row[0] for page in (first, second) for row in table(page, "Prices in")}) == 30
    assert "or that cost nothing, is raised to the card's minimum" in words(first)
    assert "$0.001" in table(first, "Rate cards")[0]


def test_the_lists_need_a_manage_key_that_is_tied_to_no_tenant(site):
    tenant = site.tenant()
    keys = site.new_key("manage", tenant=tenant), site.new_key("read")

    assert site.api.get(f"/v1/tenants/{tenant.id}").json() in site.api.all("/v1/tenants", limit=40)
    assert "page" in [each["event_type"] for each in site.api.all("/v1/meters")]
    assert len(site.api.all("/v1/prices", source="catalogue", limit=1000)) > 500
    for path in ("/v1/tenants", "/v1/prices", "/v1/meters"):
        assert [Api(site.url, key).get(path).status_code for key in keys] == [403, 403]
