"""The largest end users and tenants are found from a few rollups, and are those of a full sort."""

import random
from collections import Counter
from functools import partial

import pytest

from engine.core.periods import DAY, month_of, previous_month, utcnow
from engine.payments import settlement
from engine.reporting import business, summary
from engine.reporting.filters import Filter
from engine.reporting.revenue import RevenueReader
from tests.harness import turn, usd
from tests.payments.helpers import refund

SPREADS = {
    "skewed": lambda chance: f"{0.01 + chance.random() ** 30 * 50:.2f}",
    "even": lambda chance: f"0.{chance.randint(50, 60)}",
    "tied": lambda chance: "0.25",
}


def matches(wanted, each):
    return (
        wanted.start <= each["occurred_at"].date() <= wanted.end
        and each["model"] in (wanted.items or [each["model"]])
        and wanted.tag in (None, *each["tags"])
        and wanted.estimated is not True
    )


@pytest.mark.parametrize("spread", SPREADS)
def test_the_top_end_users_under_any_filter_are_those_of_a_full_sort(site, spread):
    tenant, chance, now, spent = site.tenant(postpaid=True), random.Random(spread), utcnow(), []
    for count in (1500, 30):
        site.roll_up()
        new = [
            turn(
                tenant,
                SPREADS[spread](chance),
                model=chance.choice(["penny", "penny", "PENNY", "Penny"]),
                user=None if chance.random() < 0.01 else f"u{chance.randrange(300)}",
                tags=chance.sample("abc", chance.randrange(3)),
                occurred_at=now - chance.randrange(100) * DAY,
            )
            for _ in range(count)
        ]
        site.billing.debit(new)
        spent += new

    with site.runtime.portal.transaction(tenant=tenant.key, snapshot=True) as tx:
        for _ in range(80):
            start = now.date() - chance.randrange(100) * DAY
            wanted = Filter(
                start,
                start + chance.randrange(chance.choice([4, 100])) * DAY,
                items=chance.choice([None, None, ("penny",), ("PENNY", "Penny")]),
                tag=chance.choice([None, None, "a"]),
                estimated=chance.choice([None, None, None, False, False, True]),
            )
            limit, charges = chance.choice([1, 2, 7]), Counter()
            for each in filter(partial(matches, wanted), spent):
                charges[each["user"]] += each["tokens"]["input"] * 1000
            del charges[None]
            found = summary.top_users(tx, tenant, wanted, limit)

            expected = sorted(charges.items(), key=lambda each: (-each[1], each[0]))[:limit]
            assert [(group.key, group.charge) for group in found] == expected, wanted


@pytest.fixture(scope="module")
def thousands(site):
    """Each end user spends a hundredth as much on one model, and as little under one tag, as on
    the rest. Those who lead in these are last in the rest."""
    tenant, now, users = site.tenant(postpaid=True), utcnow(), range(1, 1000)
    kinds = [
        (users, 20, {}),
        (users[::-1], 0.2, {"model": "PENNY"}),
        (users[::-1], 0.2, {"tags": ["rare"]}),
    ]
    site.billing.debit(
        turn(tenant, f"{most / place:.6f}", user=f"u{n}", occurred_at=now - age * DAY, **more)
        for order, most, more in kinds
        for place, n in enumerate(order, 1)
        for age in (0, 40)
    )
    site.billing.debit(turn(tenant, "0.001", **more) for _, _, more in kinds)
    site.roll_up()
    site.sql("ANALYZE usage_rollups")
    return tenant


@pytest.mark.parametrize(
    ("wanted", "leaders"),
    [
        (Filter(), ["u1", "u2", "u3"]),
        (Filter(*[utcnow().date() - 40 * DAY] * 2), ["u1", "u2", "u3"]),
        (Filter(items=("PENNY",)), ["u999", "u998", "u997"]),
        (Filter(tag="rare"), ["u999", "u998", "u997"]),
        (Filter(items=("penny",), tag="rare"), ["u999", "u998", "u997"]),
    ],
    ids=["all", "a day", "a model", "a tag", "both"],
)
def test_the_top_end_users_of_thousands_take_few_rollups_to_find(site, thousands, wanted, leaders):
    fetched = "SELECT idx_tup_fetch FROM pg_stat_xact_all_tables WHERE relname = 'usage_rollups'"

    with site.runtime.portal.transaction(tenant=thousands.key, snapshot=True) as tx:
        before = tx.plain.value(fetched)
        found = summary.top_users(tx, thousands, wanted, 3)
        read = tx.plain.value(fetched) - before

    assert [group.key for group in found] == leaders
    assert read < 300


def assert_pages_follow_a_full_sort(accounts, order, figures, size):
    by_id = [each.tenant.id for each in accounts.listed("id", False, 0, 20)]
    for offset in range(len(by_id) + 1):
        for sign in (1, -1):
            page = accounts.listed(order, sign < 0, offset, size)
            expected = sorted(by_id, key=lambda name: sign * figures[name])[offset : offset + size]
            assert [each.tenant.id for each in page] == expected


def test_every_page_of_tenants_by_spend_is_that_of_a_full_sort(new_site):
    site, chance, month = new_site(), random.Random(1), month_of(utcnow().date())
    tenants, spent = [site.tenant(postpaid=True) for _ in range(20)], Counter()
    for some in (tenants[:15], tenants[12:17]):
        site.roll_up()
        for tenant in some:
            site.billing.debit([turn(tenant, cost := chance.choice("1123"))])
            spent[tenant.id] += usd(cost)
    with site.staff() as tx:
        reader = RevenueReader(tx)
        accounts = business.Accounts(tx, reader, month)
        by_id = [each.tenant.id for each in accounts.listed("id", False, 0, 20)]

        assert_pages_follow_a_full_sort(accounts, "this_month", spent, 3)
        for offset in range(20):
            assert (
                reader.by_tenant(month, offset, 3) == reader.by_tenant(month)[offset : offset + 3]
            )
        assert [each.tenant.id for each in accounts.listed("last_month", True, 2, 9)] == by_id[2:11]
        largest = [each.this_month for each in accounts.largest(4)]
        assert largest == sorted(spent.values(), reverse=True)[:4]
        assert reader.spending(previous_month(month), 3) == {}


def test_every_page_of_tenants_by_balance_is_that_of_a_full_sort(new_site):
    site = new_site().serve("--no-worker")
    held = {site.tenant(paid).id: usd(paid or "0") for paid in ("2", None, "1", "2", None, None)}
    with site.staff() as tx:
        accounts = business.Accounts(tx, RevenueReader(tx), month_of(utcnow().date()))
        assert_pages_follow_a_full_sort(accounts, "balance", held, 2)


def test_a_wallet_that_a_refund_left_below_zero_is_a_debt(site):
    short, even = site.tenant(), site.tenant()
    for tenant, cents in [(short, 900), (even, 700)]:
        topup = site.top_up(tenant, "10")
        site.billing.debit([turn(tenant, "3")])
        refund(site, topup, cents)
        settlement.settle(site.stripe_account, topup.id)

    with site.staff() as tx:
        owed = business.debts(tx)

    assert (owed[short.key], even.key in owed) == (usd("2"), False)
