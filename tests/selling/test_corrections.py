"""`correct` gives back what was overcharged: once, with its reason, and changing no row."""

import tracemalloc
from datetime import UTC, datetime

import psycopg
import pytest

from engine.core.periods import utcnow
from engine.invoicing import collection
from engine.owner_credit import corrections, covered_topups
from engine.reporting import revenue
from portal.notifications import fan_out
from tests.harness import RATES, event, hold, turn, usd
from tests.payments.helpers import fail, kinds, told, words
from tests.postpaid.helpers import LAST, SECOND, THIRD, close, during, listed, postpaid
from tests.selling.helpers import REASON, correct, correction, is_sound, killed


def corrected(site, tenant):
    rows = site.api.all(f"/v1/tenants/{tenant.id}/usage")
    return {row["event_id"]: row["corrected"] for row in rows if row["corrected"]}


def earned(site):
    with site.staff() as tx:
        months = revenue.RevenueReader(tx).by_month()
    return sum(month.charge for month in months), sum(month.cost for month in months)


def test_a_dry_run_shows_each_tenants_share_and_applying_gives_it_back_once(shop):
    acme, lumen, other = (shop.tenant("10") for _ in range(3))
    shop.billing.debit(
        [turn(acme, "1", "a"), turn(acme, "0.001", "b"), turn(lumen, "2"), event(other, 100)]
    )
    books = "SELECT * FROM usage_events ORDER BY tenant, id"
    before, options = shop.sql(books), ("--model", "PENNY", "--reduce", "50%")

    shown = correct(shop, *options)

    assert f"{acme.id}: 0.63 USD to the wallet, for 2 rows" in shown
    assert "would give back 1.88 USD to 2 tenants, for 3 rows" in shown
    assert (shop.sql("SELECT * FROM corrected_rows"), shop.balance(lumen)) == ([], usd("7.50"))

    for _ in range(2):
        assert "gives back 1.88 USD to 2 tenants" in correct(shop, *options, "--apply")

    assert [shop.balance(each) for each in (acme, lumen, other)] == [
        usd("9.37875"),
        usd("8.75"),
        usd("9"),
    ]
    assert (corrected(shop, acme), shop.sql(books)) == ({"a": "0.625", "b": "0.000625"}, before)
    assert "0.00 USD to 0 tenants" in correct(
        shop, "--model", "penny", "--void", "--apply", name="again"
    )
    assert "used for another correction" in correct(shop, "--void", "--apply", status=1)
    assert earned(shop) == (usd("4.75125") - usd("1.875625"), usd("3.001"))
    coupons = shop.stripe_account.api.coupons.list().data
    assert sorted((c.amount_off, c.valid) for c in coupons if c.max_redemptions) == [
        (63, False),
        (125, False),
    ]
    assert shop.sql("SELECT count(*) FROM audit_log WHERE action = 'charges corrected'") == [(2,)]
    assert is_sound(shop)


def test_the_customer_is_told_why_and_row_correction_and_top_up_link_to_each_other(shop):
    tenant = shop.tenant("10", email="ap@example.com")
    [billed] = shop.billing.debit([turn(tenant, "1")])
    correct(shop, "--void", "--apply")
    fan_out.queue_alerts(shop.runtime)
    base, viewer = f"/v1/tenants/{tenant.id}", shop.browser("viewer", tenant)

    [made], [row], (topup, _) = (
        shop.api.all(f"{base}/{p}") for p in ("corrections", "usage", "topups")
    )

    assert (made["reason"], made["amount"], made["topup_id"]) == (REASON, "1.25", topup["id"])
    assert (topup["purpose"], topup["correction_id"], row["correction_id"]) == (
        "correction",
        made["id"],
        made["id"],
    )
    assert shop.api.all(f"{base}/corrections/{made['id']}/usage") == [row]
    places = (
        f"corrections/{made['id']}",
        f"usage/{billed.receipt.usage_id}",
        f"topups/{topup['id']}",
    )
    own, of_row, of_topup = (viewer.get(f"/t/{tenant.id}/{place}") for place in places)
    assert all(
        REASON in words(page) and "doubled" not in page.text for page in (own, of_row, of_topup)
    )
    assert all(place in own.text for place in places[1:])
    assert (places[0] in of_row.text, places[0] in of_topup.text) == (True, True)
    [(mail,)] = shop.sql("SELECT body FROM outbox WHERE subject LIKE '%corrected%'")
    assert ("1.25 USD has been added" in mail, REASON in mail, places[0] in mail) == (
        True,
        True,
        True,
    )
    stranger = shop.tenant()
    assert (
        shop.api.get(f"/v1/tenants/{stranger.id}/corrections/{made['id']}/usage").status_code == 404
    )


def test_filters_choose_rows_by_the_tenants_own_day_tag_event_and_any_spelling(shop):
    tokyo, other = shop.tenant("50", timezone="Asia/Tokyo"), shop.tenant("50")
    day = LAST.replace(day=10)

    def at(hour):
        return datetime(day.year, day.month, day.day, hour, tzinfo=UTC)

    gpt = {"provider": "openai", "occurred_at": at(1)}
    shop.billing.debit(
        [
            turn(each, "1", f"h{hour}", occurred_at=at(hour))
            for each in (tokyo, other)
            for hour in (14, 15)
        ]
        + [
            turn(tokyo, "1", "tagged", tags=["batch"]),
            turn(tokyo, "1", "one"),
            turn(tokyo, "1", "two"),
        ]
        + [
            turn(tokyo, "0.01", m, model=m, **gpt)
            for m in ("GPT-4o", "gpt-4o-2024-08-06", "gpt-4o-mini")
        ]
    )

    for name, options, rows in [
        ("model", ("--model", "gpt-4o"), {"GPT-4o", "gpt-4o-2024-08-06"}),
        ("day", ("--from", day, "--to", day), {"h14", "gpt-4o-mini"}),
        ("tag", ("--tag", "batch"), {"tagged"}),
        ("events", ("--event-id", "one", "--event-id", "h14"), {"one"}),
    ]:
        before = corrected(shop, tokyo).keys()
        correct(shop, "--tenant", tokyo.id, "--void", "--apply", *options, name=name)
        assert corrected(shop, tokyo).keys() - before == rows
    assert corrected(shop, other) == {}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ((), "give one of"),
        (("--void", "--reprice"), "give one of"),
        (("--reduce", "0"), "above 0 and at most 100"),
        (("--reduce", "100.1"), "above 0 and at most 100"),
        (("--reduce", "-5"), "--reduce must be a decimal"),
        (("--void", "--tenant", "nobody"), "no such tenant"),
        (("--void", "--tenant", ""), "--tenant must be"),
        (("--void", "--from", "2026-02-02", "--to", "2026-02-01"), "--from is after --to"),
    ],
)
def test_an_unclear_order_changes_nothing(site, options, said):
    assert said in correct(site, *options, "--apply", status=1)


def test_repricing_gives_each_row_what_it_would_be_charged_now_and_never_raises_one(shop):
    tenant, twin = shop.tenant("5000"), shop.tenant("5000")
    claude = {"provider": "anthropic", "model": "claude-sonnet-4-5", "tokens": None}
    usage = {"input_tokens": 9000, "output_tokens": 700, "cache_read_input_tokens": 4000}
    usage |= {"cache_creation_input_tokens": 500, "server_tool_use": {"web_search_requests": 2}}
    usage["cache_creation"] = {"ephemeral_1h_input_tokens": 300, "ephemeral_5m_input_tokens": 200}

    def set_prices(input_rate, output_rate, page):
        rates = {"input": input_rate, "output": output_rate}
        shop.api.post(
            "/v1/prices", {"provider": "anthropic", "model": claude["model"], "per_million": rates}
        )
        shop.api.post("/v1/meters", {"event_type": "page", "unit_price": page})
        rising = RATES | {"input": str(100 - int(input_rate))}
        shop.api.post("/v1/prices", {"provider": "test", "model": "model", "per_million": rising})

    def charges(who, **when):
        sent = [
            turn(who, event_id="full", usage=usage, **claude),
            turn(who, event_id="long", usage=usage | {"input_tokens": 400_000}, **claude),
            turn(who, event_id="batch", usage=usage, service_tier="batch", **claude),
            turn(who, event_id="estimate", prompt_bytes=8000, **claude),
            event(who, 7, "pages"),
            turn(who, event_id="dearer now", model="model"),
        ]
        outcomes = shop.billing.debit([each | when for each in sent])
        return {each["event_id"]: o.receipt.charge for each, o in zip(sent, outcomes, strict=True)}

    set_prices("50", "50", "1")
    wrong = charges(tenant)
    set_prices("5", "25", "0.01")
    right = charges(twin, occurred_at=utcnow())

    correct(shop, "--reprice", "--apply")

    expected = {name: wrong[name] - right[name] for name in wrong if name != "dearer now"}
    assert {name: usd(amount) for name, amount in corrected(shop, tenant).items()} == expected
    assert (corrected(shop, twin), right["dearer now"] > wrong["dearer now"]) == ({}, True)
    [(true_cost,)] = shop.sql(
        "SELECT sum(cost * CASE WHEN event_id = 'dearer now' THEN 1 WHEN tenant = %s THEN 2 ELSE 0 END)"
        " FROM usage_events",
        [twin.key],
    )
    assert earned(shop)[1] == true_cost
    assert is_sound(shop)


def test_a_turn_that_was_priced_by_its_hold_is_repriced_by_that_price(shop):
    tenant = shop.tenant("100")

    def set_price(rate):
        rates = {"input": rate, "output": rate}
        shop.api.post("/v1/prices", {"provider": "azure", "model": "prod", "per_million": rates})

    set_price("50")
    for reply in ("gpt-4o", "a-name-with-no-price"):
        shop.billing.hold(hold(tenant, "0.1", reply, provider="azure", model="prod"))
        shop.billing.debit([turn(tenant, "0.1", reply, provider="azure", model=reply)])
    set_price("10")

    correct(shop, "--reprice", "--apply")

    assert set(corrected(shop, tenant).items()) == {
        ("gpt-4o", "5.00"),
        ("a-name-with-no-price", "5.00"),
    }


def test_a_small_correction_does_not_silence_the_low_balance_alert(new_site):
    site = new_site()
    tenant = site.tenant("100")
    site.billing.debit([turn(tenant, "0.05")])
    correct(site, "--void", "--apply")

    site.billing.debit([turn(tenant, "95")])
    site.roll_up()

    assert ["below 10.00 USD" in each for each in told(site, tenant, "wallet.low_balance")] == [
        True
    ]


def test_postpaid_rows_come_off_the_next_invoice_and_a_negative_total_carries_forward(shop):
    tenant = postpaid(shop)
    shop.billing.debit([event(tenant, 1000, "wrong", occurred_at=during(THIRD))])
    close(shop, tenant, THIRD)
    first = listed(shop, tenant)
    shop.billing.debit(
        [event(tenant, n, occurred_at=during(m)) for m, n in [(SECOND, 300), (LAST, 900)]]
    )

    assert "10.00 USD off the next invoice" in correct(
        shop, "--event-id", "wrong", "--void", "--apply"
    )
    assert shop.wallet(tenant).unbilled == usd("2")
    close(shop, tenant, LAST)

    last, second, third = listed(shop, tenant)
    assert [third] == first
    assert [(i["total"], i["amount_due"], i["carried_out"]) for i in (second, last)] == [
        ("-7.00", "0.00", "-7.00"),
        ("9.00", "2.00", "0.00"),
    ]
    [made], line = shop.api.all(f"/v1/tenants/{tenant.id}/corrections"), second["lines"][-1]
    assert (line["amount"], line["adjustment"], line["correction_id"]) == (
        "-10.00",
        True,
        made["id"],
    )
    assert (made["invoice_id"], shop.balance(tenant), shop.wallet(tenant).unbilled) == (
        second["id"],
        0,
        0,
    )
    viewer = shop.browser("viewer", tenant)
    page = viewer.get(f"/t/{tenant.id}/invoices/{second['id']}")
    assert (REASON in words(page), f"corrections/{made['id']}" in page.text) == (True, True)
    assert "The credit that is left goes on the next invoice" in words(page)
    assert second["id"] in viewer.get(f"/t/{tenant.id}/corrections/{made['id']}").text
    collection.send_due(shop.stripe_account)
    assert is_sound(shop)


@pytest.mark.parametrize(
    "call", ["POST /v1/coupons", "POST /v1/invoices", "POST /v1/invoiceitems", "/finalize"]
)
def test_a_tenant_that_stripe_fails_stops_no_other_and_is_finished_by_the_next_run(
    shop, call, monkeypatch
):
    monkeypatch.setattr(covered_topups, "check_key", lambda _: None)
    tenants = [shop.tenant("5") for _ in range(3)]
    shop.billing.debit([turn(each, "2") for each in tenants])
    fail(shop, call, when="after")

    assert "1 tenant failed. Run the same command again" in correct(
        shop, "--void", "--apply", status=1
    )
    assert sum(shop.balance(each) == usd("5") for each in tenants) >= 2
    correct(shop, "--void", "--apply")

    assert {tuple(kinds(shop, each)[2:]) for each in tenants} == {(("topup", "2.50"),)}
    assert shop.sql("SELECT count(*) FROM alerts WHERE kind = 'usage.corrected'") == [(3,)]


@pytest.mark.slow
def test_killed_around_each_write_to_stripe_it_resumes_and_pays_once(shop):
    for kills in range(20):
        tenant = shop.tenant("5")
        shop.billing.debit([turn(tenant, "2")])
        command = correction("--void", "--apply", "--tenant", tenant.id)
        died = killed(shop, kills // 2 + 1, ["before", "after"][kills % 2], *command)
        shop.control("forget-keys")
        assert shop.cli(*command).returncode == 0
        assert kinds(shop, tenant)[2:] == [("topup", "2.50")]
        if not died:
            break
    assert (died, kills >= 8, is_sound(shop)) == (False, True, True)


def test_memory_does_not_grow_with_the_number_of_rows(new_site, monkeypatch):
    shop = new_site()
    monkeypatch.setattr(corrections, "_ROWS_AT_A_TIME", 100)
    peaks = []
    # The peak is the whole process's, where other code may allocate once, so the lower of two counts.
    for count in (1, 300, 3000, 3000):
        tenant = postpaid(shop)
        shop.billing.debit([event(tenant) for _ in range(count)])
        tracemalloc.start()
        assert f"for {count:,} row" in correct(shop, "--void", "--apply", "--tenant", tenant.id)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert min(peaks[2:]) < peaks[1] + 300_000


def test_one_runs_at_a_time_and_only_with_the_owners_url_and_a_key_for_coupons(shop):
    with covered_topups.alone(shop.owner_url):
        assert "is running" in correct(shop, "--void", status=1)
    fail(shop, "POST /v1/coupons", 403)
    assert "write Coupons" in correct(shop, "--void", "--apply", status=1)
    shop.environment["TURNLEDGER_DATABASE_URL"] = shop.urls["payments"]
    assert "schema owner's URL" in correct(shop, "--void", "--apply", status=1)


def test_outside_a_sandbox_the_services_own_key_is_not_enough(new_site, monkeypatch):
    monkeypatch.setattr("stripe.RequestsClient.request", lambda *_: pytest.fail("called Stripe"))
    site = new_site(payments="stripe-test", stripe_key="sk_test_x", stripe_webhook_secret="whsec_x")
    assert "TURNLEDGER_STRIPE_ADMIN_KEY must be" in correct(site, "--void", "--apply", status=1)


def test_postgresql_holds_every_role_to_the_bounds(new_site):
    shop = new_site()
    tenant = shop.tenant("5")
    shop.billing.debit([turn(tenant, "1", "done"), turn(tenant, "1", "left")])
    correct(shop, "--event-id", "done", "--void", "--apply")
    key, cent = tenant.key, usd("0.01")

    def topup(purpose, amount):
        return f"""INSERT INTO topups (tenant, id, amount, discount, purpose, by_invoice)
                   VALUES ({key}, 'x', {amount}, {amount}, '{purpose}', true);"""

    def credit(amount):
        return f"""INSERT INTO payments VALUES ({key}, 'x', 'in_x', 0, {amount}, 0);
                   SELECT post_payment({key}, 'x', 0, 0);"""

    def link(row, amount):
        return f"INSERT INTO corrected_rows VALUES ({row}, {amount}, {key}, 'c');"

    def record(amount):
        return (
            f"INSERT INTO corrections VALUES ({key}, 'c', 'n', 'r', 't', 1, {amount}, false, 'x');"
        )

    staff = "SET turnledger.staff = 'on';"
    for role in ("portal", "ingest", "payments"):
        for deed in [
            topup("correction", cent),
            topup("opening", cent),
            link(3, cent),
            record(cent),
            "UPDATE topups SET purpose = 'opening'",
            "DELETE FROM corrected_rows",
        ]:
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                shop.sql(staff + deed, role=role)
    for deed in [
        link(2, cent),
        topup("opening", cent) + credit(cent),
        topup("opening", cent) + topup("opening", cent).replace("'x'", "'y'"),
        topup("correction", cent) + credit(cent),
        topup("correction", 2 * cent) + link(3, cent) + record(cent) + credit(2 * cent),
        topup("correction", 2 * cent) + link(3, cent) + record(2 * cent),
        topup("correction", 200 * cent) + link(3, 200 * cent) + record(200 * cent),
    ]:
        with pytest.raises(psycopg.errors.IntegrityError):
            shop.sql(deed)
    shop.sql(topup("correction", cent) + link(3, cent - 1) + record(cent - 1) + credit(cent))


@pytest.mark.parametrize(
    ("statement", "fault"),
    [
        ("UPDATE corrected_rows SET amount = amount - 1", "is not the sum of its rows"),
        ("UPDATE corrected_rows SET amount = amount * 9", "more than a row was charged"),
        ("UPDATE correction_sums SET amount = 1", "is not the sum of its rows"),
        ("DELETE FROM corrections", "is missing"),
        ("UPDATE topups SET purpose = 'opening' WHERE by_invoice", "not the first entry"),
    ],
)
def test_verify_finds_a_correction_that_was_tampered_with(new_site, statement, fault):
    shop = new_site()
    tenant = shop.tenant("5")
    shop.billing.debit([turn(tenant, "1")])
    correct(shop, "--reduce", "50", "--apply")
    shop.tamper(statement)
    assert [fault in each for each in shop.faults()] == [True]
