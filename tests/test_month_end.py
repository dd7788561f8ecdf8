"""The month-end report: it adds up, it chains, and a month that has ended never changes."""

import random
from collections import Counter, defaultdict
from datetime import timedelta
from decimal import Decimal

import pytest
from msgspec.structs import asdict

from engine.core.periods import month_of, next_month, previous_month, utcnow
from engine.invoicing import collection
from engine.month_end import positions, report
from engine.payments import settlement
from engine.tenants import tenants
from tests.callers import Api
from tests.harness import event, turn, unique, usd
from tests.pages import rows_of, table, words
from tests.postpaid.helpers import close, during, postpaid, standing

MONTHS = [month_of(utcnow().date())]
for _ in range(4):
    MONTHS.insert(0, previous_month(MONTHS[0]))
FIRST, SECOND, THIRD, LAST, PRESENT = MONTHS


@pytest.fixture
def books(new_site):
    site = new_site().serve("--no-worker")
    site.dated_until = site.sql("SELECT clock_timestamp()")[0][0]
    site.tamper("UPDATE deployment SET created_at = %s", [during(FIRST, 0)])
    return site


def dated(site, moment):
    """Move what has just been done back to this moment, as if it had been done then."""
    columns = """ledger_entries.posted_at wallets.posted_at usage_events.recorded_at
        receivable_entries.posted_at corrections.created_at tenants.created_at"""
    script = ""
    for name, column in (each.split(".") for each in columns.split()):
        # An invoice's entries must stay apart, and in order.
        apart = f"+ ({column} - '{site.dated_until}') / 1000" if "receivable" in name else ""
        script += f"""UPDATE {name} SET {column} = timezone('UTC', '{moment}'::timestamp {apart})
                      WHERE {column} > '{site.dated_until}';"""
    site.sql(script, settings=["session_replication_role = replica"])


def of(site, month):
    with site.runtime.portal.transaction(staff=True, snapshot=True) as tx:
        found = report.of_month(tx, month, utcnow())
        return found, report.bridge(tx, found)


def figures(site, month, tenant):
    return {name: n for name, n in asdict(of(site, month)[0].tenants[tenant.id]).items() if n}


def amounts(**named):
    return {name: usd(text) for name, text in named.items()}


def refund(site, topup, cents):
    site.stripe_account.api.refunds.create(
        {"payment_intent": topup.payment_intent, "amount": cents}
    )
    settlement.settle(site.stripe_account, topup.id)


def at_stripe(site, tenant, action, **params):
    sent, api = standing(site, tenant).sent, site.stripe_account.api
    if action == "credit":
        api.credit_notes.create({"invoice": sent.stripe_id} | params)
    else:
        getattr(api.invoices, action)(sent.stripe_id)
    collection.refresh(site.stripe_account, sent)


def random_history(site, chance):
    """Yields each month once its events are over."""
    people = [site.tenant(email="ap@example.com", postpaid=n > 2) for n in range(4)]
    unrefunded, trials = [], set()
    for month in MONTHS:
        for n in range(12):
            tenant, draw = chance.choice(people), chance.random()
            # Some land on the very first moment of the month.
            moment = during(month, 0) + n * timedelta(days=2) if month < PRESENT else None
            if draw < 0.2 and not site.wallet(tenant).postpaid:
                trial = tenant.key not in trials and chance.random() < 0.6
                trials |= {tenant.key} if trial else set()
                code = {"promotion_code": "TRIAL5"} if trial else {}
                unrefunded.append(site.top_up(tenant, str(chance.randint(8, 12)), **code))
            elif draw < 0.28 and unrefunded:
                refund(site, unrefunded.pop(chance.randrange(len(unrefunded))), 300)
            elif 0.28 <= draw < 0.36:
                with site.staff() as tx:
                    tenants.set_postpaid(tx, tenant, not site.wallet(tenant).postpaid)
            elif 0.36 <= draw < 0.52 and month > FIRST:
                invoice = close(site, tenant, previous_month(month))
                collection.send_due(site.stripe_account)
                if invoice and invoice.amount_due and chance.random() < 0.7:
                    at_stripe(
                        site, tenant, chance.choice(["pay", "void_invoice", "mark_uncollectible"])
                    )
            else:
                happened = (moment or utcnow()) - timedelta(days=chance.choice([0, 0, 20]))
                site.billing.debit(
                    [
                        turn(tenant, f"{chance.uniform(0.1, 3):.6f}", occurred_at=happened),
                        event(tenant, chance.randint(1, 99), occurred_at=happened),
                    ]
                )
            if chance.random() < 0.2:
                site.roll_up()
            if moment:
                dated(site, moment)
        yield month


def by_walking_the_ledger(site):
    """Each tenant's figures for each month, one entry at a time."""
    moved, closing, promotional = defaultdict(Counter), {}, Counter()
    for tenant, month, kind, amount, balance, discount, face in site.sql(
        """SELECT n.id, date_trunc('month', posted_at AT TIME ZONE 'UTC')::date, kind, e.amount,
                  balance_after, coalesce(t.discount, 0), coalesce(t.amount, 1)
           FROM ledger_entries e JOIN tenants n USING (tenant)
           LEFT JOIN topups t ON t.tenant = e.tenant AND t.id = e.topup_id ORDER BY e.id"""
    ):
        if kind == "topup":
            moved[tenant, month].update(paid=amount - discount, promotional=discount)
            promotional[tenant] += discount
        else:
            moved[tenant, month]["usage" if kind == "usage" else "reversals"] -= amount
            share = -amount if kind == "usage" else -amount * discount // face
            promotional[tenant] = max(promotional[tenant] - share, 0)
        closing[tenant, month] = balance, min(promotional[tenant], max(balance, 0))
    return moved, closing


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3, 4))])
def test_over_a_random_history_the_months_chain_add_up_and_end_on_the_wallets(books, seed):
    as_first_seen = {
        month: of(books, month)[0] for month in random_history(books, random.Random(seed))
    }
    moved, closing = by_walking_the_ledger(books)

    before = defaultdict(report.Figures)
    for month in MONTHS:
        found, bridge = of(books, month)
        assert found == as_first_seen[month]
        for name, row in found.tenants.items():
            last = before[name]
            assert (row.opening, row.opening_unbilled, row.opening_receivable) == (
                last.closing,
                last.unbilled,
                last.receivable,
            )
            movements = {n: getattr(row, n) for n in ("paid", "promotional", "usage", "reversals")}
            assert Counter(movements) == moved[name, month]
            unchanged = last.closing, last.closing_promotional
            assert (row.closing, row.closing_promotional) == closing.get((name, month), unchanged)
            assert (
                row.closing == row.opening + row.paid + row.promotional - row.usage - row.reversals
            )
            assert row.closing == row.closing_paid + row.closing_promotional - row.closing_overdrawn
            assert row.receivable == sum(v for n, v in asdict(row).items() if n.endswith("_days"))
            assert row.stripe_took == row.paid + row.topup_tax + row.plan_fees + row.collected
            before[name] = row
        for name, total in asdict(found.total).items():
            assert total == sum(getattr(row, name) for row in found.tenants.values())
        [direct] = books.sql(
            """SELECT coalesce(sum(charge) FILTER (WHERE posted), 0),
                      coalesce(sum(charge) FILTER (WHERE posted AND NOT happened), 0),
                      coalesce(sum(charge) FILTER (WHERE happened AND NOT posted), 0)
               FROM usage_events, LATERAL (SELECT
                   date_trunc('month', recorded_at AT TIME ZONE 'UTC') = %(m)s AS posted,
                   date_trunc('month', day::timestamp) = %(m)s AS happened) m""",
            {"m": month},
        )
        assert (bridge.posted, bridge.for_other_months, bridge.posted_in_other_months) == direct

    for name, row in before.items():
        tenant = books.find_tenant(name)
        wallet = books.wallet(tenant)
        invoices = books.api.all(f"/v1/tenants/{name}/invoices")
        carried = standing(books, tenant).invoice.carried_out if invoices else 0
        owed = sum(usd(i["owed"]) for i in invoices if i["status"] != "uncollectible")
        assert (row.closing, row.unbilled, row.receivable) == (
            wallet.balance,
            wallet.unbilled + carried,
            owed,
        )
    for name in ("paid", "promotional", "reversals", "postpaid_usage", "invoiced"):
        assert any(getattr(each.total, name) for each in as_first_seen.values()), name

    worked_out = [of(books, month) for month in MONTHS]
    assert positions.store_ended(books.runtime.payments)[:3] == MONTHS[:3]
    assert positions.store_ended(books.runtime.payments) == []
    assert [of(books, month) for month in MONTHS] == worked_out


def test_promotional_credit_is_spent_first_and_never_counts_as_paid(books):
    tenant = books.tenant()
    topup = books.top_up(tenant, "20", promotion_code="TRIAL5")
    books.billing.debit([turn(tenant, "2")])
    dated(books, during(LAST))
    books.billing.debit([turn(tenant, "4")])
    refund(books, topup, 1500)

    assert figures(books, LAST, tenant) == amounts(
        paid="15",
        promotional="5",
        usage="2",
        closing="18",
        closing_paid="15",
        closing_promotional="3",
        stripe_took="15",
    )
    assert figures(books, PRESENT, tenant) == amounts(
        opening="18",
        usage="4",
        reversals="20",
        closing="-6",
        closing_overdrawn="6",
        stripe_returned="15",
    )
    staff, month = books.browser("support"), f"{LAST:%Y-%m}"
    assert "Deferred revenue $15.00" in words(staff.get(f"/staff/finance?month={month}"))
    export = staff.get(f"/staff/finance/balances.csv?month={month}")
    assert f"balances-{month}.csv" in export.headers["Content-Disposition"]
    [row] = rows_of(export)
    assert (row["balance"], row["as_of"]) == ("18.00", str(PRESENT - timedelta(days=1)))


def test_an_invoice_ages_until_it_is_settled_and_settling_it_changes_no_earlier_month(books):
    tenant = postpaid(books)
    books.billing.debit([event(tenant, 27800, occurred_at=during(FIRST))])
    dated(books, during(FIRST))
    close(books, tenant, FIRST)
    collection.send_due(books.stripe_account)
    dated(books, during(SECOND))
    at_stripe(books, tenant, "credit", amount=7800)
    at_stripe(books, tenant, "pay")

    assert [figures(books, month, tenant) for month in (FIRST, SECOND, LAST, PRESENT)] == [
        amounts(postpaid_usage="278", unbilled="278"),
        amounts(
            opening_unbilled="278", invoiced="278", receivable="278", receivable_to_30_days="278"
        ),
        amounts(opening_receivable="278", receivable="278", receivable_61_to_90_days="278"),
        amounts(opening_receivable="278", collected="200", credited="78", stripe_took="200"),
    ]
    page = books.browser("owner", tenant).get(f"/t/{tenant.id}/statements/{FIRST:%Y-%m}")
    assert ("/invoices/" in page.text, "$0.00" in words(page)) == (True, False)


def test_opening_balances_and_corrections_are_kept_apart_from_cash_and_promotions(books, tmp_path):
    (tmp_path / "in.csv").write_text("id,name,balance\nmoved,Moved,40\n")
    assert books.cli("move-in", tmp_path / "in.csv", "--apply").returncode == 0
    moved, billed = books.find_tenant("moved"), postpaid(books)
    books.billing.debit([turn(moved, "10"), event(billed, 600)])
    days = "--from", "2025-01-01", "--to", "2099-01-01"
    correct = "correct", "--name", "half", "--reason", "Doubled", *days, "--reduce", "50", "--apply"
    assert books.cli(*correct).returncode == 0

    assert figures(books, PRESENT, moved) == amounts(
        moved_in="40", corrections="5", usage="10", closing="35", closing_paid="35"
    )
    assert figures(books, PRESENT, billed) == amounts(
        postpaid_usage="6", postpaid_corrections="3", unbilled="3"
    )
    assert of(books, PRESENT)[1] == report.Bridge(usd("16"), 0, 0, usd("8"), usd("8"))
    [row] = rows_of(books.browser("support").get("/staff/finance/month.csv"))
    assert (row["revenue"], row["meter_revenue"]) == ("8.00", "3.00")


def test_the_page_the_export_and_the_api_agree_and_refuse_what_they_do_not_understand(books):
    made = [books.tenant(balance) for balance in ("3", "5", "7")]
    staff, month, path = books.browser("support"), f"{PRESENT:%Y-%m}", "/v1/reports/month-end"

    *rows, total = rows_of(staff.get(f"/staff/finance/month-end.csv?month={month}"))

    assert [{"month": month} | row for row in books.api.all(path, month=month, limit=2)] == rows
    assert (
        books.api.get(path, month=month).json()["total"]["closing"] == total["closing"] == "15.00"
    )
    page = staff.get(f"/staff/month-end?month={month}")
    assert ["Closing", "$15.00"] in table(page, "Prepaid credit")
    assert [row[0] for row in table(page, "Tenants")] == [tenant.id for tenant in made[::-1]]
    assert "has not run yet" in words(page)
    assert books.cli("reconcile").returncode == 0
    assert "as Stripe has it" in words(staff.get("/staff/month-end"))

    for query in (f"month={next_month(PRESENT):%Y-%m}", "month=soon", f"month={month}&year=1"):
        assert books.api.get(f"{path}?{query}").status_code == 422
        for address in ("month-end", "finance/month-end.csv", "finance/balances.csv"):
            assert staff.get(f"/staff/{address}?{query}").status_code == 422, (address, query)
    assert staff.get(f"/t/{made[0].id}/usage.csv?month={month}").status_code == 422
    tied = Api(books.url, books.new_key("manage", tenant=made[0]))
    assert tied.get(path, month=month).status_code == 403


def test_a_meter_neither_shows_a_margin_nor_lifts_the_total(new_site):
    site = new_site(markup="1.25").serve("--no-worker")
    tenant = site.tenant(postpaid=True, name=unique("Acme"))
    site.billing.debit([turn(tenant, "4"), event(tenant, 500)])
    site.roll_up()
    site.billing.debit([event(tenant, 500)])
    staff = site.browser("support")

    page, export = staff.get("/staff/finance"), staff.get("/staff/finance/model.csv")

    for label in ("By month", "Tenants"):
        assert table(page, label)[0][3:] == ["$15.00", "$10.00", "$4.00", "$1.00", "20.0%"]
    assert table(page, "Models and meters")[0][5:] == ["Not known", "–", "–"]
    assert "revenue-by-model-all-months.csv" in export.headers["Content-Disposition"]
    assert [(r["margin"], Decimal(r["revenue"]), r["month"]) for r in rows_of(export)] == [
        ("", 10, "all"),
        ("1.00", 5, "all"),
    ]
    assert "20.0% of revenue from models" in words(staff.get("/staff"))
