"""Holds, unpaid turns, estimates and budgets."""

from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from engine import upkeep
from engine.billing import Billing
from engine.core.models.guard import Budget
from engine.core.periods import utcnow
from engine.metering import budgets
from engine.outcomes import Billed, Held
from engine.tenants import tenants
from tests.harness import event, hold, race, turn, usd


def wallet(site, tenant):
    return site.api.get(f"/v1/tenants/{tenant.id}/wallet").json()


def at(site, moment):
    """The engine, with its clock stopped at a moment."""
    return Billing(site.runtime.ingest, lambda: moment)


def test_twenty_holds_at_once_are_granted_only_what_the_wallet_has(site):
    tenant = site.tenant("1")
    bounds = {"model": "model", "max_input_tokens": 0, "max_output_tokens": 20_000}

    replies = race(20, lambda _: site.api.post("/v1/holds", hold(tenant) | bounds))

    assert Counter(reply.status_code for reply in replies) == {201: 3, 402: 17}
    assert wallet(site, tenant).items() >= {"held": "0.90", "available": "0.10"}.items()


def test_holds_of_a_vanished_caller_expire_and_a_late_report_still_bills_once(site):
    tenant, earlier = site.tenant("4"), at(site, utcnow() - timedelta(minutes=16))
    for n in range(6):
        assert earlier.hold(hold(tenant, "0.20", f"call-{n}")).available == usd("3.80") - n * usd(
            "0.20"
        )

    assert wallet(site, tenant)["available"] == "4.00"
    late = turn(tenant, "0.15", "call-2")
    assert [site.api.post("/v1/turns", late).status_code for _ in range(2)] == [201, 200]
    assert (site.balance(tenant), site.count("holds", tenant)) == (usd("3.85"), 5)
    assert "call-3" in site.browser("support").get("/staff/holds").text


def test_a_held_turn_that_outgrows_the_wallet_is_kept_and_collected_on_top_up(site):
    tenant = site.tenant("0.05")
    rows = site.count("usage_events", tenant)
    assert site.api.post("/v1/holds", hold(tenant, "0.04", "big")).status_code == 201

    refused = site.api.post("/v1/turns", turn(tenant, "0.08", "big"))

    assert (refused.status_code, refused.json()["unpaid"]) == (402, True)
    assert site.count("usage_events", tenant) == rows
    assert wallet(site, tenant).items() >= {"held": "0.00", "unpaid": "0.08"}.items()
    assert site.api.post("/v1/holds", hold(tenant, "0.01")).json()["code"] == "unpaid_turns"
    # Sending it again, however cheaply, retries the first report. So does no release.
    site.api.post("/v1/holds/release", {"tenant": tenant.id, "event_id": "big"})
    assert site.api.post("/v1/turns", turn(tenant, "0.01", "big")).json()["required"] == "0.08"

    site.top_up(tenant, "10")
    assert wallet(site, tenant).items() >= {"balance": "9.97", "unpaid": "0.00"}.items()
    assert site.api.post("/v1/turns", turn(tenant, "0.08", "big")).status_code == 200
    assert site.api.post("/v1/holds", hold(tenant, "0.01")).status_code == 201
    assert site.faults(tenant) == []


def test_unpaid_turns_are_collected_whole_and_oldest_first(site):
    tenant = site.tenant("0.30")
    for name in "abc":
        site.billing.hold(hold(tenant, "0.10", name))
    site.billing.debit(
        [turn(tenant, cost, name) for name, cost in zip("bca", ("1", "2", "0.6"), strict=True)]
    )

    site.top_up(tenant, "2")
    assert wallet(site, tenant).items() >= {"balance": "1.30", "unpaid": "2.60"}.items()
    site.top_up(tenant, "2")
    assert wallet(site, tenant).items() >= {"balance": "0.70", "unpaid": "0.00"}.items()
    order = site.sql(
        "SELECT event_id FROM usage_events WHERE tenant = %s ORDER BY id", [tenant.key]
    )
    assert [name for (name,) in order[1:]] == ["b", "c", "a"]


def test_an_unpaid_turn_is_collected_when_other_holds_end(site):
    tenant = site.tenant("1")
    site.billing.hold(hold(tenant, "0.10", "small"))
    site.billing.hold(hold(tenant, "0.90", "large"))
    assert site.billing.debit([turn(tenant, "0.50", "small")])[0].unpaid

    site.billing.release({"tenant": tenant.id, "event_id": "large"})
    upkeep.collect_unpaid(site.runtime.payments_billing)

    assert wallet(site, tenant).items() >= {"balance": "0.50", "unpaid": "0.00"}.items()


def test_a_repeat_later_in_one_batch_bills_the_first_report_of_an_unpaid_turn(site):
    tenant = site.tenant("1")
    site.billing.hold(hold(tenant, "0.10", "a"))
    site.billing.hold(hold(tenant, "0.90", "b"))

    first, other, again = site.billing.debit(
        [turn(tenant, "0.50", "a"), turn(tenant, "0.05", "b"), turn(tenant, "0.01", "a")]
    )

    assert (first.unpaid, other.receipt.balance) == (True, usd("0.95"))
    assert (again.receipt.charge, again.receipt.balance) == (usd("0.50"), usd("0.45"))
    assert site.faults(tenant) == []


def test_a_turn_may_use_its_own_hold_but_never_another(site):
    tenant = site.tenant("1")
    site.api.post("/v1/holds", hold(tenant, "0.60", "theirs"))
    site.api.post("/v1/holds", hold(tenant, "0.30", "mine"))

    assert site.api.post("/v1/turns", turn(tenant, "0.11")).status_code == 402
    assert site.api.post("/v1/turns", turn(tenant, "0.40", "mine")).status_code == 201
    assert wallet(site, tenant).items() >= {"held": "0.60", "available": "0.00"}.items()


def test_only_the_attempt_that_placed_a_hold_may_call_the_provider(site):
    tenant = site.tenant("1")
    request, release = (
        hold(tenant, "0.10", "id", attempt="one"),
        {"tenant": tenant.id, "event_id": "id"},
    )

    def ask(**change):
        reply = site.api.post("/v1/holds", request | change)
        return reply.status_code, reply.json()

    placed = ask()
    assert placed[0] == 201
    assert ask() == placed
    assert ask(attempt="two") == ask(attempt=None) == (200, {"duplicate": True, "state": "held"})
    assert site.api.post("/v1/holds/release", release | {"attempt": "two"}).json() == {
        "released": False
    }
    assert [site.api.post("/v1/holds/release", release).status_code for _ in range(2)] == [200, 200]
    assert ask(attempt="two")[0] == 201
    site.api.post("/v1/turns", turn(tenant, "0.05", "id"))
    assert ask(attempt="two") == (200, {"duplicate": True, "state": "billed"})


@pytest.mark.parametrize(
    ("held", "report", "charge", "tokens"),
    [
        (False, {}, "0.001", (0, 0)),
        (False, {"usage": None}, "0.001", (0, 0)),
        (False, {"usage": {}}, "0.001", (0, 0)),
        (False, {"tokens": {}}, "0.001", (0, 0)),
        (False, {"prompt_bytes": 4001, "completion_bytes": 401}, "0.004518", (1001, 101)),
        (True, {"usage": {"input_tokens": 0, "output_tokens": 0}}, "0.003", (1000, 0)),
        (True, {"completion_bytes": 40}, "0.00315", (1000, 10)),
        (True, {"prompt_bytes": 4_000_000}, "0.00525", (1_000_000, 0)),
    ],
)
def test_missing_usage_is_estimated_between_the_minimum_and_the_hold(
    site, held, report, charge, tokens
):
    tenant = site.tenant("1")
    names = {"tenant": tenant.id, "event_id": "cut-off", "provider": "test", "model": "model"}
    if held:
        site.api.post("/v1/holds", names | {"max_input_tokens": 1000, "max_output_tokens": 100})

    receipt = site.api.post("/v1/turns", names | report).json()

    assert (receipt["charge"], receipt["estimated"]) == (charge, True)
    assert (receipt["tokens"]["input"], receipt["tokens"]["output"]) == tokens
    assert wallet(site, tenant)["held"] == "0.00"
    assert site.api.post("/v1/turns", names | {"tokens": {"input": 9}}).json()["charge"] == charge
    assert site.faults(tenant) == []


def test_a_held_turn_that_reports_an_unpriced_model_is_priced_as_it_was_held(site):
    tenant = site.tenant("1")
    site.billing.hold(hold(tenant, "0.20", "routed"))
    [outcome] = site.billing.debit([turn(tenant, "0.10", "routed", model="penny-next")])
    assert outcome.receipt.charge == usd("0.10")


def test_suspension_refuses_holds_but_not_completed_work(site):
    tenant = site.tenant("1")
    site.api.request("PATCH", f"/v1/tenants/{tenant.id}", {"suspended": True})

    assert site.api.post("/v1/holds", hold(tenant)).json()["code"] == "suspended"
    assert site.api.post("/v1/turns", turn(tenant)).status_code == 201


@pytest.mark.parametrize("postpaid", [False, True])
def test_parallel_holds_never_exceed_a_budget(site, postpaid):
    tenant = site.tenant(None if postpaid else "50", postpaid=postpaid)
    site.api.post(f"/v1/tenants/{tenant.id}/budgets", {"amount": "1.20", "period": "month"})
    site.billing.debit([turn(tenant, "0.10")])
    site.roll_up()
    site.billing.debit([event(tenant, 10)])

    def ask(n):
        if n % 2:
            return site.api.post("/v1/holds", hold(tenant, "0.30")).json().get("code", "held")
        return getattr(site.billing.hold(hold(tenant, "0.30")), "code", "held")

    assert Counter(race(16, ask)) == {"held": 3, "budget_exceeded": 13}
    assert isinstance(site.billing.debit([turn(tenant, "5")])[0], Billed)
    site.roll_up()
    assert site.sql("SELECT kind FROM alerts WHERE tenant = %s", [tenant.key]) == [
        ("budget.reached",)
    ]


def test_a_budget_for_each_user_counts_each_apart(site):
    tenant = site.tenant("5")
    site.api.post(
        f"/v1/tenants/{tenant.id}/budgets", {"amount": "0.50", "period": "day", "user": "*"}
    )
    site.billing.hold(hold(tenant, "0.40", "first", user="ann"))
    site.billing.debit([turn(tenant, "0.40", "first")])

    assert site.billing.hold(hold(tenant, "0.20", user="ann")).code == "budget_exceeded"
    assert isinstance(site.billing.hold(hold(tenant, "0.50", user="bob")), Held)
    assert site.billing.hold(hold(tenant, "0.01", user="bob")).code == "budget_exceeded"


def test_a_monthly_budget_starts_again_at_midnight_in_tokyo(site):
    tenant = site.tenant("5", timezone="Asia/Tokyo")
    with site.staff() as tx:
        cap = {"set_by": "owner", "period": "month", "end_user": "", "amount": usd("1")}
        budgets.put(tx, Budget(tenant_key=tenant.key, **cap))
    last_second = datetime(2026, 7, 31, 14, 59, 59, tzinfo=UTC)
    at(site, last_second - timedelta(days=20)).debit([turn(tenant, "1")])

    assert at(site, last_second).hold(hold(tenant)).code == "budget_exceeded"
    assert isinstance(at(site, last_second + timedelta(seconds=1)).hold(hold(tenant)), Held)


def test_an_owner_cannot_lift_the_operators_cap(site):
    tenant = site.tenant("5")
    site.api.post(f"/v1/tenants/{tenant.id}/budgets", {"amount": "0.50", "period": "day"})
    owner = site.browser("owner", tenant)

    assert owner.submit(f"/t/{tenant.id}/budgets", cap="$100", period="day", user="").ok
    assert owner.submit(f"/t/{tenant.id}/budgets/remove", period="day", user="").ok

    assert site.billing.hold(hold(tenant, "0.60")).code == "budget_exceeded"
    site.api.request("DELETE", f"/v1/tenants/{tenant.id}/budgets?period=day")
    assert isinstance(site.billing.hold(hold(tenant, "0.60")), Held)


def test_a_tenant_that_owes_on_its_wallet_stays_prepaid(site):
    tenant = site.tenant("0.05")
    site.billing.hold(hold(tenant, "0.04", "big"))
    site.billing.debit([turn(tenant, "0.08", "big")])

    reply = site.api.request("PATCH", f"/v1/tenants/{tenant.id}", {"billing": "postpaid"})

    assert (reply.status_code, site.wallet(tenant).postpaid) == (409, False)
    site.top_up(tenant, "1")
    with site.staff() as tx:
        tenants.set_postpaid(tx, tenant, True)
    assert site.wallet(tenant).postpaid
