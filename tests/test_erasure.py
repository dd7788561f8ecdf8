"""`erase` leaves no name behind, and leaves the books, and everyone else, as they were."""

import zipfile
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from urllib.parse import quote

import psycopg
import pytest

from engine.billing import Billing
from engine.core import set_aside
from engine.core.periods import utcnow
from engine.erasure import usage
from engine.erasure.erasure import Erasure
from engine.invoicing import collection
from engine.outcomes import Billed, Duplicate
from engine.tenants import tenants
from portal.notifications import fan_out
from tests.callers import PASSWORD
from tests.harness import event, hold, turn
from tests.postpaid.helpers import LAST, close, during

# Every column that can hold text is in one of these two lists. For a new one, either make `erase`
# cover it and plant a name in it below, or say here why it never holds a customer's identity.
ERASED = """
    alerts: crossing data message; api_keys: created_by name; audit_log: actor address detail;
    auto_topups: paused; budgets: end_user; corrections: terms; holds: end_user;
    invoice_collections: problem; one_time_links: created_by email;
    outbox: address body log problem subject; refusals: detail; sandbox_objects: body;
    set_aside: problem subject; stripe_customers: card_label payment_method; tenants: email name;
    topups: problem return_url; unpaid_turns: report; usage_events: end_user tags;
    usage_rollups: value; usage_tags: tag; users: email password_hash recovery_digests totp_secret;
    sessions: offered_secret"""
SAFE = {
    "ids that stop a second charge, which the docs say remain": """
        tenants: id; usage_events: event_id; holds: attempt event_id; unpaid_turns: event_id;
        refusals: event_id; uncharged_usage: event_id; topups: idempotency_key""",
    "our own ids, and Stripe's ids and links": """
        api_keys: id; corrected_rows: correction_id; correction_sums: correction_id;
        corrections: id topup_id; invoice_collections: hosted_url stripe_id; ledger_entries: topup_id;
        outbox: message_id; payments: stripe_id topup_id; sandbox_objects: id;
        stripe_customers: stripe_id; stripe_reads: subject;
        topups: charge checkout_url id payment_intent promotion_id receipt_url session stripe_invoice""",
    "one of a few fixed words": """
        alembic_version: version_num; alerts: digest kind; api_keys: scopes; audit_log: action;
        budgets: period set_by; deployment: currency payments; holds: tier;
        invoice_collections: reminded status waits_for; ledger_entries: kind; memberships: role;
        one_time_links: purpose role; outbox: channel status; refusals: code request;
        revenue_rollups: grouping; sandbox_objects: kind; schema_support: oldest;
        sessions: method role; set_aside: job; tenants: timezone; topups: purpose status;
        usage_rollups: facet; users: staff_role""",
    "models, meters, prices and amounts": """
        correction_sums: item; holds: model provider; meters: event_type; month_ends: totals;
        price_rates: others tier; price_withdrawals: withdrawn_from;
        prices: model names provider same_as_model same_as_provider source;
        rate_card_choices: rate_card; rate_cards: meters models name; revenue_rollups: key;
        stored_months: usage_by_month; topups: plan promotion_code; uncharged_usage: name provider;
        usage_events: extras item provider; usage_rollups: item; wallets: rate_card""",
    "the operator's and the staff's own": """
        branding: colour logo name; corrections: name reason; invoices: lines;
        sso_identities: issuer subject; webhook_endpoints: id secret url""",
    "reports on jobs and reads, which name rows by id": """
        reconciliations: report; schedules: holder job memo problem; stripe_reads: problem;
        verifications: fault""",
    "random, a digest, or encrypted under a key that is not kept": """
        api_keys: digest; deployment: secret; erasures: salt; ledger_seals: digest;
        one_time_links: digest; sent_forms: digest reply; sessions: digest; throttles: subject""",
}
USER, OTHER_USER = "zoë planted@end.example", "quentin-planted"


def columns(listing):
    tables = (line.partition(":") for line in listing.split(";"))
    return [f"{table.strip()}.{name}" for table, _, names in tables for name in names.split()]


def test_every_column_of_text_is_erased_or_known_to_be_safe(site):
    found = site.sql(
        """SELECT table_name || '.' || column_name FROM information_schema.columns
           WHERE table_schema = 'public' AND table_name NOT LIKE 'citus%' AND ltrim(udt_name, '_')
               NOT IN ('bool', 'int2', 'int4', 'int8', 'numeric', 'float8', 'date', 'timestamptz')"""
    )
    listed = columns(";".join([ERASED, *SAFE.values()]))
    assert sorted(name for (name,) in found) == sorted(listed)


def planted(site):
    """A tenant whose every name says "planted", with one of everything that can hold a name."""
    operator, base = site.browser("operator"), "/v1/tenants/acme"
    operator.submit("/staff/webhooks", url="http://127.0.0.1:9/hook")
    site.api.post(
        "/v1/tenants", {"id": "acme", "name": "Planted & Co", "email": "a@planted.example"}
    )
    change = {"name": "Planted GmbH", "email": "ap@planted.example"}
    assert site.api.request("PATCH", base, change).ok
    tenant = site.find_tenant("acme")
    for name, role in [("owner", "owner"), ("left", "viewer")]:
        person = "--email", f"{name}@planted.example", "--role", role, "--tenant", "acme"
        site.cli("users", "create", *person, "--password-stdin", stdin=PASSWORD)
        site.browser().sign_in(f"{name}@planted.example")
        site.browser().submit("/forgot", email=f"{name}@planted.example")
    site.cli(
        "users", "reset", "--email", "left@planted.example", "--password-stdin", stdin=PASSWORD
    )
    [(left,)] = site.sql("SELECT id FROM users WHERE email LIKE 'left@%'")
    owner = site.browser()
    owner.sign_in("owner@planted.example")
    assert owner.submit(f"/t/acme/team/members/{left}", role="none").ok
    assert owner.submit("/t/acme/team/invitations", email="new@planted.example", role="viewer").ok
    assert owner.submit("/t/acme/team/keys", name="Planted's laptop").ok
    site.top_up(tenant, "5", save_card=True)
    assert site.api.post(
        f"{base}/topups", {"amount": "5", "return_url": "https://planted.example"}
    ).ok

    for user, tag in [(USER, "planted zoë"), (OTHER_USER, "planted quentin")]:
        labels = {"user": user, "tags": [tag, "planted-shared"]}
        assert site.api.post(f"{base}/budgets", {"amount": "1", "period": "day", "user": user}).ok
        site.billing.hold(hold(tenant, "0.01", f"unpaid-{len(user)}", user=user))
        Billing(site.runtime.ingest, lambda: utcnow() - timedelta(hours=1)).hold(
            hold(tenant, user=user)
        )
        site.billing.debit(
            [turn(tenant, "1", f"first-{len(user)}", **labels), event(tenant, **labels)]
        )
        site.billing.hold(hold(tenant, user=user))
        site.roll_up()
        site.billing.debit([event(tenant, **labels)])
        assert operator.get(f"/t/acme/usage?user={quote(user)}&tag={quote(tag)}").ok
    days = "--from", "2025-01-01", "--to", "2099-01-01", "--tag", "planted zoë"
    site.cli("correct", "--name", "c", "--reason", "Doubled", *days, "--reduce", "1", "--apply")
    with site.staff() as tx:
        tenants.set_postpaid(tx, tenant, True)
    site.billing.debit([event(tenant, 500, user=USER, occurred_at=during(LAST))])
    close(site, tenant, LAST)
    collection.send_due(site.stripe_account)
    with site.staff() as tx:
        tenants.set_postpaid(tx, tenant, False)
        set_aside.note(tx, "rollups", tenant.key, "rows", ValueError(f"bad row of {USER}"))
    for user, tag in [(USER, "planted zoë"), (OTHER_USER, "planted quentin")]:
        site.billing.debit([turn(tenant, "20", f"unpaid-{len(user)}", user=user, tags=[tag])])
    fan_out.queue_alerts(site.runtime)
    # The rows above now have a markup that is no longer pinned.
    assert site.cli("pin", "--markup", "2").returncode == 0
    return tenant


def tables_naming(site, tmp_path, *names):
    assert site.cli("backup", tmp_path / "dump").returncode == 0
    with zipfile.ZipFile(tmp_path / "dump") as dump:
        texts = {table: dump.read(table).decode().lower() for table in dump.namelist()}
    return {table for table, text in texts.items() if any(name in text for name in names)}


def books(site):
    return [
        site.sql("SELECT * FROM ledger_entries ORDER BY tenant, id"),
        site.sql(
            "SELECT to_jsonb(u) - 'end_user' - 'tags' FROM usage_events u ORDER BY tenant, id"
        ),
        site.sql("SELECT event_id, charge FROM unpaid_turns ORDER BY 1"),
        site.sql("SELECT event_id, amount FROM holds ORDER BY 1"),
    ]


def spend_by(site, tenant, by):
    groups = site.api.get(f"/v1/tenants/{tenant.id}/usage/summary", by=by).json()["data"]
    return {group["key"]: group["charge"] for group in groups}


def assert_sound(site):
    assert site.cli("verify").stdout == "The books are sound.\n"
    assert site.cli("reconcile").stdout.splitlines()[-1] == "No drift."


@pytest.fixture
def shop(new_site):
    return new_site().serve("--no-worker")


def test_after_a_tenant_is_erased_a_dump_holds_none_of_its_names(shop, tmp_path):
    tenant, neighbour = planted(shop), shop.tenant("5", name="Neighbour")
    both = shop.user("owner", neighbour)
    person = "--email", both, "--role", "viewer", "--tenant", "acme", "--password-stdin"
    shop.cli("users", "create", *person, stdin=PASSWORD)
    shop.billing.debit([turn(neighbour, user="bystander", tags=["theirs"])])
    before, spend = books(shop), spend_by(shop, tenant, "user")
    holding = {name.partition(".")[0] for name in columns(ERASED)}
    unplanted = {"auto_topups", "invoice_collections", "sessions", "stripe_customers"}

    shown = shop.cli("erase", "--tenant", "acme").stdout

    assert ("left@planted.example" in shown, f"{both}, whose account stays" in shown) == (
        True,
        True,
    )
    assert tables_naming(shop, tmp_path, "planted") == holding - unplanted

    for _ in range(2):
        assert shop.cli("erase", "--tenant", "acme", "--apply").returncode == 0
        assert tables_naming(shop, tmp_path, "planted", "ending 4242") == set()

    assert (books(shop), shop.sql("SELECT * FROM erasures")) == (before, [])
    assert sorted(spend_by(shop, tenant, "user").values()) == sorted(spend.values())
    assert_sound(shop)
    assert isinstance(shop.billing.debit([turn(tenant, "1", f"first-{len(USER)}")])[0], Duplicate)
    assert spend_by(shop, neighbour, "tag") == {"theirs": "0.20"}
    assert neighbour.id in shop.browser().sign_in(both).url
    staff = shop.browser("operator")
    for path in ("", "usage", "limits", "team", "topup", "invoices"):
        assert staff.get(f"/t/acme/{path}").ok
    assert staff.get("/staff/tenants/acme").ok

    # The unpaid turns are still collected, and under their pseudonyms.
    shop.top_up(tenant, "100")
    assert (shop.wallet(tenant).unpaid, tables_naming(shop, tmp_path, "planted ", "-planted")) == (
        0,
        set(),
    )


def test_one_end_user_is_erased_with_the_tags_that_only_they_used(shop, tmp_path):
    tenant = planted(shop)
    before, users, tags = books(shop), spend_by(shop, tenant, "user"), spend_by(shop, tenant, "tag")
    theirs = "zoë", "zo%c3%ab", "zo\\\\u00eb", "end.example"

    said = shop.cli("erase", "--tenant", "acme", "--user", USER, "--apply").stdout

    assert (tables_naming(shop, tmp_path, *theirs), books(shop)) == (set(), before)
    pseudonym = said.partition("now called ")[2].partition(".")[0]
    assert spend_by(shop, tenant, "user") == {pseudonym: users[USER], OTHER_USER: users[OTHER_USER]}
    now = spend_by(shop, tenant, "tag")
    assert (now.keys() & tags.keys(), sorted(now.values())) == (
        {"planted-shared", "planted quentin"},
        sorted(tags.values()),
    )
    assert {"budgets", "holds", "alerts", "refusals", "audit_log", "outbox", "unpaid_turns"} <= (
        tables_naming(shop, tmp_path, OTHER_USER)
    )
    assert shop.find_tenant("acme").name == "Planted GmbH"
    assert_sound(shop)
    for everyone in ("", "*"):
        assert shop.cli("erase", "--tenant", "acme", "--user", everyone, "--apply").returncode == 1


@pytest.mark.parametrize("whom", [(), ("--user", "planted")])
def test_between_batches_debits_go_on_and_a_run_that_dies_is_finished_by_the_next(
    shop, monkeypatch, whom
):
    tenant = shop.tenant("50")
    shop.billing.debit([event(tenant, user="planted", tags=["planted", "t"]) for _ in range(30)])
    shop.roll_up()
    shop.billing.debit([event(tenant, user="planted") for _ in range(5)])
    rename, seen = usage._rename, []

    def rename_and_look(tx, erasure, rows):
        rename(tx, erasure, rows)
        # The batch is still open, and holds all its locks.
        with ThreadPoolExecutor(1) as pool:
            [outcome] = pool.submit(shop.billing.debit, [event(tenant, user="another")]).result()
        modes = shop.sql(
            """SELECT DISTINCT mode FROM pg_locks WHERE locktype = 'relation'
               AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""
        )
        seen.append((type(outcome), {mode for (mode,) in modes}))
        if len(seen) == 3:
            raise SystemExit(9)

    monkeypatch.setattr(usage, "ROWS_AT_A_TIME", 10)
    with monkeypatch.context() as dying:
        dying.setattr(usage, "_rename", rename_and_look)
        assert shop.cli("erase", "--tenant", tenant.id, *whom, "--apply").returncode == 9
    left = "SELECT count(*) FROM usage_events WHERE end_user = 'planted'"
    assert shop.sql(left) == [(15,)]
    assert_sound(shop)
    for outcome, modes in seen:
        assert outcome is Billed
        assert modes <= {"AccessShareLock", "RowShareLock", "RowExclusiveLock"}

    assert shop.cli("erase", "--tenant", tenant.id, *whom, "--apply").returncode == 0

    assert sorted(spend_by(shop, tenant, "user").values()) == ["0.03", "0.35"]
    assert shop.sql(left) == [(0,)]
    assert_sound(shop)


def test_erasing_is_no_way_to_change_anything_else(site):
    tenant = site.tenant("1")
    site.billing.debit([turn(tenant, user="ann")])
    erasing = ["turnledger.erasing = 'on'", "turnledger.staff = 'on'"]
    rename = f"UPDATE usage_events SET end_user = 'bob' WHERE tenant = {tenant.key}"
    for role, settings, statement in [
        *((role, erasing, rename) for role in ("portal", "ingest", "payments")),
        ("portal", erasing, "UPDATE audit_log SET actor = 'bob'"),
        ("owner", [], rename),
        ("owner", erasing, rename.replace("end_user", "event_id")),
        ("owner", erasing, f"DELETE FROM usage_events WHERE tenant = {tenant.key}"),
    ]:
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            site.sql(statement, role=role, settings=settings)


def test_a_short_name_is_replaced_only_where_it_stands_alone():
    erasure = Erasure(None, None, "1", b"salt", print)
    text = '1.00 USD of 21 for the end user 1. {"user":"1"} user=1&x=11'
    assert erasure.without(text, "1").replace(erasure.pseudonym("1"), "X") == (
        '1.00 USD of 21 for the end user X. {"user":"X"} user=X&x=11'
    )
