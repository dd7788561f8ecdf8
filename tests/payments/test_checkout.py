"""Checkout on a new Stripe account, and what a buyer is told when Stripe refuses or is down."""

import time

import pytest
import requests
import stripe

from engine.core.deployment import Deployment
from engine.errors import Conflict
from engine.payments import stripe_events
from tests.harness import turn, usd
from tests.payments.helpers import ask, fail, fresh, refund, time_passes, told, words


def states(site, tenant):
    return [topup["state"] for topup in site.api.all(f"/v1/tenants/{tenant.id}/topups")]


def test_a_new_account_refuses_a_session_that_does_not_mention_managed_payments(shop):
    price = {"currency": "usd", "unit_amount": 500, "product_data": {"name": "Credit"}}
    session = {"mode": "payment", "success_url": shop.url, "line_items": [{"price_data": price}]}
    with pytest.raises(stripe.InvalidRequestError, match="Managed Payments"):
        shop.stripe_account.api.checkout.sessions.create(session)


@pytest.mark.parametrize("default", ["inclusive", "exclusive"])
def test_the_accounts_defaults_change_nothing(shop, default):
    shop.control("controls", default_tax=default)
    tenant = shop.tenant()

    session = shop.stripe_account.api.checkout.sessions.retrieve(shop.top_up(tenant, "11").session)

    assert (session.amount_total, session.total_details.amount_tax) == (1100, 0)
    assert (session.adaptive_pricing.enabled, shop.balance(tenant)) == (False, usd("11"))


def test_a_deleted_customer_is_replaced_and_its_card_forgotten(shop):
    tenant = shop.tenant()
    shop.top_up(tenant, "5", save_card=True)
    shop.stripe_account.api.customers.delete(deleted := shop.customer(tenant))

    shop.top_up(tenant, "7")

    assert (shop.balance(tenant), shop.customer(tenant) != deleted) == (usd("12"), True)
    assert "Visa" not in shop.browser("owner", tenant).get(f"/t/{tenant.id}/topup").text


@pytest.mark.parametrize("method", ["checkout", "invoice"])
def test_a_restricted_code_is_refused_in_its_own_words(shop, method):
    api, tenant = shop.stripe_account.api, shop.tenant("1", email="a@example.com")
    coupon = api.coupons.create({"amount_off": 200, "currency": "usd"}).id
    for terms, field, said in [
        ({"customer": shop.customer(shop.tenant())}, "promotion_code", "for another customer"),
        (
            {"restrictions": {"first_time_transaction": True}},
            "promotion_code",
            "prior transactions",
        ),
        ({"restrictions": {"minimum_amount": 5000}}, "amount", "at least 50.00 USD"),
    ]:
        promotion = {"type": "coupon", "coupon": coupon}
        api.promotion_codes.create({"code": "PICKY", "promotion": promotion} | terms)

        reply = ask(shop, tenant, "10", promotion_code="picky", method=method)

        assert (reply.status_code, reply.json()["field"]) == (422, field)
        assert said in reply.json()["detail"]
    assert states(shop, tenant) == ["not_started", "not_started", "paid"]


def test_an_amount_under_the_accounts_minimum_is_the_buyers_to_change(shop):
    shop.control("controls", minimum=64)
    tenant = shop.tenant()

    reply = shop.browser("owner", tenant).submit(f"/t/{tenant.id}/topup", amount="0.50")

    assert (reply.status_code, states(shop, tenant)) == (422, ["not_started"])
    assert "Stripe will not take so small a payment" in words(reply)
    assert "sending again" not in words(reply)


@pytest.mark.parametrize(
    ("status", "reason"), [(403, "lacks a permission"), (401, "the API key"), (400, "a request")]
)
def test_what_only_staff_can_fix_reaches_them_once(shop, status, reason):
    tenant = shop.tenant()
    fail(shop, "POST /v1/checkout/sessions", status, times=2)

    replies = [ask(shop, tenant, "10").json() for _ in range(2)]

    assert {reply["code"] for reply in replies} == {"misconfigured"}
    assert "Trying again will not help" in replies[0]["detail"]
    [message] = [each for each in told(shop, None, "stripe.refused") if reason in each]
    assert ("sk_test" in message, reason in replies[0]["detail"]) == (False, False)
    assert states(shop, tenant) == ["not_started"] * 2


def test_a_429_is_retried(shop):
    fail(shop, "POST /v1/checkout/sessions", 429)
    assert ask(shop, shop.tenant(), "10").status_code == 201


def test_a_checkout_that_could_not_open_is_not_left_open_and_its_key_revives_it(shop):
    tenant = shop.tenant()
    fail(shop, "POST /v1/checkout/sessions")
    assert ask(shop, tenant, "10", "k", promotion_code="TRIAL5").json()["code"] == "unavailable"
    assert states(shop, tenant) == ["not_started"]

    again = ask(shop, tenant, "10", "k", promotion_code="TRIAL5").json()
    shop.pay(again["checkout_url"])

    assert (states(shop, tenant), shop.balance(tenant)) == (["paid"], usd("10"))


def test_a_revived_checkout_cannot_use_a_code_a_second_time(shop):
    tenant = shop.tenant()
    fail(shop, "POST /v1/checkout/sessions")
    ask(shop, tenant, "10", "k", promotion_code="TRIAL5")
    shop.top_up(tenant, "5", promotion_code="TRIAL5")

    again = ask(shop, tenant, "10", "k", promotion_code="TRIAL5")

    assert (again.status_code, "already been used" in again.text) == (422, True)


def test_a_top_up_whose_process_died_ends_as_not_started(shop, monkeypatch):
    tenant = shop.tenant()
    with monkeypatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        patch.setattr(stripe.RequestsClient, "request", lambda *_: exit())
        shop.start_topup(tenant, "10")
    time_passes(shop)

    stripe_events.sweep(shop.stripe_account, {"at": int(time.time())})

    assert states(shop, tenant) == ["not_started"]


def test_a_buyer_is_not_asked_to_pay_again_while_stripe_cannot_be_read(shop):
    tenant = shop.tenant()
    owner, topup = shop.browser("owner", tenant), shop.start_topup(tenant, "10")
    shop.control("controls", drop=1, failures=[{"call": "GET /v1/checkout", "times": 2}])
    back = shop.pay(topup.checkout_url).headers["Location"]

    for page in (requests.get(back, timeout=30), owner.get(back)):
        assert "If you paid, do not pay again" in words(page)
        assert ("not been paid" in words(page), topup.checkout_url in page.text) == (False, False)

    stripe_events.sweep(shop.stripe_account, {"at": int(time.time()) + 3600})
    assert (fresh(shop, topup).state, shop.balance(tenant)) == ("paid", usd("10"))


def test_a_postpaid_tenant_tops_up_only_while_its_wallet_is_owed(shop):
    tenant = shop.tenant()
    topup = shop.top_up(tenant, "10")
    shop.billing.debit([turn(tenant, "8")])
    shop.api.request("PATCH", f"/v1/tenants/{tenant.id}", {"billing": "postpaid"})
    owner = shop.browser("owner", tenant)
    assert ask(shop, tenant, "10").status_code == 409
    assert "there is nothing to top up" in words(owner.get(f"/t/{tenant.id}/topup"))

    refund(shop, topup)

    assert "The wallet owes $8.00" in words(owner.get(f"/t/{tenant.id}/topup"))
    shop.top_up(tenant, "8")
    with pytest.raises(Conflict, match="invoiced monthly"):
        shop.start_topup(tenant, "1")


def test_the_buyer_ends_at_the_return_url_with_the_credit_in_place(shop):
    tenant, app = shop.tenant(), "https://app.example.com/billing?tab=credit"
    for wrong in ("javascript:alert(1)", "/billing", "https://a.example/\n", "https://[", ""):
        assert ask(shop, tenant, "10", return_url=wrong).json()["field"] == "return_url"
    shop.control("controls", drop=1)
    topup = ask(shop, tenant, "10", "k", return_url=app).json()

    back = shop.pay(topup["checkout_url"]).headers["Location"]

    assert requests.get(back, allow_redirects=False, timeout=30).headers["Location"] == app
    assert shop.balance(tenant) == usd("10")
    assert ask(shop, tenant, "10", "k").status_code == 409


def test_an_idle_sweep_stays_well_inside_stripes_allowance(new_site, monkeypatch):
    site = new_site()
    account, tenant, reads = site.stripe_account, site.tenant("5", email="a@example.com"), []
    site.start_topup(tenant, "500", by_invoice=True)
    site.sql("UPDATE topups SET created_at = now() - interval '1 day'")
    memo, real = (
        stripe_events.sweep(account, stripe_events.sweep(account)),
        stripe.RequestsClient.request,
    )
    account.deployment = Deployment("stripe-test", account.currency)

    def counted(client, method, *rest):
        reads.append(method)
        return real(client, method, *rest)

    def minutes(count, memo):
        reads.clear()
        for _ in range(count):
            memo = stripe_events.sweep_when_due(account, memo | {"at": memo["at"] - 60})
        return reads.count("get")

    monkeypatch.setattr(stripe.RequestsClient, "request", counted)
    assert 0 < minutes(120, memo) * 12 * 31 <= 3000
    site.start_topup(tenant, "5")
    assert minutes(5, memo) == 5
