"""What becomes of an invoice at Stripe, and what its customer is told in each state."""

from contextlib import contextmanager

import pytest
import requests

from engine.audit.against_stripe import compare_with_stripe
from engine.billing import Billing
from engine.core.periods import DAY, start_of, utcnow
from engine.invoicing import collection
from engine.invoicing.invoices import InvoiceState
from engine.outcomes import Held
from engine.payments import stripe_events
from engine.tenants import tenants
from tests.harness import Site, event, hold, usd
from tests.payments.helpers import DECLINED, told, words
from tests.postpaid.helpers import LAST, SECOND, THIRD, close, during, listed, postpaid, standing

# The badge, part of the sentence, the API's status, and whether it can be paid.
WORDS = {
    "carried": ("Carried forward", "too small to charge", "carried", False),
    "needs_email": ("Needs an email address", "has no email address. Add one", "open", False),
    "needs_address": ("Needs a billing address", "needs a billing address. Add one", "open", False),
    "sending": ("Being sent", "on its way by email", "open", False),
    "open": ("Open", "$12.00 is due by", "open", True),
    "payment_failed": ("Payment failed", "did not go through. $12.00 is still due", "failed", True),
    "overdue": ("Overdue", "New work is refused until it is paid", "open", True),
    "uncollectible": ("Written off", "but $12.00 is still owed", "uncollectible", True),
    "paid": ("Paid", "This has been paid", "paid", False),
    "deferred": ("Carried forward", "Stripe adds it to a later invoice", "carried", False),
    "credited": ("Credited", "A credit note cancelled the whole amount", "void", False),
    "partly_refunded": ("Partly refunded", "$2.00 has been refunded", "paid", False),
    "refunded": ("Refunded", "$12.00 has been refunded", "paid", False),
    "disputed": ("Disputed", "is holding $12.00", "paid", False),
    "charged_back": ("Charged back", "by returning $12.00", "paid", False),
    "void": ("Void", "cancelled. There is nothing to pay", "void", False),
}


@pytest.fixture(scope="module")
def office(postgres, tmp_path_factory):
    site = Site(postgres, tmp_path_factory.mktemp("office"))
    yield site.serve("--no-worker")
    site.close()


@contextmanager
def controlled(site, **controls):
    site.control("controls", **controls)
    yield
    site.control("controls")


def invoiced(site, cents=1200, send=True, **options):
    tenant = postpaid(site, **options)
    site.billing.debit([event(tenant, cents, occurred_at=during(LAST))])
    close(site, tenant, LAST)
    if send:
        collection.send_due(site.stripe_account)
    return tenant


def drift(site, tenant):
    return [str(d) for d in compare_with_stripe(site.stripe_account) if d.key == tenant.key]


def bring_about(site, state):
    api = site.stripe_account.api
    with controlled(site, minimum=5000 if state == "deferred" else None):
        email = {"email": None} if state == "needs_email" else {}
        tenant = invoiced(site, 12 if state == "carried" else 1200, state != "sending", **email)
    sent = standing(site, tenant).sent
    if state in ("paid", "payment_failed"):
        site.pay(sent.hosted_url, *([DECLINED] if state == "payment_failed" else []))
    elif state == "overdue":
        past = "UPDATE invoice_collections SET due_at = now() - interval '1 hour' WHERE tenant = %s"
        site.sql(past, [tenant.key])
    elif state in ("void", "uncollectible"):
        (api.invoices.void_invoice if state == "void" else api.invoices.mark_uncollectible)(
            sent.stripe_id
        )
    elif state == "credited":
        api.credit_notes.create({"invoice": sent.stripe_id, "amount": 1200})
    elif state in ("partly_refunded", "refunded", "disputed", "charged_back"):
        site.pay(sent.hosted_url)
        intent = (
            api.invoice_payments.list({"invoice": sent.stripe_id}).data[0].payment.payment_intent
        )
        if state.endswith("refunded"):
            api.refunds.create(
                {"payment_intent": intent, "amount": 1200 if state == "refunded" else 200}
            )
        elif (dispute := site.control(f"payment_intents/{intent}/dispute")) and state != "disputed":
            site.control(f"disputes/{dispute['id']}/lost")
    return tenant


@pytest.mark.parametrize("state", list(map(str, InvoiceState)))
def test_an_invoice_says_what_is_so(office, new_site, state):
    site = new_site(stripe_tax="on").serve("--no-worker") if state == "needs_address" else office
    tenant, (badge, sentence, status, payable) = bring_about(site, state), WORDS[state]
    [invoice], owner = listed(site, tenant), site.browser("owner", tenant)

    page = words(owner.get(f"/t/{tenant.id}/invoices/{invoice['id']}"))

    assert (invoice["state"], invoice["status"]) == (state, status)
    assert f"Invoice for {LAST:%B %Y} {badge}" in page
    assert (sentence in page, "Pay at Stripe" in page) == (True, payable)
    owed = "12.00" if payable or status == "open" else "0.00"
    assert (f"Left to pay${owed}" in page, invoice["owed"]) == (True, owed)
    assert badge in words(owner.get(f"/t/{tenant.id}/invoices"))
    # The guard refuses just those that the API calls overdue, now and once the due date has passed.
    later = Billing(site.runtime.ingest, lambda: utcnow() + 31 * DAY)
    allowed = [isinstance(each.hold(hold(tenant)), Held) for each in (site.billing, later)]
    assert (allowed, invoice["overdue"]) == ([state != "overdue", not payable], state == "overdue")
    assert drift(site, tenant) == []


def test_a_paid_revision_pays_our_invoice_though_every_webhook_is_lost(office):
    api, memo = office.stripe_account.api, stripe_events.sweep(office.stripe_account)
    tenant = invoiced(office)
    with controlled(office, drop=1):
        revise = {"action": "revision", "invoice": standing(office, tenant).sent.stripe_id}
        revision = api.invoices.create({"from_invoice": revise}).id
        api.invoice_items.create({"invoice": revision, "amount": -200})
        api.invoices.pay(api.invoices.finalize_invoice(revision).id)
    assert len(drift(office, tenant)) == 1

    stripe_events.sweep(office.stripe_account, memo)

    [invoice] = listed(office, tenant)
    page = words(office.browser("viewer", tenant).get(f"/t/{tenant.id}/invoices/{invoice['id']}"))
    assert (invoice["status"], "Revised to$10.00" in page, drift(office, tenant)) == (
        "paid",
        True,
        [],
    )


def test_credit_notes_lower_what_is_owed_and_one_that_was_missed_is_drift(office):
    api, tenant = office.stripe_account.api, invoiced(office)
    note = {"invoice": standing(office, tenant).sent.stripe_id}
    first = api.credit_notes.create(note | {"amount": 500})
    assert listed(office, tenant)[0]["owed"] == "7.00"
    api.credit_notes.void_credit_note(first.id)
    assert listed(office, tenant)[0]["owed"] == "12.00"
    api.invoices.pay(note["invoice"])

    with controlled(office, drop=1):
        api.credit_notes.create(note | {"amount": 1200, "out_of_band_amount": 1200})

    assert ["(credited)" in each for each in drift(office, tenant)] == [True]
    stripe_events.sweep(office.stripe_account)
    assert (listed(office, tenant)[0]["state"], drift(office, tenant)) == ("credited", [])


def test_the_pay_link_is_fetched_on_the_click(office):
    tenant = invoiced(office)
    sent = standing(office, tenant).sent
    office.control(f"invoices/{sent.stripe_id}/expire-link")
    assert requests.get(sent.hosted_url, timeout=30).status_code == 410

    path = f"/t/{tenant.id}/invoices/{listed(office, tenant)[0]['id']}/pay"
    office.pay(office.browser("viewer", tenant).get(path).url)

    assert listed(office, tenant)[0]["status"] == "paid"


def test_the_customer_is_reminded_before_work_is_refused_and_told_when_it_is(office):
    tenant, paid = invoiced(office), bring_about(office, "paid")

    def after(days):
        for _ in range(2):
            collection.remind(office.stripe_account, utcnow() + days * DAY)
        return [len(told(office, tenant, f"invoice.{kind}")) for kind in ("due_soon", "overdue")]

    assert [after(24), after(26), after(29), after(31), after(60)] == [
        [0, 0],
        *[[1, 0]] * 2,
        *[[1, 1]] * 2,
    ]
    assert (
        "If it is unpaid then, new work is refused" in told(office, tenant, "invoice.due_soon")[0]
    )
    assert told(office, paid, "invoice.due_soon") + told(office, paid, "invoice.overdue") == []


def test_an_invoice_waits_for_the_address_that_tax_needs(new_site):
    site = new_site(stripe_tax="on").serve("--no-worker")
    tenant = invoiced(site)
    owner, path = site.browser("owner", tenant), f"/t/{tenant.id}/billing-address"
    assert ["billing address" in each for each in told(site, tenant, "invoice.waiting")] == [True]
    place = {"line1": "1 Main St", "city": "Denver", "country": "US"}
    assert "cannot place this address" in words(owner.submit(path, **place))

    assert "The address is saved" in words(owner.submit(path, **place, postal_code="80202"))
    collection.send_due(site.stripe_account)

    assert [(i["state"], i["amount_due"], i["owed"]) for i in listed(site, tenant)] == [
        ("open", "12.00", "13.20")
    ]
    assert drift(site, tenant) == []


def test_an_invoice_reaches_a_new_customer_if_the_old_one_was_deleted(office):
    tenant = invoiced(office, send=False)
    office.stripe_account.api.customers.delete(office.customer(tenant))
    collection.send_due(office.stripe_account)
    assert standing(office, tenant).state == "open"


def test_one_invoice_that_cannot_be_sent_stops_no_other(office, monkeypatch):
    collection.send_due(office.stripe_account)
    broken, sound = invoiced(office, send=False), invoiced(office, send=False)
    real = collection.stripe_invoices.issue
    monkeypatch.setattr(
        collection.stripe_invoices,
        "issue",
        lambda account, tenant, *rest: (
            1 / (tenant.id != broken.id) and real(account, tenant, *rest)
        ),
    )

    collection.send_due(office.stripe_account)

    assert [standing(office, each).state for each in (broken, sound)] == ["sending", "open"]
    page = office.browser("support").get(
        f"/t/{broken.id}/invoices/{listed(office, broken)[0]['id']}"
    )
    assert "Not sent yet. An unforeseen error" in words(page)


def test_no_invoice_is_issued_for_a_month_before_the_tenant_existed_or_was_postpaid(office):
    new, switched, old = postpaid(office), office.tenant(), postpaid(office)
    with office.staff() as tx:
        tenants.set_postpaid(tx, switched, True)
    for tenant in (switched, old):
        tenant.created_at = start_of(THIRD, tenant.zone)

    issued = [close(office, tenant, LAST) for tenant in (new, switched, old)]

    assert [invoice and invoice.total for invoice in issued] == [None, None, 0]


def test_closing_a_later_month_first_closes_the_earlier_one_and_calls_nothing_late(office):
    tenant = postpaid(office)
    office.billing.debit(
        [event(tenant, n, occurred_at=during(m)) for m, n in [(SECOND, 100), (LAST, 200)]]
    )

    ran = office.cli("close", "--period", f"{LAST:%Y-%m}", "--tenant", tenant.id)

    assert ran.stdout.count(" due") == 2
    assert [
        (
            invoice["period"],
            usd(invoice["total"]),
            [line["adjustment"] for line in invoice["lines"]],
        )
        for invoice in listed(office, tenant)
    ] == [(f"{LAST:%Y-%m}", usd("2"), [False]), (f"{SECOND:%Y-%m}", usd("1"), [False])]
    rows = office.api.all(f"/v1/tenants/{tenant.id}/usage")
    assert ({row["late"] for row in rows}, len({row["invoice_id"] for row in rows})) == ({False}, 2)
