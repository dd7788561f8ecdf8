"""Reconciliation finds drift, and never touches the ledger."""

import json

from engine.audit.reconcile import reconcile
from engine.billing import Billing
from engine.core.periods import DAY, utcnow
from engine.invoicing import collection as invoicing
from engine.payments import stripe_events
from engine.tenants import tenants
from tests.harness import event, hold, turn, usd
from tests.postpaid.helpers import LAST, close, during

DRIFTS = [
    (
        "rollup",
        "0.25",
        "UPDATE usage_rollups SET charge = charge + 250000000 {mine} AND facet = 'all' AND NOT postpaid",
    ),
    (
        "revenue",
        "0.25",
        "UPDATE revenue_rollups SET charge = charge + 250000000 WHERE key = '{key}' AND month = '{last}'",
    ),
    ("wallet", "-0.25", "UPDATE wallets SET balance = balance - 250000000 {mine}"),
    ("unbilled", "0.25", "UPDATE wallets SET accrued = accrued + 250000000 {mine}"),
    ("invoice", "0.25", "UPDATE invoices SET total = total + 250000000 {mine}"),
    (
        "payment",
        "5.00",
        "UPDATE sandbox_objects SET body = body || '{unpaid}' WHERE id = '{session}'",
    ),
    (
        "stripe invoice",
        "-0.25",
        "UPDATE sandbox_objects SET body = body || '{larger}' WHERE id = '{invoice}'",
    ),
]


def test_a_drift_planted_in_each_comparison_is_found(new_site):
    site = new_site().serve("--no-worker")
    everyone = []
    for _ in DRIFTS:
        everyone.append(tenant := site.tenant("5", email="a@example.com"))
        site.billing.debit([turn(tenant, user="ann", tags=["a", "b"])])
        with site.staff() as tx:
            tenants.set_postpaid(tx, tenant, True)
        site.billing.debit([event(tenant, 100, occurred_at=during(LAST))])
        close(site, tenant, LAST)
        site.billing.debit(
            [event(tenant, 5, occurred_at=during(LAST)), event(tenant), event(tenant)]
        )
    Billing(site.runtime.ingest, lambda: utcnow() - DAY).hold(hold(tenant, "0.40"))
    invoicing.send_due(site.stripe_account)
    site.roll_up()
    stripe_events.sweep(site.stripe_account)
    clean = site.cli("reconcile")
    assert (
        clean.returncode,
        "7 of 28 postpaid (25.00%)" in clean.stdout,
        "1, for up to 0.40" in clean.stdout,
    ) == (0, True, True)

    for tenant, (_, _, statement) in zip(everyone, DRIFTS, strict=True):
        mine = f"WHERE tenant = {tenant.key}"
        [(session,)], [(invoice,)] = (
            site.sql(f"SELECT session FROM topups {mine}"),
            site.sql(f"SELECT stripe_id FROM invoice_collections {mine}"),
        )
        changed = {
            "unpaid": json.dumps({"payment_status": "unpaid"}),
            "larger": json.dumps({"subtotal": 125}),
        }
        site.tamper(
            statement.format(
                mine=mine, key=tenant.key, last=LAST, session=session, invoice=invoice, **changed
            )
        )
    ledger = site.sql("SELECT * FROM ledger_entries ORDER BY tenant, id")

    found = {
        (drift.tenant, drift.check, drift.amount)
        for drift in reconcile(site.stripe_account, utcnow()).drifts
    }

    assert found >= {
        (t.id, check, usd(amount)) for t, (check, amount, _) in zip(everyone, DRIFTS, strict=True)
    }
    again = site.cli("reconcile")
    assert (again.returncode, "rollup" in again.stdout) == (1, False)
    assert f"{everyone[2].id}: the wallet differs from its ledger by -0.25" in again.stdout
    assert everyone[2].id in site.browser("support").get("/staff/reconciliation").text
    assert site.sql("SELECT * FROM ledger_entries ORDER BY tenant, id") == ledger
