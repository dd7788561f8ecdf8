"""Month close, late adjustments and Stripe's invoices."""

import random
import subprocess
import sys
import threading
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest

from engine.audit.reconcile import reconcile
from engine.billing import Billing
from engine.core.periods import DAY, day_of, month_of, next_month, start_of, utcnow
from engine.errors import Invalid
from engine.invoicing import closing
from engine.invoicing import collection as invoicing
from engine.outcomes import Billed
from engine.pricing import changes
from tests.harness import event, eventually, hold, race, turn, unique, usd
from tests.postpaid.helpers import LAST, SECOND, THIRD, THIS, close, during, listed, postpaid


def test_postpaid_usage_accrues_and_nothing_is_both_debited_and_invoiced(site):
    tenant = site.tenant("25")
    when = {"occurred_at": during(LAST).isoformat()}

    def post(billing):
        site.api.request("PATCH", f"/v1/tenants/{tenant.id}", {"billing": billing})
        return site.api.post("/v1/turns", turn(tenant, "2", **when)), site.api.post(
            "/v1/events", event(tenant, 100, **when)
        )

    accrued = post("postpaid")[1].json()
    assert (accrued["charge"], accrued["balance"], accrued["ledger_entry_id"]) == (
        "1.00",
        None,
        None,
    )
    assert post("prepaid")[1].json()["balance"] == "22.00"
    assert site.wallet(tenant).unbilled == usd("3")

    assert site.cli("close", "--period", f"{LAST:%Y-%m}", "--tenant", tenant.id).returncode == 0

    [invoice] = listed(site, tenant)
    assert [(line["units"], line["amount"]) for line in invoice["lines"]] == [
        (100, "1.00"),
        (1, "2.00"),
    ]
    rows = site.api.all(f"/v1/tenants/{tenant.id}/usage")
    assert Counter((r["invoice_id"], r["ledger_entry_id"] is None) for r in rows) == {
        (invoice["id"], True): 2,
        (None, False): 2,
    }
    assert (site.balance(tenant), site.wallet(tenant).unbilled, site.faults(tenant)) == (
        usd("22"),
        0,
        [],
    )


def test_a_balance_is_untouched_by_new_prices_and_a_close(site):
    tenant = site.tenant("25")
    site.api.post("/v1/meters", {"event_type": unique("meter"), "unit_price": "3"})
    assert site.cli("close", "--period", f"{LAST:%Y-%m}", "--tenant", tenant.id).returncode == 0
    assert (site.balance(tenant), listed(site, tenant)) == (usd("25"), [])


def test_june_in_paris_closed_early_again_and_twice_at_once_is_one_invoice(site):
    tenant, june = postpaid(site, timezone="Europe/Paris"), date(2026, 6, 1)
    midnight = datetime(2026, 6, 30, 22, tzinfo=UTC)
    engine = Billing(site.runtime.ingest, lambda: midnight)
    engine.debit(
        [event(tenant, 100, occurred_at=midnight - timedelta(microseconds=1)), event(tenant, 7)]
    )
    with pytest.raises(Invalid, match="has not ended"):
        close(site, tenant, june, midnight - timedelta(seconds=1))

    made = race(2, lambda _: close(site, tenant, june, midnight + timedelta(minutes=30)))
    made += [
        close(site, tenant, month, midnight + timedelta(minutes=150))
        for month in (june, date(2026, 5, 1))
    ]

    assert [invoice.total for invoice in made if invoice] == [usd("1")]
    assert site.wallet(tenant).unbilled == usd("0.07")


def test_close_exits_1_for_a_month_that_has_not_ended(site):
    result = site.cli(
        "close", "--period", f"{next_month(THIS):%Y-%m}", "--tenant", postpaid(site).id
    )
    assert (result.returncode, "has not ended" in result.stderr) == (1, True)


def test_a_late_event_is_an_adjustment_at_the_price_of_its_own_time(site):
    tenant, meter = postpaid(site), unique("scan")
    with site.staff() as tx:
        changes.add_meter(tx, meter, "0.10")
    site.billing.debit([event(tenant, 10, event_type=meter, occurred_at=during(THIRD))])
    close(site, tenant, THIRD)
    close(site, tenant, SECOND)
    closed = listed(site, tenant)
    site.api.post("/v1/meters", {"event_type": meter, "unit_price": "9"})

    site.billing.debit([event(tenant, 30, "late", event_type=meter, occurred_at=during(THIRD))])
    close(site, tenant, LAST)

    latest, *earlier = listed(site, tenant)
    assert earlier == closed
    line = {"period": f"{THIRD:%Y-%m}", "adjustment": True, "units": 30, "amount": "3.00"}
    assert [each.items() >= line.items() for each in latest["lines"]] == [True]
    [row] = site.api.all(f"/v1/tenants/{tenant.id}/usage", late="true")
    assert (row["event_id"], row["invoice_id"], row["invoiced_at"]) == (
        "late",
        latest["id"],
        latest["closed_at"],
    )


def test_fractions_of_a_cent_and_small_totals_carry_forward(site):
    tenant = postpaid(site)
    for month, cost in [(THIRD, "0.304"), (SECOND, "0.203"), (LAST, "0.995")]:
        site.billing.debit([turn(tenant, cost, occurred_at=during(month))])
        close(site, tenant, month)

    assert [
        (i["status"], i["total"], i["amount_due"], i["carried_out"]) for i in listed(site, tenant)
    ] == [
        ("open", "0.995", "1.00", "0.002"),
        ("open", "0.203", "0.50", "0.007"),
        ("carried", "0.304", "0.00", "0.304"),
    ]


def test_an_invoice_waits_for_an_email_is_sent_and_its_fate_comes_back(site):
    tenant = postpaid(site, email=None)
    site.billing.debit([event(tenant, 1234, occurred_at=during(LAST))])
    close(site, tenant, LAST)
    invoicing.send_due(site.stripe_account)
    assert (
        "no email address"
        in site.browser("support")
        .get(f"/t/{tenant.id}/invoices/{listed(site, tenant)[0]['id']}")
        .text
    )

    site.api.request("PATCH", f"/v1/tenants/{tenant.id}", {"email": "ap@example.com"})
    invoicing.send_due(site.stripe_account)

    [sent] = site.stripe_account.api.invoices.list({"customer": site.customer(tenant)}).data
    assert (sent.status, sent.total, sent.collection_method, sent.customer_email) == (
        "open",
        1234,
        "send_invoice",
        "ap@example.com",
    )
    assert (len(sent.lines.data), round((sent.due_date - sent.created) / 86_400)) == (1, 30)
    site.pay(sent.hosted_invoice_url, "4000000000000002")
    assert listed(site, tenant)[0]["status"] == "failed"
    overdue = Billing(site.runtime.ingest, lambda: utcnow() + 31 * DAY)
    assert "overdue" in overdue.hold(hold(tenant)).detail
    site.pay(sent.hosted_invoice_url)
    assert (listed(site, tenant)[0]["status"], overdue.hold(hold(tenant)).amount) == (
        "paid",
        usd("0.10"),
    )


def test_the_worker_closes_an_hour_after_the_month_and_one_failure_stops_no_other(
    new_site, monkeypatch
):
    site = new_site()
    broken, tokyo, lima = (
        postpaid(site, timezone=zone) for zone in ("UTC", "Asia/Tokyo", "America/Lima")
    )
    site.billing.debit([event(tokyo, 100, occurred_at=during(LAST)), event(tokyo, 1)])
    month = month_of(day_of(tokyo.created_at, tokyo.zone))
    end, real = start_of(next_month(month), tokyo.zone), closing.usage_lines
    monkeypatch.setattr(
        closing,
        "usage_lines",
        lambda tx, t, *rest: 1 / 0 if t.id == broken.id else real(tx, t, *rest),
    )

    def run(now):
        return {
            c.tenant.id: [i.total for i in c.invoices] or type(c.error)
            for c in closing.close_due(site.runtime.payments, now)
        }

    assert tokyo.id not in run(end + timedelta(minutes=59))
    assert run(end + timedelta(minutes=60))[tokyo.id] == [usd("1"), usd("0.01")]
    assert run(end + DAY) == {broken.id: ZeroDivisionError, lima.id: [0]}


def test_tenants_closed_together_wait_for_no_other_wallet_and_get_their_own_invoices(site):
    busy, done, *rest = tenants = [postpaid(site) for _ in range(30)]
    for n, tenant in enumerate(tenants, 1):
        site.billing.debit([event(tenant, 100 * n, occurred_at=during(m)) for m in (SECOND, LAST)])
    close(site, done, LAST)
    order = [*rest[:3], done, busy, *rest[3:]]

    closings = closing.close_each(site.runtime.payments, [(t, LAST) for t in order], utcnow())
    with site.locked(busy):
        first = next(closings)
        assert [site.count("invoices", tenant) for tenant in (busy, rest[0])] == [0, 2]
    totals = {c.tenant.id: [i.total for i in c.invoices] for c in (first, *closings)}

    expected = {tenant.id: [usd(str(n))] * 2 for n, tenant in enumerate(tenants, 1)}
    assert totals == expected | {done.id: []}
    assert {site.count("receivable_entries", tenant) for tenant in tenants} == {2}


KILLED_SENDER = """
import os, sys, stripe
from dataclasses import replace
from engine.invoicing import collection as invoicing
from portal import runtime, settings

url, call, when = sys.argv[1], int(sys.argv[2]), sys.argv[3]
real, calls = stripe.RequestsClient.request, []

def request(*args, **options):
    calls.append(1)
    if len(calls) == call and when == "before":
        os.kill(os.getpid(), 9)
    reply = real(*args, **options)
    if len(calls) == call:
        os.kill(os.getpid(), 9)
    return reply

account = runtime.Runtime(replace(settings.load(), stand_in_url=url)).stripe_account
stripe.RequestsClient.request = request
invoicing.send_due(account)
"""


@pytest.mark.slow
@pytest.mark.parametrize("forget", [False, True])
def test_killed_around_each_stripe_call_with_racing_closes_every_event_is_invoiced_once(
    new_site, forget
):
    site = new_site().serve("--no-worker")
    everyone, stop, sent = [], threading.Event(), Counter()

    def post_throughout():
        chance = random.Random(1)
        while not stop.wait(0.002):
            for tenant in everyone[-2:]:
                when = during(chance.choice([THIRD, SECOND, LAST, THIS]), 0.5)
                assert site.api.post(
                    "/v1/events", event(tenant, 3, occurred_at=when.isoformat())
                ).ok
                sent[tenant.id] += 3

    poster = threading.Thread(target=post_throughout)
    poster.start()
    try:
        for kills in range(60):
            everyone.append(tenant := postpaid(site))
            site.billing.debit([event(tenant, 100, occurred_at=during(THIRD))])
            eventually(lambda tenant=tenant: sent[tenant.id] > 6)
            race(6, lambda n, tenant=tenant: close(site, tenant, [THIRD, SECOND, LAST][n % 3]))
            place = [str(kills // 2 + 1), ["before", "after"][kills % 2]]
            killed = subprocess.run(
                [sys.executable, "-c", KILLED_SENDER, site.stripe.url, *place], env=site.environment
            )
            if forget:
                site.control("forget-keys")
            site.sql(
                "UPDATE invoice_collections SET next_attempt_at = now() WHERE next_attempt_at > now()"
            )
            race(2, lambda _: invoicing.send_due(site.stripe_account))
            if killed.returncode != -9:
                break
    finally:
        stop.set()
        poster.join()

    assert (killed.returncode, kills >= 22) == (0, True)
    for tenant in everyone:
        ours, rows = (
            listed(site, tenant),
            site.api.all(f"/v1/tenants/{tenant.id}/usage", limit=1000),
        )
        on = Counter()
        for row in rows:
            on[row["invoice_id"]] += usd(row["charge"])
        assert on.total() == (sent[tenant.id] + 100) * usd("0.01")
        assert on == Counter(
            {None: site.wallet(tenant).unbilled} | {i["id"]: usd(i["total"]) for i in ours}
        )
        theirs = site.stripe_account.api.invoices.list({"customer": site.customer(tenant)}).data
        assert sorted(
            (i.metadata["turnledger_invoice"], i.status, i.total) for i in theirs
        ) == sorted(
            (i["id"], "open", Decimal(i["amount_due"]) * 100)
            for i in ours
            if i["status"] != "carried"
        )
    assert len(site.stripe_account.api.customers.list({"limit": 100}).data) == len(everyone)
    assert reconcile(site.stripe_account, utcnow()).drifts == []


@pytest.mark.parametrize(
    "call", ["POST /v1/invoices", "POST /v1/invoiceitems", "/finalize", "/send"]
)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_stored_500_does_not_block_or_double_an_invoice(site, call, when):
    invoicing.send_due(site.stripe_account)
    tenant = postpaid(site)
    site.billing.debit([event(tenant, 100, occurred_at=during(LAST))])
    close(site, tenant, LAST)
    site.control("controls", failures=[{"call": call, "when": when}])

    for _ in range(2):
        invoicing.send_due(site.stripe_account)
        site.sql(
            "UPDATE invoice_collections SET next_attempt_at = now() WHERE next_attempt_at > now()"
        )

    theirs = site.stripe_account.api.invoices.list({"customer": site.customer(tenant)}).data
    assert [(invoice.status, invoice.total) for invoice in theirs] == [("open", 100)]


def test_a_year_with_late_events_across_zones_invoices_exactly_its_events(site):
    chance, first = random.Random(5), datetime(2025, 1, 1, tzinfo=UTC)
    zones = [
        "Europe/Paris",
        "America/Santiago",
        "Australia/Lord_Howe",
        "Pacific/Kiritimati",
        "America/Asuncion",
    ]
    everyone = [postpaid(site, timezone=zone) for zone in zones]
    months = [date(2025 + n // 12, n % 12 + 1, 1) for n in range(20)]
    timeline, expected, late = [], Counter(), 0
    for tenant in everyone:
        edges = [
            start_of(month, tenant.zone) + chance.choice([-1, 0]) * timedelta(microseconds=1)
            for month in months[1:12]
        ]
        for at in edges + [first + chance.uniform(1, 364) * DAY for _ in range(4000)]:
            delay = (
                chance.uniform(20, 170) * DAY if chance.random() < 0.003 else timedelta(seconds=2)
            )
            units = chance.randint(1, 99)
            timeline.append((at + delay, event(tenant, units, occurred_at=at)))
            expected[tenant.id, f"{at.astimezone(tenant.zone):%Y-%m}"] += units * usd("0.01")
    closes = sorted(
        ((start_of(next_month(m), t.zone) + closing.GRACE, t, m) for t in everyone for m in months),
        key=lambda c: c[0],
    )
    timeline.sort(key=lambda item: item[0])

    for now, tenant, month in closes:
        arrived = [sent for at, sent in timeline if at <= now]
        timeline = timeline[len(arrived) :]
        assert all(
            isinstance(o, Billed)
            for o in Billing(site.runtime.ingest, lambda now=now: now).debit(arrived)
        )
        close(site, tenant, month, now)

    invoiced = Counter()
    for tenant in everyone:
        closed = listed(site, tenant)
        for line in (line for invoice in closed for line in invoice["lines"]):
            invoiced[tenant.id, line["period"]] += usd(line["amount"])
            late += line["adjustment"]
        owed = sum(amount for (name, _), amount in expected.items() if name == tenant.id)
        assert sum(usd(i["amount_due"]) for i in closed) + usd(closed[0]["carried_out"]) == owed
        assert site.wallet(tenant).unbilled == 0
    assert invoiced == expected
    assert late > 30
