"""Plans in Stripe Billing, and the customers that they belong to."""

import pytest

from engine.audit.against_stripe import compare_with_stripe
from engine.payments import stripe_events
from tests.harness import race, unique, usd
from tests.payments.helpers import kinds, subscribe, time_passes, told, words


def drift(site, tenant):
    return [d.amount for d in compare_with_stripe(site.stripe_account) if d.key == tenant.key]


def adopt(site, tenant, customer, **more):
    change = {"stripe_customer": customer} | more
    return site.api.request("PATCH", f"/v1/tenants/{tenant.id}", change)


def test_each_paid_invoice_credits_what_its_price_names_times_the_quantity_once(shop):
    tenant, api = shop.tenant(), shop.stripe_account.api
    shop.control("controls", duplicate=1)
    plan = subscribe(shop, shop.customer(tenant), quantity=3)
    shop.control(f"subscriptions/{plan.id}/renew")
    failed = shop.control(f"subscriptions/{plan.id}/fail")["latest_invoice"]
    more = {"items": [{"id": plan["items"].data[0].id, "quantity": 4}]}
    api.subscriptions.update(plan.id, more | {"proration_behavior": "always_invoice"})
    subscribe(shop, shop.customer(tenant), credit=None)
    race(2, lambda _: stripe_events.sweep(shop.stripe_account))
    assert kinds(shop, tenant) == [("topup", "75.00")] * 2

    api.invoices.pay(failed)
    shop.control(f"subscriptions/{plan.id}/renew")

    assert shop.balance(tenant) == usd("325")
    assert {each["purpose"] for each in shop.api.all(f"/v1/tenants/{tenant.id}/topups")} == {"plan"}
    assert shop.faults(tenant) == drift(shop, tenant) == []


@pytest.mark.parametrize(
    ("cents", "cash", "given", "fee"),
    [(2000, "20", "5", "0"), (3000, "25", "0", "5"), (0, "0", "25", "0"), (40, "0", "25", "0")],
)
def test_only_money_that_came_is_cash(shop, cents, cash, given, fee):
    tenant = shop.tenant()
    subscribe(shop, shop.customer(tenant), cents)
    found = shop.sql("SELECT paid, discount, fee FROM payments WHERE tenant = %s", [tenant.key])
    assert (found, shop.balance(tenant)) == ([(usd(cash), usd(given), usd(fee))], usd("25"))


def test_a_refund_of_a_plan_takes_its_credit_back_in_proportion(shop):
    tenant = shop.tenant()
    subscribe(shop, shop.customer(tenant))
    [topup] = shop.api.all(f"/v1/tenants/{tenant.id}/topups")

    shop.stripe_account.api.refunds.create(
        {"payment_intent": topup["payment_intent"], "amount": 500}
    )

    assert kinds(shop, tenant) == [("topup", "25.00"), ("refund", "-6.25")]


def test_a_lost_webhook_is_drift_until_the_sweep_finds_it(shop):
    tenant, memo = shop.tenant(), stripe_events.sweep(shop.stripe_account)
    shop.control("controls", drop=1)
    subscribe(shop, shop.customer(tenant))
    assert drift(shop, tenant) == [usd("-25")]

    stripe_events.sweep(shop.stripe_account, memo)

    assert (shop.balance(tenant), drift(shop, tenant)) == (usd("25"), [])


def test_a_mistyped_credit_reaches_staff_and_is_credited_once_mended(shop):
    tenant, memo = shop.tenant(), stripe_events.sweep(shop.stripe_account)
    shop.control("controls", drop=1)
    price = subscribe(shop, shop.customer(tenant), credit="$25")["items"].data[0].price.id
    memo = stripe_events.sweep(shop.stripe_account, memo)
    assert (shop.balance(tenant), any(price in m for m in told(shop, None, "stripe.refused"))) == (
        0,
        True,
    )

    shop.stripe_account.api.prices.update(price, {"metadata": {"turnledger_credit": "25"}})
    time_passes(shop)
    stripe_events.sweep(shop.stripe_account, memo)

    assert shop.balance(tenant) == usd("25")


def test_a_customer_sees_the_plan_and_reaches_stripes_portal(shop):
    tenant = shop.tenant()
    subscribe(shop, shop.customer(tenant), nickname="Team <b>")
    owner, viewer = shop.browser("owner", tenant), shop.browser("viewer", tenant)

    page = words(viewer.get(f"/t/{tenant.id}/topup"))

    assert "Your plan Team <b>. Its latest payment added $25.00, for the period that ends" in page
    assert "Change or cancel" not in page
    assert "$20.00 a month" in words(owner.submit(f"/t/{tenant.id}/plan"))


def test_a_subscription_started_just_before_sign_up_credits_but_its_history_does_not(shop):
    customer = shop.stripe_account.api.customers.create({"name": "Early"}).id
    plan = subscribe(shop, customer)
    shop.sql(
        "UPDATE sandbox_objects SET body = jsonb_set(body, '{status_transitions,paid_at}', '1')"
        " WHERE id = %s",
        [plan.latest_invoice],
    )
    shop.control(f"subscriptions/{plan.id}/renew")
    new = {"id": unique("early"), "name": "Early", "stripe_customer": customer}

    replies = [shop.api.post("/v1/tenants", new) for _ in range(2)]
    stripe_events.sweep(shop.stripe_account)

    assert [(r.status_code, r.json()["stripe_customer"]) for r in replies] == [
        (201, customer),
        (200, customer),
    ]
    assert shop.api.get(f"/v1/tenants/{new['id']}/wallet").json()["balance"] == "25.00"


def test_a_customer_belongs_to_one_tenant_and_a_refusal_changes_nothing(shop):
    api, tenants = shop.stripe_account.api, [shop.tenant() for _ in range(4)]
    customer, spare = (api.customers.create({}).id for _ in range(2))

    replies = race(4, lambda n: adopt(shop, tenants[n], customer).status_code)

    assert sorted(replies) == [200, 409, 409, 409]
    winner, loser = tenants[replies.index(200)], tenants[replies.index(409)]
    for wrong, status in [(customer, 409), ("cus_nobody", 422), ("../charges", 422)]:
        assert adopt(shop, loser, wrong, name="Renamed").status_code == status
        new = {"id": "never", "name": "Never", "stripe_customer": wrong}
        assert shop.api.post("/v1/tenants", new).json()["field"] == "stripe_customer"
    assert shop.api.get("/v1/tenants/never").status_code == 404
    assert shop.api.get(f"/v1/tenants/{loser.id}").json()["name"] == loser.name

    # An invoice that credited one tenant does not credit the customer's next.
    subscribe(shop, customer)
    assert adopt(shop, winner, spare).ok
    assert adopt(shop, loser, customer).ok
    assert (shop.balance(winner), shop.balance(loser)) == (usd("25"), 0)
