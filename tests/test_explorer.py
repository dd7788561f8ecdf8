"""The usage explorer: any filter, broken down any way, is the same on the page, in CSV and by API."""

import random
from collections import Counter
from datetime import UTC
from decimal import Decimal

import pytest

from engine.core.paging import Window
from engine.core.periods import DAY, start_of, utcnow
from engine.pricing.book import Edition
from engine.reporting import ledger, model_names, summary, usage
from engine.reporting.filters import NO_USER, Filter
from tests.harness import event, hold, turn, unique, usd
from tests.pages import link, rows_of, table, total_on, words

TODAY = utcnow().date()
SPELLINGS = ("gpt-4o", "GPT-4o", "gpt-4o-2024-08-06")


def gpt(tenant, model, provider="openai", **more):
    """A turn that costs 0.25 at gpt-4o's price."""
    return turn(tenant, provider=provider, model=model, tokens={"input": 100_000}, **more)


@pytest.fixture(scope="module")
def varied(site):
    """A tenant and its turns, of which only part is rolled up."""
    tenant, chance = site.tenant("500"), random.Random(3)
    turns = [
        turn(
            tenant,
            f"0.{chance.randrange(1, 99):02}",
            model=chance.choice(["penny", "PENNY", "model"]),
            occurred_at=start_of(TODAY - chance.randrange(1, 100) * DAY, UTC),
            user=chance.choice([None, *(f"u{int(chance.expovariate(0.1))}" for _ in range(5))]),
            tags=chance.sample("abc", chance.randrange(3)) or None,
        )
        for _ in range(400)
    ]
    site.billing.debit(turns[:340])
    site.roll_up()
    site.billing.debit(turns[340:])
    return tenant, turns


def charge_of(each):
    return each["tokens"]["input"] * (3000 if each["model"] == "model" else 1000)


def keys_of(each, by):
    return {
        "day": [str(each["occurred_at"].date())],
        "model": [each["model"].lower()],
        "user": [each["user"] or NO_USER],
        "tag": each["tags"] or [],
    }[by]


def test_every_breakdown_under_any_filter_is_what_the_rows_add_up_to(site, varied):
    (tenant, turns), chance = varied, random.Random(5)
    with site.runtime.portal.transaction(tenant=tenant.key, snapshot=True) as tx:
        names = model_names.of_tenant(tx, Edition(tx, 0), tenant)
        for _ in range(250):
            start, end = sorted(TODAY - chance.randrange(100) * DAY for _ in range(2))
            by, limit = chance.choice(["day", "model", "user", "tag"]), chance.choice([1, 3, 500])
            model = chance.choice([None, None, "penny", "model"])
            user, tag = (
                chance.choice([None, None, None, NO_USER, "u1"]),
                chance.choice([None, None, "a"]),
            )
            wanted = names.narrow(tx, Filter(start, end, user=user, tag=tag), model, None)
            counts, charges = Counter(), Counter()
            for each in turns:
                asked = zip((model, user, tag), ("model", "user", "tag"), strict=True)
                if start <= each["occurred_at"].date() <= end and all(
                    value in (None, *keys_of(each, name)) for value, name in asked
                ):
                    for key in [tag] if by == "tag" and tag else keys_of(each, by):
                        counts[key] += 1
                        charges[key] += charge_of(each)
            listed = [summary.Group(key, counts[key], charges[key]) for key in sorted(counts)]
            ranked = sorted(listed, key=lambda group: -group.charge)
            if by == "day":
                listed = ranked = listed[::-1]
            breakdown = summary.Breakdown(tx, tenant, names, wanted, by)

            assert breakdown.ranked(limit) == ranked[:limit], (wanted, by)
            assert breakdown.listed(None, limit) == listed[:limit], (wanted, by)
            if listed:
                assert breakdown.listed(listed[0].key, limit) == listed[1 : limit + 1]
            if by != "day":
                daily = breakdown.daily([group.key for group in ranked[:3]])
                assert [sum(d.values()) for d in daily.values()] == [g.charge for g in ranked[:3]]


@pytest.mark.parametrize("by", ["day", "model", "user", "tag"])
def test_the_page_the_csv_and_the_api_agree_and_each_part_leads_to_its_rows(site, varied, by):
    tenant, asked = varied[0], {"by": by, "from": TODAY - 60 * DAY, "estimated": "false"}
    viewer = site.browser("viewer", tenant)

    page = viewer.get(f"/t/{tenant.id}/usage", params=asked)
    exported = rows_of(viewer.get(link(page, "Download this breakdown")))
    answered = site.api.all(f"/v1/tenants/{tenant.id}/usage/summary", limit=7, **asked)

    assert sorted((g["key"] or "", str(g["count"]), g["charge"]) for g in answered) == sorted(
        tuple(row.values()) for row in exported
    )
    shown = table(page, "Usage by")
    assert len(shown) == min(len(exported), 10)
    for (name, count, *_), row in zip(shown, exported, strict=False):
        rows = viewer.get(link(page, name))
        assert (count, total_on(rows.text)) == (row["count"], Decimal(row["charge"]))
        assert len(table(rows, 'Usage(?=")')) == min(int(count), 50)


def test_a_long_breakdown_has_a_pager_that_reaches_every_group(site, varied):
    tenant, turns = varied
    viewer, seen = site.browser("viewer", tenant), []
    address = f"/t/{tenant.id}/usage?by=user"

    while address:
        page = viewer.get(address)
        seen += [row[0] for row in table(page, "Usage by")]
        address = link(page, "Next →")

    assert sorted(seen) == sorted({each["user"] or "No end user" for each in turns})
    assert len(seen) > 20


def test_a_models_spellings_and_deployments_are_one_model(site):
    tenant, alias = site.tenant("10"), unique("prod-chat")
    same_as = {"provider": "openai", "model": "gpt-4o"}
    site.api.post("/v1/prices", {"provider": "azure", "model": alias, "same_as": same_as})
    site.billing.debit([gpt(tenant, model) for model in SPELLINGS])
    site.roll_up()
    site.billing.debit([gpt(tenant, alias, "azure"), gpt(tenant, "gpt-4o-mini"), event(tenant)])
    viewer, base = site.browser("viewer", tenant), f"/v1/tenants/{tenant.id}/usage"

    assert [(g["key"], g["count"]) for g in site.api.all(f"{base}/summary", by="model")] == [
        ("gpt-4o", 4),
        ("gpt-4o-mini", 1),
        ("page", 1),
    ]
    for asked in (*SPELLINGS, alias, " Gpt-4O-2024-11-20"):
        listed = site.api.all(base, model=asked, limit=3)
        exported = rows_of(viewer.get(f"/t/{tenant.id}/usage.csv", params={"model": asked}))
        assert [row["model"] for row in listed] == [alias, *reversed(SPELLINGS)]
        assert [(r["model"], r["canonical_model"]) for r in exported] == [
            (row["model"], "gpt-4o") for row in listed
        ]
        assert total_on(viewer.get(f"/t/{tenant.id}/usage", params={"model": asked}).text) == 1
    assert table(viewer.get(f"/t/{tenant.id}/"), "Top models")[0][::2] == ["gpt-4o", "$1.00"]
    finance = rows_of(site.browser("support").get("/staff/finance/model.csv"))
    assert {row["model"] for row in finance} & {*SPELLINGS, alias} == {"gpt-4o"}


def test_the_overviews_cards_share_its_period(site):
    tenant = site.tenant("10")
    old = turn(tenant, "2", user="old", model="model", occurred_at=utcnow() - 20 * DAY)
    site.billing.debit([old, turn(tenant, "0.5", user="new")])
    viewer = site.browser("viewer", tenant)

    week, month = (viewer.get(f"/t/{tenant.id}/?days={days}") for days in (7, 30))

    assert table(week, "Top end users") == [["new", "100.0%", "$0.50"]]
    assert table(week, "Top models") == [["penny", "100.0%", "$0.50"]]
    assert [row[0] for row in table(month, "Top end users")] == ["old", "new"]
    assert total_on(viewer.get(link(week, "new")).text) == Decimal("0.5")


def test_others_leads_to_the_models_that_it_stands_for(site):
    tenant = site.tenant("10")
    models = ["gpt-4o", "gpt-4o-mini", "gpt-5", "gpt-5-mini", "gpt-4.1", "gpt-4.1-mini", "o3"]
    site.billing.debit([gpt(tenant, model) for model in models])
    viewer = site.browser("viewer", tenant)

    rest = viewer.get(link(viewer.get(f"/t/{tenant.id}/"), "Others"))

    assert sorted(row[0] for row in table(rest, "Usage by")) == sorted(models)


def test_totals_show_cents_small_charges_their_digits_and_a_detail_page_all(site):
    tenant = site.tenant("10")
    [small, _] = site.billing.debit([turn(tenant, "0.001234"), turn(tenant, "1.234567")])
    viewer = site.browser("viewer", tenant)

    page = viewer.get(f"/t/{tenant.id}/usage")

    assert [row[5] for row in table(page, 'Usage(?=")')] == ["$1.23", "$0.001234"]
    assert 'title="Exactly $1.235801">$1.24<' in page.text
    entry = viewer.get(link(page, small.receipt.ledger_entry_id))
    assert "Balance after $9.998766" in words(entry)


def test_an_unpaid_turn_and_a_suspension_show_on_usage_and_top_ups(site):
    tenant = site.tenant("1")
    site.billing.hold(hold(tenant, "0.5", "overran"))
    site.billing.debit([turn(tenant, "3", "overran")])
    site.api.request("PATCH", f"/v1/tenants/{tenant.id}", {"suspended": True})
    viewer = site.browser("viewer", tenant)

    for path in ("", "usage", "topup"):
        said = words(viewer.get(f"/t/{tenant.id}/{path}"))
        assert ("suspended" in said, "$3.00" in said) == (True, True), path
    assert table(viewer.get(f"/t/{tenant.id}/usage"), "Unpaid turns")[0][0] == "overran"
    assert site.wallet(tenant).unpaid == usd("3")


def test_a_page_of_rows_reads_few_more_than_it_shows_under_row_security(site):
    tenant, now = site.tenant("100"), utcnow()
    site.billing.debit(
        turn(
            tenant,
            "0.001",
            model="model" if n % 30 == 0 else ["penny", "Penny"][n % 2],
            occurred_at=now - n * DAY / 100,
            user=f"u{n % 40}",
            tags=[f"t{n % 25}", "common"],
        )
        for n in range(3000)
    )
    site.roll_up()
    site.sql("ANALYZE usage_events, usage_tags, ledger_entries")
    read = """SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables
              WHERE relname IN ('usage_events', 'ledger_entries')"""

    for wanted in [
        Filter(),
        Filter(end=TODAY - 20 * DAY),
        Filter(items=("model",)),
        Filter(items=("penny", "Penny")),
        Filter(user="u7"),
        Filter(tag="t3"),
        Filter(tag="common", user="u7"),
        Filter(estimated=True),
    ]:
        with site.runtime.portal.transaction(tenant=tenant.key) as tx:
            before = tx.plain.value(read)
            model_names.of_tenant(tx, Edition(tx, 0), tenant)
            first = usage.page(tx, tenant, wanted, Window(20))
            usage.page(tx, tenant, wanted, Window(20, first.older))
            ledger.movement(tx, ledger.between(tx, tenant, TODAY - DAY, TODAY))

            assert tx.plain.value(read) - before < 200, wanted
