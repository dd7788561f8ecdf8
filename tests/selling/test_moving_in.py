"""`move-in` creates tenants, adopts their customers and opens their balances, once."""

import pytest

from engine.audit.against_stripe import compare_with_stripe
from engine.payments import stripe_events
from engine.reporting import revenue
from engine.tenants import tenants
from tests.harness import usd
from tests.payments.helpers import kinds, subscribe, words
from tests.selling.helpers import is_sound, killed


def move_in(site, text, *options, status=0, encoding="utf-8"):
    (file := site.folder / "customers.csv").write_bytes(text.encode(encoding))
    ran = site.cli("move-in", file, *options)
    assert ran.returncode == status, ran.stdout + ran.stderr
    return ran.stdout + ran.stderr


def tenant(site, tenant_id):
    with site.staff() as tx:
        return tenants.find(tx, tenant_id)


def test_a_spreadsheets_file_moves_in_once_and_is_reported_apart(shop):
    customer = shop.stripe_account.api.customers.create({}).id
    file = (
        "\ufeffCustomers, as of January\r\n\r\n"
        "ID;Name;E-Mail;Time zone;Billing;Stripe Customer;Balance\r\n"
        f'acme; Acme Müller ;AP@Acme.example;europe/berlin;;{customer};"$1.250,40"\r\n'
        ";;;;;;\r\n"
        '="007";Bond;;;Pre-paid;;0,10\r\n'
        "big;Big;;;;;2.000\r\n"
        "later;Later;ap@later.example;;POSTPAID;;\r\n"
    )
    assert "Would move in 4 tenants, with 3250.50 USD" in move_in(shop, file)
    assert shop.sql("SELECT * FROM tenants") == []

    assert "Moved in 4 tenants, with 3250.50 USD" in move_in(shop, file, "--apply")
    assert "Moved in 0 tenants, with 0.00 USD. Here already: 4" in move_in(shop, file, "--apply")

    acme = shop.api.get("/v1/tenants/acme").json()
    assert (acme["name"], acme["email"], acme["timezone"], acme["stripe_customer"]) == (
        "Acme Müller",
        "ap@acme.example",
        "Europe/Berlin",
        customer,
    )
    assert [kinds(shop, tenant(shop, name)) for name in ("acme", "007", "big", "later")] == [
        *([("topup", amount)] for amount in ("1250.40", "0.10", "2000.00")),
        [],
    ]
    [topup] = shop.api.all("/v1/tenants/acme/topups")
    page = shop.browser("viewer", tenant(shop, "acme")).get(f"/t/acme/topups/{topup['id']}")
    assert (topup["purpose"], "Opening balance" in words(page)) == ("opening", True)
    with shop.staff() as tx:
        [month] = revenue.takings(tx)
    assert (month.cash, month.promotions, month.moved_in) == (0, 0, usd("3250.50"))
    assert is_sound(shop)


def test_every_fault_in_the_file_is_named_and_nothing_is_changed(shop):
    used, opened = shop.tenant("5", name="Used"), "id,name,balance\nopened,Opened,5\n"
    move_in(shop, opened, "--apply")
    free = shop.stripe_account.api.customers.create({}).id
    rows = [
        (f"fine,Fine,,,,{free},10.00", None),
        ("fine,Fine,,,,,", "id fine is also on line 2"),
        (f"twin,Twin,,,,{free},", "is also on line 2"),
        ("no way,Spaces,,,,,", "id must be"),
        ("nameless,,,,,,", "name is empty"),
        ("a,A,nobody,,,,", "email must be"),
        ("b,B,,Mars/Olympus,,,", "timezone must be"),
        ("c,C,,,monthly,,", "prepaid or postpaid"),
        ("d,D,,,postpaid,,5", "a postpaid tenant cannot have a balance"),
        ("e,E,,,,,-5", "not an amount of 0 or more"),
        ("f,F,,,,,€5", "not an amount of 0 or more in USD"),
        ("g,G,,,,,0.005", "a multiple of 0.01 USD"),
        ("h,H,,,,,1000000", "Stripe's most"),
        ("i,I,,,,cus_nobody,", "Stripe has no customer"),
        (f"j,J,,,,{shop.customer(used)},", "belongs to another tenant"),
        (f"{used.id},Used,,,,,5", "has ledger entries"),
        ("opened,Opened,,,,,6", "was opened with 5.00 USD already"),
    ]
    header = "id,name,email,timezone,billing,stripe_customer,balance\n"

    said = move_in(
        shop, header + "\n".join(row for row, _ in rows), "--apply", status=1
    ).splitlines()

    assert said.pop() == "Error: 16 rows to mend. Nothing was changed."
    for number, (line, (_, fault)) in enumerate(zip(said, rows[1:], strict=True), 3):
        assert (line.startswith(f"line {number}: "), fault in line) == (True, True), line
    assert shop.sql("SELECT count(*) FROM tenants") == [(2,)]


@pytest.mark.parametrize(
    ("file", "said"),
    [
        ('id,name,balance\na,A,"1,250"\n', "is ambiguous: give --decimal-mark"),
        ("id,name,credit\na,A,5\n", "unknown column “credit”"),
        ("id,balance\na,5\n", "there is no name column"),
        ("", "the file is empty"),
        ("id,name\na,Müller\n", "--encoding cp1252"),
    ],
)
def test_a_file_that_may_not_mean_what_it_seems_is_refused(site, file, said):
    assert said in move_in(site, file, status=1, encoding="cp1252")


def test_a_plan_credits_only_the_invoices_paid_after_the_move(shop):
    customer = shop.stripe_account.api.customers.create({}).id
    plan = subscribe(shop, customer)
    earlier = "jsonb_set(body, '{status_transitions,paid_at}', to_jsonb((body ->> 'created')::bigint - 60))"
    shop.sql(f"UPDATE sandbox_objects SET body = {earlier} WHERE id = '{plan.latest_invoice}'")
    move_in(shop, f"id,name,stripe_customer,balance\nacme,Acme,{customer},12\n", "--apply")

    stripe_events.sweep(shop.stripe_account)
    shop.control(f"subscriptions/{plan.id}/renew")

    assert kinds(shop, tenant(shop, "acme")) == [("topup", "12.00"), ("topup", "25.00")]


def test_reconcile_finds_an_opening_balance_that_stripe_does_not_confirm(shop):
    move_in(shop, "id,name,balance\nacme,Acme,12\n", "--apply")
    shop.sql("DELETE FROM sandbox_objects WHERE kind = 'invoice'")
    assert [drift.amount for drift in compare_with_stripe(shop.stripe_account)] == [usd("12")]


@pytest.mark.slow
def test_killed_around_each_write_to_stripe_it_resumes_and_opens_once(shop):
    for kills in range(20):
        (file := shop.folder / "one.csv").write_text(f"id,name,balance\nt{kills},T,12\n")
        died = killed(
            shop, kills // 2 + 1, ["before", "after"][kills % 2], "move-in", file, "--apply"
        )
        shop.control("forget-keys")
        assert shop.cli("move-in", file, "--apply").returncode == 0
        assert kinds(shop, tenant(shop, f"t{kills}")) == [("topup", "12.00")]
        if not died:
            break
    assert (died, kills >= 10, is_sound(shop)) == (False, True, True)
    assert len(shop.stripe_account.api.customers.list({"limit": 100}).data) == kills + 1


def test_a_tenant_arrives_on_a_pinned_rate_card_and_no_other(shop):
    file = "id,name,Rate card\nacme,Acme,Enterprise\n"
    assert "must be a pinned card" in move_in(shop, file, "--apply", status=1)
    shop.cli("pin", "--rate-card", "enterprise", "--markup", "1.1")

    move_in(shop, file, "--apply")

    assert shop.api.get("/v1/tenants/acme").json()["rate_card"] == "enterprise"
    assert "another rate_card" in move_in(shop, file.replace("Enterprise", "default"), status=1)
