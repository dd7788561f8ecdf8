"""Auto top-up charges once, within its cap, and pauses when it must."""

import pytest

from engine.payments import auto_topup
from tests.harness import CARD, race, turn, usd
from tests.payments.helpers import NEEDS_AUTHENTICATION, refund


def with_auto_topup(site, card=CARD, cap="25"):
    tenant = site.tenant()
    site.top_up(tenant, "6", card, save_card=True)
    auto_topup.enable(
        site.stripe_account, auto_topup.Rule(tenant.key, usd("5"), usd("10"), usd(cap))
    )
    site.billing.debit([turn(tenant, "0.50") for _ in range(8)])
    return tenant


def charges_of(site, tenant):
    intents = site.stripe_account.api.payment_intents.list(
        {"customer": site.stripe_account.customer(tenant)}
    ).data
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
        shop.sql("UPDATE topups SET checked_at = now() - interval '1 day' WHERE automatic")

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
