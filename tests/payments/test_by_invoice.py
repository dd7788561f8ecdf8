"""Top-ups that are paid by Stripe invoice: bank transfers and trials."""

import time

import pytest
import requests

from engine.audit.against_stripe import compare_with_stripe
from engine.payments import stripe_events
from tests.harness import race, usd
from tests.payments.helpers import ask, fail, fresh, kinds, refund, time_passes, words


@pytest.fixture
def tenant(shop):
    tenant = shop.tenant(email="ap@example.com")
    yield tenant
    shop.control("controls")
    assert shop.faults(tenant) == []
    assert [d for d in compare_with_stripe(shop.stripe_account) if d.key == tenant.key] == []


def at_stripe(site, tenant):
    return site.stripe_account.api.invoices.list({"customer": site.customer(tenant)}).data


def figures(site, tenant):
    found = "SELECT paid, discount, tax FROM payments WHERE tenant = %s ORDER BY confirmed_at"
    return site.sql(found, [tenant.key])


def test_an_owner_asks_for_an_invoice_and_it_credits_when_paid(shop, tenant):
    owner = shop.browser("owner", tenant)

    page = owner.submit(f"/t/{tenant.id}/topup", amount="2000", method="invoice")

    [invoice] = at_stripe(shop, tenant)
    assert (invoice.status, invoice.total, invoice.customer_email) == (
        "open",
        200_000,
        tenant.email,
    )
    assert ("The invoice has been sent" in words(page), shop.balance(tenant)) == (True, 0)
    shop.control(f"invoices/{invoice.id}/expire-link")
    shop.pay(owner.get(f"{page.url}/receipt").url)
    assert kinds(shop, tenant) == [("topup", "2000.00")]
    assert figures(shop, tenant) == [(usd("2000"), 0, 0)]


def test_an_invoice_needs_an_email_address(shop):
    reply = ask(shop, shop.tenant(), "50", method="invoice")
    assert (reply.status_code, "email address" in reply.text) == (422, True)


def test_a_trial_is_one_call_once_even_when_raced_and_with_no_webhook(shop):
    tenant = shop.tenant()
    shop.control("controls", drop=1)

    replies = race(
        4, lambda _: ask(shop, tenant, "5", "k", method="invoice", promotion_code="TRIAL5")
    )

    assert {(r.status_code, r.json()["status"]) for r in replies} == {(201, "paid")}
    trial = ask(shop, tenant, "5", "k", method="invoice", promotion_code="TRIAL5").json()
    assert (trial["status"], trial["purpose"]) == ("paid", "purchase")
    assert ask(shop, tenant, "5", method="invoice", promotion_code="TRIAL5").status_code == 422
    assert (shop.balance(tenant), figures(shop, tenant)) == (usd("5"), [(0, usd("5"), 0)])
    assert [invoice.status for invoice in at_stripe(shop, tenant)] == ["paid"]


@pytest.mark.parametrize(
    "call", ["POST /v1/invoices", "POST /v1/invoiceitems", "/finalize", "/send"]
)
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("resumed_by", ["the caller", "the worker"])
def test_a_failure_at_any_step_leaves_at_most_one_invoice(shop, tenant, call, when, resumed_by):
    fail(shop, call, when=when)
    assert ask(shop, tenant, "50", "k", method="invoice").status_code == 503
    shop.control("forget-keys")

    if resumed_by == "the caller":
        assert ask(shop, tenant, "50", "k", method="invoice").json()["state"] == "invoiced"
    else:
        time_passes(shop)
        stripe_events.sweep(shop.stripe_account, {"at": int(time.time()) + 3600})

    [topup] = shop.api.all(f"/v1/tenants/{tenant.id}/topups")
    payable = [invoice.total for invoice in at_stripe(shop, tenant) if invoice.status == "open"]
    begun = resumed_by == "the caller" or call != "POST /v1/invoices"
    assert (topup["state"], payable) == (("invoiced", [5000]) if begun else ("not_started", []))


def test_a_void_invoice_credits_nothing_and_a_written_off_one_can_still_be_paid(shop, tenant):
    api = shop.stripe_account.api
    void, late, waived = (shop.start_topup(tenant, n, by_invoice=True) for n in "123")

    api.invoices.void_invoice(void.stripe_invoice)
    api.invoices.mark_uncollectible(late.stripe_invoice)
    api.invoices.pay(late.stripe_invoice, {"paid_out_of_band": True})
    api.credit_notes.create({"invoice": waived.stripe_invoice, "amount": 300})

    assert [fresh(shop, each).state for each in (void, late, waived)] == ["void", "paid", "void"]
    assert (kinds(shop, tenant), figures(shop, tenant)) == ([("topup", "2.00")], [(usd("2"), 0, 0)])


def test_credit_notes_refunds_and_disputes_each_count_once(shop, tenant):
    api, topup = shop.stripe_account.api, shop.start_topup(tenant, "100", by_invoice=True)
    note = {"invoice": topup.stripe_invoice}
    api.credit_notes.create(note | {"amount": 1000})
    shop.pay(topup.checkout_url)
    topup = fresh(shop, topup)

    api.credit_notes.create(note | {"amount": 2000, "refund_amount": 2000})
    api.credit_notes.create(note | {"amount": 300, "out_of_band_amount": 300})
    refund(shop, topup, 400)
    dispute = shop.control(f"payment_intents/{topup.payment_intent}/dispute?amount=5000")
    shop.control(f"disputes/{dispute['id']}/won")

    assert kinds(shop, tenant) == [
        ("topup", "100.00"),
        *(("refund", amount) for amount in ("-10.00", "-20.00", "-3.00", "-4.00")),
        ("dispute", "-50.00"),
        ("reinstatement", "50.00"),
    ]


def test_a_revision_is_followed_and_one_for_another_amount_is_not_credited(shop):
    api, tenant = shop.stripe_account.api, shop.tenant(email="ap@example.com")
    same, other = (shop.start_topup(tenant, n, by_invoice=True) for n in ("40", "50"))
    for topup in (same, other):
        revise = {"action": "revision", "invoice": topup.stripe_invoice}
        revision = api.invoices.create({"from_invoice": revise})
        if topup is other:
            api.invoice_items.create({"invoice": revision.id, "amount": -4900})
        api.invoices.pay(api.invoices.finalize_invoice(revision.id).id)

    assert [fresh(shop, each).state for each in (same, other)] == ["paid", "mismatch"]
    assert shop.balance(tenant) == usd("40")


def test_an_invoice_marked_paid_under_the_minimum_is_neither_cash_nor_credit_nor_debt(shop, tenant):
    shop.control("controls", minimum=64)

    reply = ask(shop, tenant, "0.50", method="invoice")

    assert (reply.status_code, reply.json()["field"]) == (422, "amount")
    assert [invoice.status for invoice in at_stripe(shop, tenant)] == ["paid"]
    assert (shop.balance(tenant), figures(shop, tenant)) == (0, [])
    assert shop.stripe_account.api.customers.retrieve(shop.customer(tenant)).balance == 0


def test_only_money_is_cash_and_the_customers_discount_is_not_inherited(shop, tenant):
    api, customer = shop.stripe_account.api, shop.customer(tenant)
    coupon = api.coupons.create({"percent_off": 50}).id
    shop.control(f"customers/{customer}/discount?coupon={coupon}")
    for balance in (-3000, 40):
        api.customers.update(customer, {"balance": balance})
        shop.pay(shop.start_topup(tenant, "100", by_invoice=True).checkout_url)

    assert figures(shop, tenant) == [(usd("70"), usd("30"), 0), (usd("100"), 0, 0)]


def test_with_tax_an_invoice_needs_an_address_and_a_trial_does_not(new_site):
    site = new_site(stripe_tax="on").serve("--no-worker")
    tenant = site.tenant(email="ap@example.com")
    assert (
        ask(site, tenant, "5", method="invoice", promotion_code="TRIAL5").json()["status"] == "paid"
    )
    refused = ask(site, tenant, "100", method="invoice")
    assert (refused.status_code, "billing address" in refused.text) == (422, True)
    assert [invoice.status for invoice in at_stripe(site, tenant)] == ["paid"]

    place = {"line1": "1 Rue Haute", "city": "Lyon", "country": "FR"}
    site.browser("owner", tenant).submit(f"/t/{tenant.id}/billing-address", **place)
    requests.post(
        ask(site, tenant, "100", method="invoice").json()["checkout_url"],
        {"card_number": "4242424242424242"},
        timeout=30,
    )

    assert (site.balance(tenant), figures(site, tenant)[1]) == (
        usd("105"),
        (usd("110"), 0, usd("10")),
    )
