"""The checks do not reassure wrongly: continuous `verify`, `reconcile` and a statement's digest."""

import re
from datetime import timedelta
from unittest import mock

import pytest

from engine.audit import continuous, reconcile, verify
from engine.core.periods import utcnow
from engine.errors import Unavailable
from engine.reporting import digest
from tests.harness import turn

PAGE = "/staff/reconciliation"


@pytest.fixture
def books(new_site):
    site = new_site().serve("--no-worker")
    tenant = site.tenant("5")
    site.billing.debit([turn(tenant) for _ in range(5)])
    site.roll_up()
    return site, tenant, f"WHERE tenant = {tenant.key}"


def test_a_doubled_charge_is_blamed_on_its_row_and_never_copied_into_the_rollups(books):
    site, tenant, mine = books
    rollups = site.sql("SELECT * FROM usage_rollups ORDER BY facet")
    site.tamper(f"UPDATE usage_events SET charge = 2 * charge, cost = 2 * cost {mine} AND id = 3")

    for _ in range(2):
        result = site.cli("reconcile")
        assert (result.returncode, "rollup" in result.stdout) == (1, False)
        assert f"use_{tenant.key:08x}3 and its ledger entry differ" in result.stdout

    assert site.sql("SELECT * FROM usage_rollups ORDER BY facet") == rollups
    assert "and its ledger entry differ" in site.browser("support").get(PAGE).text


@pytest.mark.parametrize(
    "change",
    [
        "count = count + 1",
        "day = day - 1",
        "value = value || 'x'",
        "item = 'x'",
        "estimated = true",
    ],
)
def test_a_rollup_is_rebuilt_even_if_its_charges_add_up(site, change):
    tenant = site.tenant(postpaid=True)
    site.billing.debit([turn(tenant, user="ann", tags=["a", "b"]), turn(tenant)])
    site.roll_up()
    site.billing.debit([turn(tenant)])

    def suspected():
        with site.runtime.payments.transaction(snapshot=True) as tx:
            return tenant.key in {drift.key for drift in reconcile._rollups(tx)}

    assert not suspected()
    site.tamper(f"UPDATE usage_rollups SET {change} WHERE tenant = {tenant.key} AND facet = 'user'")
    assert suspected()
    reconcile._rebuild_usage(site.runtime.payments, tenant.key)
    assert not suspected()


def test_the_worker_verifies_new_rows_from_its_mark_and_old_ones_in_rotation(books):
    (site, tenant, mine), staff = books, books[0].browser("support")

    def rows_checked(later):
        with mock.patch.object(verify, "check", wraps=verify.check) as check:
            continuous.advance(site.runtime.payments, utcnow() + timedelta(hours=later))
        return [call.args[2].checked_id for call in check.call_args_list]

    assert "has not yet been through" in staff.get(PAGE).text
    assert (rows_checked(0), rows_checked(0)) == ([0], [])
    assert "Every row has been checked since" in staff.get(PAGE).text
    site.billing.debit([turn(tenant)])
    site.tamper(f"UPDATE usage_events SET input = input + 1 {mine} AND id = 2")
    assert (rows_checked(0), site.sql("SELECT fault FROM verifications")) == ([6], [(None,)])

    assert rows_checked(25) == [0]

    assert "has a cost that its counts do not give" in staff.get(PAGE).text
    assert site.sql(f"SELECT kind FROM alerts {mine}") == [("verify.fault",)]
    assert "at fault" in staff.get("/staff/").text
    assert site.cli("reconcile").returncode == 1
    site.tamper(f"UPDATE usage_events SET input = input - 1 {mine} AND id = 2")
    assert (rows_checked(27), site.sql("SELECT fault FROM verifications")) == ([0], [(None,)])


def test_verify_ends_on_a_row_with_the_last_number_there_is(books):
    site, tenant, mine = books
    site.tamper(
        f"UPDATE usage_events SET id = {2**63 - 1}, entry_id = {2**63 - 1} {mine} AND id = 6"
    )
    site.tamper(
        f"UPDATE ledger_entries SET id = {2**63 - 1}, usage_id = {2**63 - 1} {mine} AND id = 6"
    )
    site.tamper(f"UPDATE wallets SET last_id = {2**63 - 1}, balance = 0 {mine}")
    assert "the wallet holds 0.00" in site.faults(tenant)[0]


def test_with_stripe_down_the_local_findings_are_kept_and_past_runs_open(books):
    site, _, _ = books
    assert site.cli("reconcile").stdout.endswith("No drift.\n")
    site.tamper("UPDATE revenue_rollups SET cost = cost + 70000000 WHERE grouping = 'model'")

    with mock.patch.object(reconcile, "compare_with_stripe", side_effect=Unavailable("it is down")):
        drifted, clean = site.cli("reconcile"), site.cli("reconcile")

    assert "provider cost in the revenue rollup" in drifted.stdout
    assert "by 0.07" in drifted.stdout
    assert (clean.returncode, "No drift." in clean.stdout) == (1, False)
    assert "Stripe was not compared: it is down" in clean.stdout
    staff = site.browser("support")
    page = staff.get(PAGE).text
    assert "Stripe was not compared" in page
    runs = [staff.get(path).text for path in re.findall(rf'href="({PAGE}\?run=\d+)"', page)]
    assert ["$0.07" in run for run in runs] == [False, True, False]


def test_altering_an_old_entry_changes_the_statements_digest(new_site, monkeypatch):
    site = new_site()
    tenant = site.tenant("5")
    site.billing.debit([turn(tenant, "0.001") for _ in range(1100)])
    site.roll_up()

    def shown():
        with site.staff() as tx:
            return digest.up_to(tx, tenant.key, 1101)

    before = shown()
    site.tamper("UPDATE ledger_entries SET posted_at = '2020-01-01' WHERE id = 2")
    assert shown() != before

    # In a long ledger the entry is under a seal, until the worker's pass finds that broken.
    monkeypatch.setattr(digest, "ALWAYS_HASHED", 0)
    continuous.advance(site.runtime.payments, utcnow())
    assert shown() != before
