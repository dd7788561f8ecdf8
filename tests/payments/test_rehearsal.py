"""Payments through nothing but Stripe's own API, so that the same tests run against its test mode.

They always run against the stand-in. Set TURNLEDGER_TEST_STRIPE_KEY to an `sk_test_` key, and they
run against Stripe as well. No webhook is needed, because each step reads Stripe.
"""

import os
import secrets

import pytest

from engine.audit.against_stripe import compare_with_stripe
from engine.invoicing import collection
from engine.payments import auto_topup, plans, rehearsal, settlement, stripe_events
from engine.stripe_api import customers
from portal.actions import payments
from portal.actions.actor import Actor
from tests.harness import Site, event, eventually, turn, usd
from tests.payments.helpers import subscribe
from tests.postpaid.helpers import LAST, close, during, standing

KEY = os.environ.get("TURNLEDGER_TEST_STRIPE_KEY")
CODE = f"TRIAL{secrets.token_hex(4).upper()}"
NO_KEY = pytest.mark.skipif(not KEY, reason="TURNLEDGER_TEST_STRIPE_KEY is not set")


@pytest.fixture(scope="module", params=["sandbox", pytest.param("stripe-test", marks=NO_KEY)])
def merchant(request, postgres, tmp_path_factory):
    real = {"stripe_key": KEY, "stripe_webhook_secret": "whsec_unused"}
    settings = {"promotion_codes": CODE} | (real if request.param == "stripe-test" else {})
    site = Site(postgres, tmp_path_factory.mktemp("merchant"), payments=request.param, **settings)
    yield site
    site.close()


@pytest.fixture
def tenant(merchant):
    return merchant.tenant(email="rehearsal@example.com")


def card_of(site, tenant):
    attach = site.stripe_account.api.payment_methods.attach
    return attach("pm_card_visa", {"customer": site.customer(tenant)}).id


def settled(site, topup):
    return settlement.settle(site.stripe_account, topup.id)


def test_the_key_has_its_permissions(merchant):
    rehearsal.check_permissions(merchant.stripe_account)
    assert abs(rehearsal.clock_difference(merchant.stripe_account).total_seconds()) < 60


@pytest.mark.parametrize("save_card", [False, True])
def test_a_checkout_opens_and_expires_also_for_a_deleted_customer(merchant, tenant, save_card):
    api = merchant.stripe_account.api
    api.customers.delete(merchant.customer(tenant))
    topup = merchant.start_topup(tenant, "10", save_card=save_card)
    assert settled(merchant, topup).state == "awaiting_payment"

    api.checkout.sessions.expire(topup.session)

    assert settled(merchant, topup).state == "expired"


def test_a_trial_is_credited_in_one_call(merchant, tenant):
    api = merchant.stripe_account.api
    coupon = api.coupons.create({"amount_off": 500, "currency": "usd"}).id
    api.promotion_codes.create({"code": CODE, "promotion": {"type": "coupon", "coupon": coupon}})

    merchant.start_topup(tenant, "5", by_invoice=True, promotion_code=CODE)

    assert merchant.balance(tenant) == usd("5")


def test_an_invoice_is_paid_refunded_and_credited(merchant, tenant):
    api, topup = merchant.stripe_account.api, merchant.start_topup(tenant, "100", by_invoice=True)
    api.invoices.pay(topup.stripe_invoice, {"payment_method": card_of(merchant, tenant)})
    assert settled(merchant, topup).kept == usd("100")

    note = {"invoice": topup.stripe_invoice, "amount": 1000, "refund_amount": 1000}
    api.credit_notes.create(note)
    api.refunds.create({"payment_intent": settled(merchant, topup).payment_intent, "amount": 500})

    assert (settled(merchant, topup).state, merchant.balance(tenant)) == (
        "partly_refunded",
        usd("85"),
    )


def test_a_saved_card_is_charged_and_removed(merchant, tenant):
    api, card = merchant.stripe_account.api, card_of(merchant, tenant)
    # Only a browser can complete the Checkout that saves a card.
    saved = "UPDATE stripe_customers SET payment_method = %s, card_label = 'Visa' WHERE tenant = %s"
    merchant.sql(saved, [card, tenant.key])
    owner = Actor(merchant.runtime, "test")
    payments.set_auto_topup(owner, tenant, usd("5"), usd("10"), usd("50"))

    auto_topup.run(merchant.stripe_account)
    payments.remove_card(owner, tenant)

    assert (merchant.balance(tenant), api.payment_methods.retrieve(card).customer) == (
        usd("10"),
        None,
    )


def test_a_plan_credits_and_the_sweep_finds_it(merchant, tenant):
    account, customer = merchant.stripe_account, merchant.customer(tenant)
    default = {"default_payment_method": card_of(merchant, tenant)}
    account.api.customers.update(customer, {"invoice_settings": default})
    memo = stripe_events.sweep(account)

    plan = subscribe(merchant, customer, quantity=2)

    eventually(lambda: stripe_events.sweep(account, memo) and merchant.balance(tenant), 60)
    plans.credit(account, plan.latest_invoice)
    account.api.subscriptions.cancel(plan.id)
    assert merchant.balance(tenant) == usd("50")
    assert merchant.billing.debit([turn(tenant)])[0].receipt.balance == usd("49.90")


@pytest.mark.parametrize("fate", ["paid", "void", "uncollectible", "credited", "revised"])
def test_a_months_invoice_is_sent_and_followed(merchant, fate):
    account, tenant = merchant.stripe_account, merchant.tenant(postpaid=True, email="a@example.com")
    place = customers.Address("1 Main St", "Denver", "CO", "80202", "US")
    customers.set_address(account, tenant, place)
    merchant.billing.debit([event(tenant, 1200, occurred_at=during(LAST))])
    close(merchant, tenant, LAST)
    collection.send_due(account)
    sent, invoices = standing(merchant, tenant).sent, account.api.invoices
    assert (standing(merchant, tenant).state, sent.remaining) == ("open", usd("12"))

    if fate == "paid":
        invoices.pay(sent.stripe_id, {"paid_out_of_band": True})
    elif fate == "void":
        invoices.void_invoice(sent.stripe_id)
    elif fate == "uncollectible":
        invoices.mark_uncollectible(sent.stripe_id)
    elif fate == "credited":
        account.api.credit_notes.create({"invoice": sent.stripe_id, "amount": 1200})
    else:
        revise = {"from_invoice": {"action": "revision", "invoice": sent.stripe_id}}
        invoices.finalize_invoice(invoices.create(revise).id)
    collection.refresh(account, sent)

    assert standing(merchant, tenant).state == ("open" if fate == "revised" else fate)


def test_after_all_that_the_books_agree_with_stripe(merchant):
    assert merchant.faults() == compare_with_stripe(merchant.stripe_account) == []
