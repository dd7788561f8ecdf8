"""Auto top-up charges once, within its cap, and pauses when it must."""

import psycopg
import pytest

from engine.core.periods import DAY, utcnow
from engine.errors import Conflict
from engine.payments import auto_topup
from engine.tenants import tenants
from portal.actions import payments
from portal.actions.actor import Actor
from tests.harness import CARD, hold, race, turn, usd
from tests.payments.helpers import NEEDS_AUTHENTICATION, fail, refund, time_passes, told, words


@pytest.fixture(autouse=True)
def no_other_rules(shop):
    yield
    shop.sql("DELETE FROM auto_topups")


def set_rule(site, tenant, *amounts):
    payments.set_auto_topup(Actor(site.runtime, "test"), tenant, *map(usd, amounts))


def with_rule(site, balance, below, add, cap, card=CARD):
    tenant = site.tenant()
    site.top_up(tenant, balance, card, save_card=True)
    set_rule(site, tenant, below, add, cap)
    return tenant


def with_auto_topup(site, card=CARD):
    tenant = with_rule(site, "6", "5", "10", "25", card)
    site.billing.debit([turn(tenant, "0.50") for _ in range(8)])
    return tenant


def work(site, rounds=3):
    for _ in range(rounds):
        auto_topup.run(site.stripe_account)
        time_passes(site)


def page(site, tenant):
    return words(site.browser("owner", tenant).get(f"/t/{tenant.id}/topup"))


def charges_of(site, tenant):
    intents = site.stripe_account.api.payment_intents.list({"customer": site.customer(tenant)}).data
    return [intent.amount for intent in reversed(intents) if intent.status == "succeeded"]


def test_auto_topup_makes_one_attempt_at_a_time_up_to_its_monthly_cap(shop):
    tenant = with_auto_topup(shop)
    for _ in range(3):
        race(4, lambda _: auto_topup.run(shop.stripe_account))
        shop.billing.debit([turn(tenant, "10")])

    assert charges_of(shop, tenant) == [600, 1000, 1000]
    assert shop.balance(tenant) == usd("2")


@pytest.mark.parametrize(
    "call", ["POST /v1/payment_intents", "/confirm", "GET /v1/payment_intents/"]
)
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("forget", [False, True])
def test_auto_topup_charges_once_after_a_stored_500_or_a_forgotten_key(shop, call, when, forget):
    tenant = with_auto_topup(shop)
    shop.control("controls", drop=1, failures=[{"call": call, "when": when}])

    for _ in range(3):
        auto_topup.run(shop.stripe_account)
        if forget:
            shop.control("forget-keys")
        time_passes(shop)

    assert (charges_of(shop, tenant), shop.balance(tenant)) == ([600, 1000], usd("12"))


@pytest.mark.parametrize(
    ("card", "reason"), [(CARD, "declined"), (NEEDS_AUTHENTICATION, "authenticate")]
)
def test_a_decline_or_a_request_for_authentication_pauses_auto_topup(shop, card, reason):
    tenant = with_auto_topup(shop, card)
    if card == CARD:
        [(method,)] = shop.sql(
            "SELECT payment_method FROM stripe_customers WHERE tenant = %s", [tenant.key]
        )
        shop.control(f"payment_methods/{method}/decline")

    for _ in range(2):
        auto_topup.run(shop.stripe_account)

    assert shop.count("topups", tenant) == 2
    page = shop.browser("owner", tenant).get(f"/t/{tenant.id}/").text
    assert "Auto top-up is paused" in page
    assert reason in page
    assert shop.sql("SELECT kind FROM alerts WHERE tenant = %s", [tenant.key]) == [
        ("payment.failed",)
    ]


def test_a_refund_does_not_set_off_auto_topup(shop):
    tenant = with_auto_topup(shop)
    refund(shop, shop.top_up(tenant, "20"))
    auto_topup.run(shop.stripe_account)
    assert charges_of(shop, tenant) == [600, 2000]


@pytest.mark.parametrize("down", ["/v1/payment_intents", "/confirm"])
@pytest.mark.parametrize("change", ["cap", "balance", "off", "card", "month"])
def test_a_charge_that_stripe_held_up_is_decided_again(shop, down, change):
    tenant = with_rule(shop, "25", "10", "100", "500")
    shop.billing.debit([turn(tenant, "20")])
    fail(shop, down, times=99)
    work(shop)
    shop.control("controls")
    by_hand = {"balance": [5000], "card": [100]}.get(change, [])
    if change == "cap":
        set_rule(shop, tenant, "10", "20", "20")
    elif change == "off":
        payments.turn_off_auto_topup(Actor(shop.runtime, "test"), tenant)
    elif change == "month":
        shop.sql("UPDATE topups SET created_at = %s WHERE automatic", [utcnow() - 40 * DAY])
    else:
        shop.top_up(tenant, str(by_hand[0] // 100), save_card=change == "card")

    work(shop)

    automatic = {"cap": [2000], "card": [10_000], "month": [10_000]}.get(change, [])
    assert sorted(charges_of(shop, tenant)) == sorted([2500, *by_hand, *automatic])
    assert told(shop, tenant, "payment.failed") == []
    if change in ("cap", "month"):
        assert f"This month: ${automatic[0] // 100}.00 of at most" in page(shop, tenant)


@pytest.mark.parametrize(("cap", "charged"), [("100", 1500), ("12", 1000)])
def test_one_charge_in_whole_steps_clears_the_threshold_within_the_cap(shop, cap, charged):
    tenant = with_rule(shop, "25", "20", "5", cap)
    shop.billing.debit([turn(tenant, "18")])

    work(shop)

    assert charges_of(shop, tenant) == [2500, charged]
    assert "charged once, for as many whole steps" in page(shop, tenant)


def test_saving_a_card_does_not_resume_what_a_refund_paused(shop):
    tenant = with_rule(shop, "6", "5", "1", "50")
    refund(shop, shop.top_up(tenant, "20"))
    shop.billing.debit([turn(tenant, "6")])
    shop.top_up(tenant, "1", save_card=True)

    work(shop)

    assert charges_of(shop, tenant) == [600, 2000, 100]
    assert "Auto top-up is paused. A payment was refunded" in page(shop, tenant)
    assert len(told(shop, tenant, "auto_topup.paused")) == 1
    set_rule(shop, tenant, "5", "1", "50")
    work(shop)
    assert charges_of(shop, tenant) == [600, 2000, 100, 400]


def test_holds_that_fill_the_wallet_bring_a_refill(shop):
    tenant = with_rule(shop, "25", "10", "25", "100")
    shop.billing.hold(hold(tenant, "23.75"))
    assert shop.billing.hold(hold(tenant, "23.75")).code == "insufficient_balance"

    work(shop)

    assert shop.billing.hold(hold(tenant, "23.75")).amount == usd("23.75")
    assert charges_of(shop, tenant) == [2500, 2500]


def test_reaching_the_cap_is_said_once_and_raising_it_carries_on(shop):
    tenant = with_rule(shop, "6", "5", "10", "15")
    for _ in range(2):
        shop.billing.debit([turn(tenant, "6")])
        work(shop)

    [message] = told(shop, tenant, "auto_topup.capped")
    assert "has charged 10.00 USD this month, and its cap of 15.00 USD" in message
    assert "Auto top-up Cap reached" in page(shop, tenant)
    assert "raise the cap or top up by hand" in page(shop, tenant)
    set_rule(shop, tenant, "5", "10", "20")
    work(shop)
    assert charges_of(shop, tenant) == [600, 1000, 1000]


@pytest.mark.parametrize("refusal", ["confirm", "create", "customer deleted"])
def test_a_refusal_pauses_auto_topup_with_an_alert(shop, refusal):
    tenant = with_auto_topup(shop)
    if refusal == "customer deleted":
        shop.stripe_account.api.customers.delete(shop.customer(tenant))
    else:
        fail(shop, "/confirm" if refusal == "confirm" else "POST /v1/payment_intents", 400)

    work(shop)

    [message] = told(shop, tenant, "payment.failed")
    assert "can no longer be charged. Auto top-up is paused" in message
    assert (shop.count("topups", tenant), shop.balance(tenant)) == (2, usd("2"))
    assert shop.sql("SELECT 1 FROM topups WHERE automatic AND next_attempt_at IS NOT NULL") == []
    assert "Auto top-up Paused" in page(shop, tenant)


def test_an_owner_removes_the_card_here_and_at_stripe(shop):
    tenant = with_auto_topup(shop)
    owner, path = shop.browser("owner", tenant), f"/t/{tenant.id}/card/remove"
    [(card,)] = shop.sql(
        "SELECT payment_method FROM stripe_customers WHERE tenant = %s", [tenant.key]
    )
    fail(shop, "/detach")

    refused, removed = owner.submit(path), owner.submit(path)
    work(shop)

    assert (refused.status_code, "Auto top-up Off" in words(refused)) == (503, True)
    assert "Visa ending 4242" in words(refused)
    assert ("The card is removed" in words(removed), "Visa" in words(removed)) == (True, False)
    assert shop.stripe_account.api.payment_methods.retrieve(card).customer is None
    assert charges_of(shop, tenant) == [600]
    log = shop.sql("SELECT action FROM audit_log WHERE tenant = %s ORDER BY id", [tenant.key])
    assert log[-2:] == [("auto top-up turned off",), ("saved card removed",)]


def test_a_postpaid_tenant_is_charged_only_what_its_wallet_owes(shop):
    tenant = shop.tenant()
    topup = shop.top_up(tenant, "10", save_card=True)
    shop.billing.debit([turn(tenant, "8")])
    with shop.staff() as tx:
        tenants.set_postpaid(tx, tenant, True)
    with pytest.raises(Conflict, match="invoiced monthly"):
        set_rule(shop, tenant, "50", "5", "100")

    refund(shop, topup)
    set_rule(shop, tenant, "50", "5", "100")
    work(shop)

    assert (charges_of(shop, tenant), shop.balance(tenant)) == ([1000, 1000], usd("2"))
    assert "Nothing is charged while usage is invoiced monthly" in page(shop, tenant)


def test_the_role_that_charges_cannot_make_change_or_resume_a_rule(shop):
    ruled, other = with_auto_topup(shop), shop.tenant()
    for statement in [
        f"INSERT INTO auto_topups VALUES ({other.key}, 1, 1, 1)",
        *(
            f"UPDATE auto_topups SET {each} = {each}"
            for each in ("threshold", "amount", "monthly_cap")
        ),
    ]:
        for role in ("payments", "ingest"):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                shop.sql(statement, role=role)

    mine = f"WHERE tenant = {ruled.key}"
    assert shop.sql(f"UPDATE auto_topups SET paused = 'why' {mine}", role="payments") == 1
    assert shop.sql(f"UPDATE auto_topups SET paused = NULL {mine}", role="payments") == 0
