"""One alert for each crossing, and the messages that it becomes."""

from unittest import mock

import psycopg

from engine import upkeep
from engine.core.models.guard import Budget
from engine.metering import budgets
from engine.tenants import alerts
from portal.notifications import fan_out
from tests.harness import hold, turn, usd


def raised(site, tenant):
    site.roll_up()
    rows = site.sql(
        "SELECT kind FROM alerts WHERE tenant = %s ORDER BY raised_at, kind DESC", [tenant.key]
    )
    return [kind.partition(".")[2] for (kind,) in rows]


def test_low_and_empty_are_raised_once_for_each_crossing(site):
    tenant = site.tenant("10")

    def spend(*costs):
        for cost in costs:
            site.billing.debit([turn(tenant, cost)])
            found = raised(site, tenant)
        return found

    assert spend("8", "1") == []
    assert spend("0.10", "0.10", "0.10") == ["low_balance"]
    assert spend("5", "5", "0.70") == ["low_balance", "empty"]
    site.top_up(tenant, "10")
    assert spend("1") == ["low_balance", "empty"]
    assert spend("9") == ["low_balance", "empty"] * 2


def test_spending_through_a_budget_raises_one_alert_for_each_user(site):
    tenant = site.tenant(postpaid=True)
    site.api.post(
        f"/v1/tenants/{tenant.id}/budgets", {"amount": "1", "period": "month", "user": "*"}
    )
    for user in ("ann", "ann", "ann", "bob", "cy", "cy"):
        site.billing.debit([turn(tenant, "0.60", user=user)])
        found = raised(site, tenant)
    assert found == ["reached", "reached"]


def test_a_refused_hold_says_what_it_needs_and_the_alert_waits_for_the_real_crossing(site):
    budgeted, funded = site.tenant("50"), site.tenant("21")
    site.api.post(f"/v1/tenants/{budgeted.id}/budgets", {"amount": "10", "period": "month"})
    site.billing.debit([turn(budgeted, "0.75")])

    refusals = site.billing.hold(hold(budgeted, "12.50")), site.billing.hold(hold(funded, "312"))

    assert "needs up to 12.50 USD; 9.25 USD is left of the monthly budget" in refusals[0].detail
    assert "needs up to 312.00 USD; 21.00 USD is available" in refusals[1].detail
    assert raised(site, budgeted) == raised(site, funded) == []
    site.billing.debit([turn(budgeted, "8.50"), turn(funded, "21")])
    assert (raised(site, budgeted), raised(site, funded)) == (["low"], ["low_balance", "empty"])
    site.billing.debit([turn(budgeted, "0.75")])
    assert raised(site, budgeted) == ["low", "reached"]


def test_a_wallet_that_owes_a_turn_is_empty(site):
    tenant = site.tenant("1")
    site.billing.hold(hold(tenant, "0.50", "dear"))
    site.billing.debit([turn(tenant, "2", "dear")])

    upkeep.collect_unpaid(site.runtime.payments_billing)

    [(message,)] = site.sql("SELECT message FROM alerts WHERE tenant = %s", [tenant.key])
    assert "holds 1.00 USD, too little for a turn that is still unpaid" in message


def test_thousands_of_users_at_their_cap_take_few_statements_and_send_one_email(new_site):
    site, statements = new_site(), []
    crowd, quiet = (site.tenant(postpaid=True, email=f"{n}@example.com") for n in "ab")
    with site.staff() as tx:
        for tenant in (crowd, quiet):
            cap = {"set_by": "owner", "period": "month", "end_user": "*", "amount": usd("0.10")}
            budgets.put(tx, Budget(tenant_key=tenant.key, **cap))
    site.billing.debit([turn(crowd, user=f"user-{n}") for n in range(3000)])
    site.billing.debit([turn(quiet, user="ann")])
    execute = psycopg.Cursor.execute

    def counted(cursor, query, *args, **options):
        statements.append(query)
        return execute(cursor, query, *args, **options)

    with mock.patch.object(psycopg.Cursor, "execute", counted):
        site.roll_up()
        more = fan_out.queue_alerts(site.runtime)

    assert (site.count("alerts", crowd), len(statements) < 60) == (3000, True)
    emails = "SELECT address, body FROM outbox ORDER BY address"
    assert (more, [to for to, _ in site.sql(emails)]) == (True, ["a@example.com", "b@example.com"])
    while fan_out.queue_alerts(site.runtime):
        pass
    [(_, body), _] = site.sql(emails)
    assert f"/t/{crowd.id}/limits" in body
    assert "user-" not in body, "text that an app sent is never emailed"


def test_an_alert_of_an_unknown_kind_is_set_aside_and_the_rest_go_out(new_site):
    site = new_site()
    tenant = site.tenant(email="ap@example.com")
    with site.runtime.payments.transaction() as tx:
        alerts.announce(tx, tenant.key, "from.the.future", "1", "Hello")
        alerts.announce(tx, tenant.key, alerts.PAYMENT_FAILED, "2", "It failed.", topup_id="top_1")

    for _ in range(2):
        fan_out.queue_alerts(site.runtime)

    [(body,)] = site.sql("SELECT body FROM outbox")
    assert body.endswith(f"/t/{tenant.id}/topups/top_1\n")
    assert site.sql("SELECT subject, problem FROM set_aside") == [
        ("from.the.future 1", "this version does not know the kind from.the.future")
    ]


def test_a_tenant_whose_rows_cannot_be_rolled_up_stops_nobody_else(new_site):
    site = new_site()
    broken, sound = site.tenant(postpaid=True), site.tenant(postpaid=True)
    site.billing.debit([turn(broken), turn(sound)])
    site.sql(f"ALTER TABLE usage_rollups ADD CONSTRAINT planted CHECK (tenant <> {broken.key})")

    site.roll_up()

    assert site.count("usage_rollups", sound) > 0
    assert site.sql("SELECT job, tenant FROM set_aside") == [("rollups", broken.key)]
    site.sql("ALTER TABLE usage_rollups DROP CONSTRAINT planted")
    site.sql("UPDATE set_aside SET tried_at = now() - interval '1 hour'")
    site.roll_up()
    assert (site.count("usage_rollups", broken) > 0, site.count("set_aside", broken)) == (True, 0)
