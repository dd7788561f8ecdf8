"""The debit: once, never free, never overdrawn, and each item as if it came alone."""

import csv
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from decimal import Decimal

import pytest

from engine import billing
from engine.billing import Billing
from engine.core.periods import utcnow
from engine.metering import refusals
from engine.outcomes import Billed, Duplicate, Refused
from tests.harness import SHARED, event, race, turn, usd


def statuses(replies):
    return Counter(reply.status_code for reply in replies)


def test_a_turn_debits_once_and_links_both_ways(site):
    tenant = site.tenant("1")
    sent = turn(tenant, "0.10")

    first, second = site.api.post("/v1/turns", sent), site.api.post("/v1/turns", sent)

    receipt = first.json()
    assert (first.status_code, receipt["charge"], receipt["balance"]) == (201, "0.10", "0.90")
    assert second.status_code == 200
    assert second.json() == receipt | {"billed": False, "duplicate": True}
    [row] = site.api.all(f"/v1/tenants/{tenant.id}/usage")
    entry, _topup = site.api.all(f"/v1/tenants/{tenant.id}/ledger")
    assert (row["id"], row["ledger_entry_id"]) == (entry["usage_id"], entry["id"])
    assert (row["id"], entry["id"]) == (receipt["usage_id"], receipt["ledger_entry_id"])
    assert (entry["seq"], entry["amount"], entry["balance_after"]) == (2, "-0.10", "0.90")


def test_one_turn_sent_twenty_times_at_once_is_charged_once(site):
    tenant = site.tenant("1")
    sent = turn(tenant, "0.10")

    replies = race(20, lambda _: site.api.post("/v1/turns", sent))

    assert statuses(replies) == {201: 1, 200: 19}
    assert site.balance(tenant) == usd("0.90")


def test_separate_transactions_racing_one_id_charge_it_once(site):
    tenant = site.tenant("1")
    sent, engine = turn(tenant, "0.30"), Billing(site.urls["ingest"])

    outcomes = race(8, lambda _: engine.debit([sent])[0])

    assert Counter(map(type, outcomes)) == {Billed: 1, Duplicate: 7}
    assert site.balance(tenant) == usd("0.70")
    assert site.faults(tenant) == []
    engine.database.close()


def test_racing_turns_never_overdraw_and_refused_ones_leave_no_row(site):
    tenant = site.tenant("1")

    def send(n):
        if n % 2:
            return site.api.post("/v1/turns", turn(tenant, "0.30")).status_code == 201
        return isinstance(site.billing.debit([turn(tenant, "0.30")])[0], Billed)

    assert sum(race(24, send)) == 3
    assert site.balance(tenant) == usd("0.10")
    assert site.count("usage_events", tenant) == 3
    assert site.faults(tenant) == []


def test_a_failure_after_the_usage_insert_leaves_nothing_and_the_retry_bills_once(
    site, monkeypatch
):
    tenant = site.tenant("1")
    sent = turn(tenant, "0.10")
    with monkeypatch.context() as patch:
        patch.setattr(refusals.Refusals, "save", lambda _: 1 / 0)
        [failed] = site.billing.debit([sent])
    assert (failed.code, site.count("usage_events", tenant)) == ("internal_error", 0)

    assert isinstance(site.billing.debit([sent])[0], Billed)
    assert (site.count("usage_events", tenant), site.balance(tenant)) == (1, usd("0.90"))


def test_an_item_that_breaks_its_transaction_fails_alone(site, monkeypatch):
    tenant, real = site.tenant("1"), billing.debit

    def debit(batch, reports):
        outcomes = real(batch, reports)
        assert all(report.event_id != "poison" for report in reports)
        return outcomes

    monkeypatch.setattr(billing, "debit", debit)
    outcomes = site.billing.debit(
        [turn(tenant, event_id=name) for name in ("a", "poison", "b", "c")]
    )

    assert [type(outcome) for outcome in outcomes] == [Billed, Refused, Billed, Billed]
    assert site.balance(tenant) == usd("0.70")


def test_a_turn_refused_by_an_empty_wallet_can_be_sent_again_after_a_top_up(site):
    tenant = site.tenant()
    sent = turn(tenant, "0.50")

    refused = site.api.post("/v1/turns", sent)
    assert refused.status_code == 402
    assert refused.headers["content-type"] == "application/problem+json"
    expected = {"billed": False, "unpaid": False, "required": "0.50", "available": "0.00"}
    assert refused.json().items() >= (expected | {"code": "insufficient_balance"}).items()
    assert site.count("usage_events", tenant) == 0

    site.top_up(tenant, "10")
    assert site.api.post("/v1/turns", sent).json()["balance"] == "9.50"


def test_each_item_of_a_batch_gets_the_result_it_would_have_got_alone(site):
    poor, rich = site.tenant("1"), site.tenant("5")
    items = [
        turn(poor, "0.60", "a"),
        turn(poor, "0.60", "b"),
        turn(rich, "2.00", "a"),
        turn(poor, "0.60", "a"),
        turn(poor, "0.30", "b"),
        turn(poor, "0.20", "a"),
        turn(poor, model="unpriced", event_id="c"),
        {"tenant": poor.id},
        turn(poor, "0.10", "c"),
        turn(poor, tenant_typo=1),
        turn(poor) | {"tenant": "nobody"},
        turn(poor, "0.000001", "d"),
    ]

    results = site.api.post("/v1/turns/batch", {"items": items}).json()["results"]

    assert [r["status"] for r in results] == [
        201,
        402,
        201,
        200,
        201,
        409,
        422,
        422,
        201,
        422,
        404,
        402,
    ]
    assert [r["balance"] for r in results if r["status"] == 201] == ["0.40", "3.00", "0.10", "0.00"]
    assert results[3]["usage_id"] == results[5]["usage_id"] == results[0]["usage_id"]
    assert site.faults(poor) == site.faults(rich) == []


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"model": "model"}, 409),
        ({"model": "never-priced"}, 409),
        ({"provider": "openai"}, 409),
        ({"tokens": {"input": 100_001}}, 409),
        ({"tokens": None}, 200),
        ({"model": " PENNY ", "provider": "Test"}, 200),
        ({"tags": ["other"], "user": "other", "occurred_at": "2020-01-01T00:00:00Z"}, 200),
    ],
)
def test_a_second_report_is_compared_by_its_work_and_never_refused_for_price_or_age(
    site, change, status
):
    sent = turn(site.tenant("1"), "0.10")
    first = site.api.post("/v1/turns", sent).json()

    second = site.api.post("/v1/turns", sent | change)

    assert second.status_code == status
    assert second.json().items() >= (first | {"billed": False, "duplicate": True}).items()


def test_turns_and_events_share_one_gate_and_ids_are_compared_exactly(site):
    tenant, other = site.tenant("1"), site.tenant("1")
    site.api.post("/v1/turns", turn(tenant, event_id="job"))

    assert (
        site.api.post("/v1/events", event(tenant, event_id="job")).json()["code"]
        == "event_conflict"
    )
    for sent in (
        turn(tenant, event_id="Job"),
        turn(tenant, event_id="job "),
        turn(other, event_id="job"),
    ):
        assert site.api.post("/v1/turns", sent).status_code == 201


def test_a_duplicate_is_answered_even_when_the_wallet_is_empty(site):
    sent = turn(site.tenant("1"), "1.00")
    assert site.api.post("/v1/turns", sent).json()["balance"] == "0.00"
    assert site.api.post("/v1/turns", sent).status_code == 200


def test_only_the_latest_refusals_are_kept(site):
    tenant = site.tenant()
    site.billing.debit([turn(tenant, event_id=f"r{n}") for n in range(1200)])

    kept = site.sql("SELECT event_id FROM refusals WHERE tenant = %s ORDER BY n", [tenant.key])
    assert [name for (name,) in kept] == [f"r{n}" for n in range(700, 1200)]


@pytest.fixture
def trace(new_site):
    """The public trace as turns at 2.50 and 10 a million, with a markup of 1.25."""
    path = SHARED / "data" / "azure-conversation-trace.csv"
    if not path.exists():
        pytest.skip("the public trace is not beside the checkout")
    site = new_site(markup="1.25").serve("--workers", "2")
    price = {"provider": "azure", "model": "chat", "per_million": {"input": "2.50", "output": "10"}}
    assert site.api.post("/v1/prices", price).status_code == 201
    tenant, rows = site.tenant("200"), list(csv.reader(path.read_text().splitlines()))[1:]
    shift = utcnow().replace(tzinfo=None) - timedelta(days=1) - datetime.fromisoformat(rows[0][0])
    turns = [
        turn(tenant, event_id=f"trace-{n}", provider="azure", model="chat")
        | {
            "tokens": {"input": int(prompt), "output": int(output)},
            "occurred_at": f"{(datetime.fromisoformat(at) + shift).isoformat()}Z",
        }
        for n, (at, prompt, output) in enumerate(rows)
    ]
    yield site, turns

    wallet = site.api.get(f"/v1/tenants/{tenant.id}/wallet").json()
    assert 200 - Decimal(wallet["balance"]) == Decimal("120.98915625")
    assert (wallet["held"], site.count("usage_events", tenant)) == ("0.00", 19_366)
    assert site.count("holds", tenant) == 0
    assert site.cli("verify").returncode == 0


@pytest.mark.slow
def test_the_trace_sent_twice_and_shuffled_costs_its_exact_total(trace):
    site, turns = trace
    twice = turns * 2
    random.Random(1).shuffle(twice)

    with ThreadPoolExecutor(32) as pool:
        seen = Counter(pool.map(lambda sent: site.api.post("/v1/turns", sent).status_code, twice))

    assert seen == {201: 19_366, 200: 19_366}


@pytest.mark.slow
def test_the_trace_as_hold_then_turn_costs_the_same_and_leaves_nothing_held(trace):
    site, turns = trace

    def call(sent):
        bounds = {"max_input_tokens": sent["tokens"]["input"], "max_output_tokens": 2000}
        names = {name: sent[name] for name in ("tenant", "event_id", "provider", "model")}
        held = site.api.post("/v1/holds", names | bounds)
        return held.status_code, site.api.post("/v1/turns", sent).status_code

    with ThreadPoolExecutor(32) as pool:
        assert set(pool.map(call, turns)) == {(201, 201)}
