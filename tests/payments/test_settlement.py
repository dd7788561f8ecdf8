"""A wallet agrees with Stripe, whatever Stripe sends, in whatever order, or fails to send."""

import json
import random
import time
from fractions import Fraction

import pytest
import requests
import stripe

from engine.audit.against_stripe import compare_with_stripe
from engine.audit.reconcile import reconcile
from engine.core.periods import utcnow
from engine.errors import Invalid, Unavailable
from engine.outcomes import Held
from engine.payments import settlement, stripe_events
from tests.harness import CARD, eventually, hold, race, turn, usd
from tests.payments.helpers import (
    BANK,
    DECLINED,
    DISPUTED,
    INQUIRY,
    SECRET,
    fresh,
    kinds,
    refund,
)


def dispute_of(site, topup):
    return (
        site.stripe_account.api.disputes.list({"payment_intent": topup.payment_intent}).data[0].id
    )


def webhook(site, about, secret=SECRET, at=None, **fields):
    body = json.dumps(
        {"id": "evt_1", "object": "event", "livemode": False, "data": {"object": about}} | fields
    )
    signature = stripe.WebhookSignature.generate_signature_header(body, secret, at)
    return requests.post(
        f"{site.url}/webhooks/stripe", body, headers={"Stripe-Signature": signature}, timeout=30
    )


def paid_unseen(site, tenant, amount, card=CARD):
    """Paid at Stripe, with every webhook lost."""
    site.control("controls", drop=1)
    topup = site.start_topup(tenant, amount)
    site.pay(topup.checkout_url, card)
    return topup, site.stripe_account.api.checkout.sessions.retrieve(topup.session).to_dict()


def test_a_repeated_request_opens_one_checkout_and_credits_once(shop):
    tenant = shop.tenant()

    def ask(amount):
        return shop.api.post(
            f"/v1/tenants/{tenant.id}/topups", {"amount": amount}, headers={"Idempotency-Key": "k"}
        )

    replies = race(5, lambda _: ask("100"))
    assert len({(r.status_code, r.json()["id"], r.json()["checkout_url"]) for r in replies}) == 1
    assert ask("50").status_code == 409
    for _ in range(2):
        assert shop.pay(replies[0].json()["checkout_url"]).status_code == 303

    assert kinds(shop, tenant) == [("topup", "100.00")]
    assert ask("100.00").json()["status"] == "paid"
    customer = shop.customer(tenant)
    assert len(shop.stripe_account.api.checkout.sessions.list({"customer": customer}).data) == 1


def test_one_payment_delivered_five_times_at_once_under_two_ids_is_credited_once(shop):
    tenant = shop.tenant("20")
    _, session = paid_unseen(shop, tenant, "30")

    replies = race(5, lambda n: webhook(shop, session, id=f"evt_{n % 2}"))

    assert ({reply.status_code for reply in replies}, shop.balance(tenant)) == ({200}, usd("50"))


def test_nothing_is_credited_on_a_bad_signature_or_on_the_webhooks_word(shop):
    tenant = shop.tenant()
    _, paid = paid_unseen(shop, tenant, "30")
    unpaid = shop.start_topup(tenant, "40")
    lie = paid | {"id": unpaid.session, "metadata": {"turnledger_topup": unpaid.id}}

    for secret, at in [("", None), ("whsec_wrong", None), (SECRET, int(time.time()) - 400)]:
        assert webhook(shop, paid, secret, at).status_code == 400
    for body in (b"{}", b"\xff"):
        assert requests.post(f"{shop.url}/webhooks/stripe", body, timeout=30).status_code == 400
    for about, fields in [
        (lie, {}),
        (paid, {"livemode": True}),
        (paid | {"metadata": {}, "payment_intent": "pi_theirs"}, {}),
        (paid | {"metadata": {"turnledger_topup": "top_0000000abcdef"}}, {}),
        ({"object": "invoice", "id": "in_theirs"}, {}),
    ]:
        assert webhook(shop, about, **fields).status_code == 200
    assert requests.get(f"{shop.url}/checkout/{unpaid.id}/return", timeout=30).ok

    assert shop.balance(tenant) == 0


@pytest.mark.parametrize(
    "change",
    [
        {"amount_subtotal": 100, "amount_total": 100},
        {"currency": "eur"},
        {"livemode": True},
        {"amount_total": 1},
    ],
)
def test_a_payment_in_another_amount_currency_or_mode_is_not_credited(shop, change):
    tenant = shop.tenant()
    topup, _ = paid_unseen(shop, tenant, "30")
    shop.sql(
        "UPDATE sandbox_objects SET body = body || %s WHERE id = %s",
        [json.dumps(change), topup.session],
    )

    assert settlement.settle(shop.stripe_account, topup.id).status == "mismatch"
    assert shop.balance(tenant) == 0


def test_the_return_from_checkout_and_the_sweep_each_find_a_lost_webhook(shop):
    tenant, memo = shop.tenant(), stripe_events.sweep(shop.stripe_account)
    first, _ = paid_unseen(shop, tenant, "10")
    paid_unseen(shop, tenant, "20", DISPUTED)
    assert shop.balance(tenant) == 0

    assert (
        "Payment received"
        in requests.get(f"{shop.url}/checkout/{first.id}/return", timeout=30).text
    )
    refund(shop, fresh(shop, first), 400)
    assert shop.balance(tenant) == usd("10")
    shop.control("controls", failures=[{"call": "GET /v1/refunds"}])
    stripe_events.sweep(shop.stripe_account, stripe_events.sweep(shop.stripe_account, memo))

    assert sorted(kinds(shop, tenant)) == [
        ("dispute", "-20.00"),
        ("refund", "-4.00"),
        ("topup", "10.00"),
        ("topup", "20.00"),
    ]


def test_declined_delayed_failed_and_expired_payments(shop):
    tenant = shop.tenant()
    declined, slow, bounced, abandoned = (shop.start_topup(tenant, n) for n in "1234")

    assert "declined" in shop.pay(declined.checkout_url, DECLINED).text
    for topup in (slow, bounced):
        shop.pay(topup.checkout_url, BANK)
    assert [fresh(shop, t).status for t in (declined, slow)] == ["open", "processing"]
    assert shop.balance(tenant) == 0

    shop.control(f"payment_intents/{fresh(shop, slow).payment_intent}/succeed")
    shop.control(f"payment_intents/{fresh(shop, bounced).payment_intent}/fail")
    shop.stripe_account.api.checkout.sessions.expire(abandoned.session)
    shop.pay(abandoned.checkout_url)

    assert [fresh(shop, t).status for t in (slow, bounced, abandoned)] == [
        "paid",
        "failed",
        "expired",
    ]
    assert kinds(shop, tenant) == [("topup", "2.00")]


def test_a_refund_of_spent_credit_stops_the_guard_until_it_is_covered(shop):
    tenant = shop.tenant()
    topup = shop.top_up(tenant, "10")
    shop.billing.debit([turn(tenant, "8")])

    refund(shop, topup)

    assert shop.balance(tenant) == usd("-8")
    assert shop.billing.hold(hold(tenant)).code == "insufficient_balance"
    assert shop.billing.debit([turn(tenant)])[0].code == "insufficient_balance"
    shop.top_up(tenant, "9")
    assert isinstance(shop.billing.hold(hold(tenant)), Held)
    assert shop.faults(tenant) == []


def test_failed_refunds_inquiries_and_disputes_won_and_lost(shop):
    tenant = shop.tenant()
    topup = shop.top_up(tenant, "100", INQUIRY)
    failing = refund(shop, topup, 1000)
    refund(shop, topup, 3000)
    shop.control(f"refunds/{failing}/fail")
    shop.control(f"disputes/{dispute_of(shop, topup)}/needs_response")
    shop.control(f"disputes/{dispute_of(shop, topup)}/won")
    shop.control(f"payment_intents/{topup.payment_intent}/dispute?amount=500")
    shop.control(f"disputes/{dispute_of(shop, topup)}/lost")

    assert kinds(shop, tenant) == [
        ("topup", "100.00"),
        ("refund", "-10.00"),
        ("refund", "-30.00"),
        ("reinstatement", "10.00"),
        ("dispute", "-70.00"),
        ("reinstatement", "70.00"),
        ("dispute", "-5.00"),
    ]
    assert shop.faults(tenant) == []


def test_only_listed_fixed_amount_codes_are_accepted_once_for_each_tenant(shop):
    api, tenant = shop.stripe_account.api, shop.tenant()
    for code, terms in [
        ("HALF", {"percent_off": 50}),
        ("EUROS", {"amount_off": 100, "currency": "eur"}),
        ("UNLISTED", {"amount_off": 100, "currency": "usd"}),
    ]:
        promotion = {"type": "coupon", "coupon": api.coupons.create(terms).id}
        api.promotion_codes.create({"code": code, "promotion": promotion})
        with pytest.raises(Invalid, match="not valid"):
            shop.start_topup(tenant, "20", promotion_code=code)

    abandoned = shop.start_topup(tenant, "20", promotion_code="TRIAL5")
    trial = shop.top_up(tenant, "5", promotion_code=" trial5 ")
    shop.pay(abandoned.checkout_url)

    assert (trial.status, trial.payment_intent, shop.balance(tenant)) == ("paid", None, usd("5"))
    with pytest.raises(Invalid, match="already been used"):
        shop.start_topup(tenant, "20", promotion_code="TRIAL5")
    assert shop.sql("SELECT paid, discount FROM payments WHERE tenant = %s", [tenant.key]) == [
        (0, usd("5"))
    ]


def test_tax_is_never_credit_and_reversals_are_in_proportion(new_site):
    site = new_site(stripe_tax="on").serve("--no-worker")
    tenant = site.tenant()
    topup = site.top_up(tenant, "25", promotion_code="TRIAL5")
    assert site.sql("SELECT paid, tax FROM payments") == [(usd("22"), usd("2"))]

    refund(site, topup, 1100)
    refund(site, topup)

    assert kinds(site, tenant) == [("topup", "25.00"), ("refund", "-12.50"), ("refund", "-12.50")]


@pytest.mark.parametrize("call", ["POST /v1/customers", "POST /v1/checkout/sessions"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_checkout_recovers_from_a_stored_500_without_a_second_object(shop, call, when):
    tenant = shop.tenant()
    shop.control("controls", failures=[{"call": call, "when": when}])
    with pytest.raises(Unavailable):
        shop.start_topup(tenant, "5", idempotency_key="k")

    topup = shop.start_topup(tenant, "5", idempotency_key="k")

    customers = [
        c
        for c in shop.stripe_account.api.customers.list().data
        if c.metadata["tenant"] == tenant.id
    ]
    [session] = shop.stripe_account.api.checkout.sessions.list({"customer": customers[0].id}).data
    assert (len(customers), session.id) == (1, topup.session)


def implied_by_stripe(api, session_id):
    """What a payment is worth, worked out from Stripe's objects alone."""
    session = api.checkout.sessions.retrieve(session_id)
    if session.payment_status == "unpaid":
        return 0
    back = 0
    if intent := session.payment_intent:
        back += sum(
            r.amount
            for r in api.refunds.list({"payment_intent": intent}).data
            if r.status != "failed"
        )
        for dispute in api.disputes.list({"payment_intent": intent}).data:
            back -= sum(entry["amount"] for entry in dispute.to_dict()["balance_transactions"])
    face = session.amount_subtotal * 10**7
    return face - int(face * min(Fraction(back, session.amount_total or 1), 1))


@pytest.mark.parametrize("seed", range(4))
def test_random_histories_with_unreliable_webhooks_end_as_stripe_implies(new_site, seed):
    site = new_site(stripe_tax="on" if seed % 2 else "off").serve("--no-worker")
    chance, api, memo = (
        random.Random(seed),
        site.stripe_account.api,
        stripe_events.sweep(site.stripe_account),
    )
    site.control("controls", hold=True, shuffle=True, duplicate=0.4, drop=0.5, seed=seed)
    tenants, topups = [site.tenant() for _ in range(3)], []
    outcomes = [
        "needs_response",
        "under_review",
        "won",
        "lost",
        "warning_closed",
        "appeal_under_review",
    ]

    def any_of(service):
        return chance.choice([item.id for item in service.list({"limit": 100}).data] or ["none"])

    for step in range(90):
        deed = chance.choice(
            [
                "pay",
                "pay",
                "refund",
                "refund",
                "dispute",
                "move",
                "move",
                "fail",
                "bank",
                "flush",
                "spend",
            ]
        )
        if deed == "pay":
            code = "TRIAL5" if len(topups) < 3 else None
            amount = "5" if step == 0 else f"{chance.randint(600, 9999) / 100:.2f}"
            topups.append(site.start_topup(tenants[len(topups) % 3], amount, promotion_code=code))
            site.pay(
                topups[-1].checkout_url,
                chance.choice([CARD, CARD, CARD, DISPUTED, INQUIRY, BANK, DECLINED]),
            )
        elif deed == "spend":
            site.billing.debit([turn(chance.choice(tenants), "7")])
        else:
            # Stripe refuses the steps that make no sense, which leaves a valid history.
            intent, cents = any_of(api.payment_intents), chance.randint(1, 6000)
            site.stripe.post(
                {
                    "refund": f"/v1/refunds?payment_intent={intent}&amount={cents // 3 + 1}",
                    "dispute": f"/sandbox/payment_intents/{intent}/dispute?amount={cents}",
                    "move": f"/sandbox/disputes/{any_of(api.disputes)}/{chance.choice(outcomes)}",
                    "fail": f"/sandbox/refunds/{any_of(api.refunds)}/fail",
                    "bank": f"/sandbox/payment_intents/{intent}/{chance.choice(['succeed', 'fail'])}",
                    "flush": "/sandbox/flush",
                }[deed]
            )

    race(
        2, lambda n: site.control("flush") if n else stripe_events.sweep(site.stripe_account, memo)
    )

    for tenant in tenants:
        [(spent,)] = site.sql(
            "SELECT coalesce(sum(charge), 0) FROM usage_events WHERE tenant = %s", [tenant.key]
        )
        worth = sum(implied_by_stripe(api, t.session) for t in topups if t.tenant_key == tenant.key)
        assert site.balance(tenant) == worth - spent
    running = site.sql(
        """SELECT kind, sum(e.amount) OVER (PARTITION BY e.tenant, topup_id ORDER BY e.id), t.amount
           FROM ledger_entries e JOIN topups t ON t.tenant = e.tenant AND t.id = topup_id"""
    )
    assert {kind for kind, _, _ in running} >= {"topup", "refund", "dispute"}
    assert all(0 <= net <= face for _, net, face in running)
    assert site.faults() == reconcile(site.stripe_account, utcnow()).drifts == []


def test_the_worker_inside_serve_sweeps_and_the_stand_in_survives_a_restart(new_site):
    site = new_site().serve("--no-worker")
    tenant = site.tenant()
    paid_unseen(site, tenant, "10")
    waiting = site.start_topup(tenant, "5")
    site.control("controls")
    site.server.stop()

    site.serve()

    eventually(lambda: site.balance(tenant) == usd("10"))
    site.pay(waiting.checkout_url)
    assert site.balance(tenant) == usd("15")


def test_a_credit_stands_when_collecting_unpaid_turns_fails(shop, monkeypatch):
    tenant = shop.tenant()
    topup, _ = paid_unseen(shop, tenant, "30")
    monkeypatch.setattr(shop.runtime.payments_billing, "collect_unpaid", lambda *_: 1 / 0)

    assert settlement.settle(shop.stripe_account, topup.id).status == "paid"
    assert shop.balance(tenant) == usd("30")


def test_one_payment_that_cannot_be_read_waits_and_stops_no_other(shop):
    tenant, memo = shop.tenant(), stripe_events.sweep(shop.stripe_account)
    before, broken, after = (paid_unseen(shop, tenant, amount)[0] for amount in "124")
    change = "UPDATE sandbox_objects SET body = body || %s WHERE id = %s"
    shop.sql(change, ['{"amount_total": null}', broken.session])

    memo = stripe_events.sweep(shop.stripe_account, memo)

    assert [fresh(shop, each).status for each in (before, broken, after)] == [
        "paid",
        "open",
        "paid",
    ]
    waiting = shop.sql("SELECT subject FROM stripe_reads WHERE problem IS NOT NULL")
    assert waiting == [(broken.id,)]
    assert f"Reading {broken.id} at Stripe" in shop.browser("support").get("/staff/").text
    shop.sql(change, ['{"amount_total": 200}', broken.session])
    stripe_events.sweep(shop.stripe_account, memo)
    assert shop.balance(tenant) == usd("7")


def test_the_comparison_with_stripe_raises_when_stripe_is_down(shop):
    shop.control("controls", failures=[{"call": "GET /v1/refunds"}])
    with pytest.raises(Unavailable):
        compare_with_stripe(shop.stripe_account)
