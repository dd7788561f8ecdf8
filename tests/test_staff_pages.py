"""The staff's first page, the tenant list, search, the audit log and the API reference."""

import html
import re
import subprocess

import pytest

from engine.audit.reconcile import reconcile
from engine.core.periods import DAY, month_of, previous_month, utcnow
from engine.invoicing import closing, collection
from engine.tenants import tenants
from tests.harness import event, hold, turn, unique, usd
from tests.pages import link, table, words


@pytest.fixture
def fresh(new_site):
    return new_site().serve("--no-worker")


def debtor(site, units, **options):
    """A postpaid tenant with an open invoice for these units at a cent each."""
    tenant = site.tenant(postpaid=True, email="ap@example.com", **options)
    month = previous_month(month_of((utcnow() - DAY).date()))
    site.billing.debit([event(tenant, units, occurred_at=f"{month}T12:00:00Z")])
    closing.close(site.runtime.payments, tenant, month, utcnow())
    collection.send_due(site.stripe_account)
    return tenant


def test_a_new_install_shows_the_steps_to_its_first_billed_turn(fresh):
    assert "turnledger users create" in words(fresh.browser().get("/login"))
    operator = fresh.browser("operator")
    assert "turnledger users create" not in words(fresh.browser().get("/login"))
    assert re.findall(r"([\w ]+): done", words(operator.get("/staff/")))[0].endswith("an operator")

    tenant = fresh.tenant("1")
    page = operator.get("/staff/")
    assert words(page).count(": done") == 4
    [command] = re.findall(r"<pre>(curl.*?)</pre>", page.text, re.S)
    environment = fresh.environment | {"TURNLEDGER_API_KEY": fresh.key}
    subprocess.run(["bash", "-ec", html.unescape(command)], env=environment, capture_output=True)

    assert fresh.balance(tenant) == usd("0.994")
    assert "Steps to" not in words(operator.get("/staff/"))


def test_the_first_page_shows_the_business_and_what_needs_attention(fresh):
    late, tenant, support = debtor(fresh, 20_600), fresh.tenant("10"), fresh.browser("support")
    fresh.billing.debit([turn(tenant, "2.5")])
    assert "Needs attention Nothing does" in words(support.get("/staff/"))
    fresh.billing.debit([turn(tenant, model="mystery") for _ in range(2)])
    fresh.roll_up()
    fresh.tamper("UPDATE usage_rollups SET charge = charge + 1 WHERE tenant = %s", [tenant.key])
    reconcile(fresh.stripe_account, utcnow())
    fresh.tamper("UPDATE invoice_collections SET due_at = now() - interval '1 day'")
    fresh.sql("""INSERT INTO schedules (job, due_at, problem, failing_since)
                 VALUES ('email', now(), 'no route to the mail server', now())""")

    said = words(support.get("/staff/"))

    for expected in (
        f"Revenue in {utcnow():%B} $2.50",
        "Owed to you $206.00 By 1 tenant",
        "Unspent credit $7.50",
        f"Overdue invoice {late.name} $206.00 for",
        "found drift in",
        "“email” has been failing since",
        "2 requests were refused",
        "the model mystery from test",
    ):
        assert expected in said


def test_the_tenant_list_sorts_and_shows_spend_and_debt(fresh):
    owing, busy, rich = debtor(fresh, 20_600), fresh.tenant("10"), fresh.tenant("50")
    fresh.billing.debit([turn(busy, "3")])
    with fresh.staff() as tx:
        for n in range(55):
            tenants.create(tx, f"idle-{n:02}", "Idle")
    support = fresh.browser("support")

    def first(sort):
        return table(support.get("/staff/tenants", params={"sort": sort}), "Tenants")[0]

    assert (first("-owed")[0], first("-owed")[-1]) == (f"{owing.name} {owing.id}", "$206.00")
    assert first("-this_month")[::2] == [f"{busy.name} {busy.id}", "$3.00", "$7.00"]
    assert first("-balance")[0] == f"{rich.name} {rich.id}"
    page = support.get("/staff/tenants")
    assert len(table(page, "Tenants") + table(support.get(link(page, "Next →")), "Tenants")) == 58


def test_a_postpaid_overview_leads_with_what_is_owed_when_and_how_to_pay(site):
    tenant = debtor(site, 20_600)
    owner = site.browser("owner", tenant)

    page = owner.get(f"/t/{tenant.id}/")

    assert re.search(rf"Overview {tenant.name} You owe \$206.00 .* is due by \d", words(page))
    assert "/invoice" in owner.get(link(page, "Pay $206.00"), allow_redirects=False).url
    assert owner.get(link(page, "Pay $206.00"), allow_redirects=False).status_code == 303


def test_search_finds_end_users_and_invited_people_and_has_a_pager(site):
    rolled, recent, user, stem = site.tenant("1"), site.tenant("1"), unique("Ann"), unique("many")
    site.billing.debit([turn(rolled, user=user)])
    site.roll_up()
    site.billing.debit([turn(recent, user=user)])
    operator, email = site.browser("operator"), f"{unique('guest')}@example.com"
    operator.submit(f"/t/{rolled.id}/team/invitations", email=email, role="viewer")
    with site.staff() as tx:
        for n in range(30):
            tenants.create(tx, f"{stem}-x{n}", "Many")

    def search(text):
        return operator.get("/staff/", params={"q": text})

    assert sorted(table(search(user), "Results")) == sorted(
        [user, "End user", tenant.id] for tenant in (rolled, recent)
    )
    assert table(search(email.upper()), "Results") == [[email, "Invited as viewer", rolled.id]]
    pages = [first := search(f"{stem}-x"), operator.get(link(first, "Next →"))]
    assert len({row[2] for page in pages for row in table(page, "Results")}) == 30


def test_support_can_page_through_every_refusal_that_is_kept(site):
    tenant, support, seen = site.tenant(), site.browser("support"), set()
    for n in range(60):
        site.billing.hold(hold(tenant, event_id=f"refused-{n}"))
    address = f"/staff/tenants/{tenant.id}"

    while address:
        page = support.get(address)
        seen |= {row[0] for row in table(page, "Refusals")}
        address = link(page, "Next →")

    assert len(seen) == 60


def test_the_audit_log_says_what_changed_and_filters_by_action(site):
    tenant, operator = site.tenant(), site.browser("operator")
    for amount in ("10", "25"):
        site.api.post(f"/v1/tenants/{tenant.id}/budgets", {"amount": amount, "period": "day"})
    site.sql(
        """INSERT INTO audit_log (actor, action, tenant, detail)
           VALUES ('command line', 'budget set', %s, '{"period":"day","amount":"3"}')""",
        [tenant.key],
    )
    operator.get(f"/t/{tenant.id}/")

    page = operator.get("/staff/audit", params={"of": tenant.id, "action": "budget set"})

    old, changed, _ = table(page, "Audit log")
    assert old[0] == "Budget set period day, amount 3"
    assert re.search(r"daily budget .* changed from \D?10.00.* to \D?25.00", changed[0])
    assert changed[1].startswith("The key test")
    assert '<option value="tenant viewed">' in page.text


def test_every_example_in_the_reference_runs(fresh):
    with fresh.staff() as tx:
        acme, _ = tenants.create(tx, "acme", "Acme")
    fresh.top_up(acme, "5")
    page = fresh.browser().get("/docs")
    commands = map(html.unescape, re.findall(r"<pre>(curl.*?)</pre>", page.text, re.S))
    # An id must be filled in, and dollars need no exchange rate.
    commands = [each for each in commands if not re.search("/ID|exchange-rates", each)]
    environment = fresh.environment | {"TURNLEDGER_API_KEY": fresh.key}

    for command in sorted(commands, key=lambda each: "/v1/meters" not in each):
        ran = subprocess.run(
            ["bash", "-c", f"{command} --fail-with-body"], env=environment, capture_output=True
        )
        assert (ran.returncode, b'"code"' in ran.stdout) == (0, False), (command, ran.stdout)

    assert len(commands) > 20
    assert all(word in words(page) for word in ("anthropic", "x-ai", "budget_exceeded"))
