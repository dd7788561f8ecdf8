"""The largest end users and tenants are found from a few rollups, and are those of a full sort."""

import random
from collections import Counter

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


@pytest.mark.parametrize("spread", SPREADS)
def test_the_top_end_users_are_those_of_a_full_sort(site, spread):
    tenant, chance, now, spent = site.tenant(postpaid=True), random.Random(spread), utcnow(), []
    for count in (900, 30):
        site.roll_up()
        new = [
            (
                f"u{chance.randrange(300)}",
                now - chance.randrange(100) * DAY,
                SPREADS[spread](chance),
            )
            for _ in range(count)
        ]
        site.billing.debit(turn(tenant, cost, user=user, occurred_at=at) for user, at, cost in new)
        spent += new

    with site.runtime.portal.transaction(tenant=tenant.key, snapshot=True) as tx:
        for _ in range(25):
            start, end = sorted(now.date() - chance.randrange(100) * DAY for _ in range(2))
            limit, charges = chance.choice([1, 2, 7]), Counter()
            for user, at, cost in spent:
                charges[user] += usd(cost) * (start <= at.date() <= end)
            found = summary.top_users(tx, tenant, Filter(start, end), limit)

            expected = sorted((+charges).items(), key=lambda each: (-each[1], each[0]))[:limit]
            assert [(group.key, group.charge) for group in found] == expected


def test_the_top_end_users_of_thousands_take_few_rollups_to_find(new_site):
    site = new_site()
    tenant, today = site.tenant(postpaid=True), utcnow().date()
    site.billing.debit(
        turn(tenant, f"{20 / n:.4f}", user=f"u{n}", occurred_at=utcnow() - age * DAY)
        for n in range(1, 1500)
        for age in (0, 40)
    )
    site.roll_up()
    site.sql("ANALYZE usage_rollups")
    fetched = "SELECT idx_tup_fetch FROM pg_stat_xact_all_tables WHERE relname = 'usage_rollups'"

    with site.runtime.portal.transaction(tenant=tenant.key, snapshot=True) as tx:
        before = tx.plain.value(fetched)
        found = summary.top_users(tx, tenant, Filter(end=today + 40 * DAY), 3)
        read = tx.plain.value(fetched) - before

    assert [group.key for group in found] == ["u1", "u2", "u3"]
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
