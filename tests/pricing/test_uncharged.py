"""Nothing goes wrong in silence: staff see what was left out, and support what was refused."""

import re

from engine.metering import uncharged
from tests.harness import hold, turn, unique
from tests.pricing.helpers import report


def seen(site, tenant):
    rows = site.sql("SELECT name, turns FROM uncharged_usage WHERE tenant = %s", [tenant.key])
    return dict(rows)


def test_staff_see_an_unknown_fields_name_provider_and_count(site):
    name, event_id = f"<b>{unique('widgets')}", unique("turn")
    usage = {"prompt_tokens": 1000, "completion_tokens_details": {name: 7}}
    first, second = site.tenant(postpaid=True), site.tenant(postpaid=True)
    for tenant in (first, first, second):
        reply = report(site, tenant, "openai.chat", "gpt-4o", usage=usage, event_id=event_id)
        assert reply.json()["charge"] == "0.0025"
    report(site, first, "openai", "gpt-4o", usage=usage)

    page = site.browser("support").get("/staff/prices").text

    row = re.search(rf"usage\.completion_tokens_details\.&lt;b&gt;{name[3:]}(.*?)</tr>", page, re.S)
    assert re.sub(r"<[^>]*>", " ", row[1]).split()[:2] == ["openai", "3"]


def test_tools_and_counts_without_a_rate_are_shown_and_the_rest_is_billed(site):
    tenant = site.tenant(postpaid=True)
    usage = {"input_tokens": 1000, "cache_creation": {"ephemeral_1h_input_tokens": 1000}}
    tools = {"web_search": 2, "teleport": 1, "file_search": 0}

    assert report(site, tenant, "test", "model", usage=usage, tools=tools).json()["billed"]
    assert seen(site, tenant) == {
        "Web searches": 1,
        "One-hour cache writes": 1,
        "tools.teleport": 1,
    }


def test_an_unpaid_turn_is_counted_once_when_it_is_collected(site):
    tenant = site.tenant("1")
    held = hold(tenant, "0.5")
    site.billing.hold(held)
    usage = {"prompt_tokens": 2_000_000, "wid\x00gets": 1}
    sent = turn(tenant, event_id=held["event_id"], tokens=None, usage=usage)
    assert site.billing.debit([sent])[0].unpaid
    assert seen(site, tenant) == {}

    site.top_up(tenant, "5")

    assert seen(site, tenant) == {"usage.wid?gets": 1}


def test_an_app_that_makes_up_names_cannot_fill_the_table(site):
    tenant = site.tenant(postpaid=True)
    for batch in range(2):
        usages = [{"prompt_tokens": 1, f"made_up_{batch}_{n}": 1, "old": 1} for n in range(150)]
        site.billing.debit([turn(tenant, tokens=None, usage=usage) for usage in usages])
    found = seen(site, tenant)
    assert (len(found), found["usage.old"]) == (uncharged.NAMES_PER_TENANT, 300)


def test_support_finds_a_turn_refused_for_its_usage_or_model_by_its_event_id(site):
    tenant, support = site.tenant(postpaid=True), site.browser("support")
    for model, usage, cause in [
        ("gpt-4o", {"prompt_tokens": 9, "warm_cache_tokens": 5}, ".warm_cache_tokens"),
        ("gpt4o", {"prompt_tokens": 9}, "no price for the model gpt4o"),
    ]:
        event_id = unique("refused")
        problem = report(site, tenant, "openai", model, usage=usage, event_id=event_id).json()
        assert (problem["status"], cause in problem["detail"]) == (422, True)

        found = support.get(f"/staff/?q={event_id}")
        if cause not in found.text:
            found = support.get(re.search(rf'href="([^"]*event_id={event_id})"', found.text)[1])
        assert cause in found.text

        fixed = report(site, tenant, "openai", "gpt-4o", tokens={"input": 9}, event_id=event_id)
        assert fixed.status_code == 201
