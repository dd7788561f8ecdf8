"""What a released version stored opens whole, and changing the schema fails no debit."""

import hashlib
import json
import re
import secrets
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

from engine.admin import backup, citus, migrating, roles, schema
from engine.admin.owner import as_owner, between_debits
from engine.core.periods import DAY, utcnow
from engine.errors import Misconfigured
from engine.outcomes import Billed
from engine.pricing import catalogue
from engine.reporting import rollups
from tests.callers import Api
from tests.harness import CITUS_URL, Site, event, eventually, new_database, turn, usd
from tests.released import sharding
from turnledger_client import Turnledger

pytestmark = pytest.mark.slow

RELEASED = Path(__file__).with_name("released") / "8bc7250"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())


def within(old, new):
    """Whether a new answer still says all that the old one did."""
    if isinstance(old, dict):
        return all(name in new and within(value, new[name]) for name, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(within, old, new, strict=False))
    return old == new


@pytest.fixture(params=["database", "backup"])
def upgraded(request, postgres, tmp_path):
    url, passwords = new_database(postgres), roles.new_passwords()
    if request.param == "backup":
        backup.restore(url, passwords, RELEASED / "backup.zip", lambda size: None)
        if postgres == CITUS_URL:
            with as_owner(url) as tx:
                citus.distribute(tx)
    else:
        with as_owner(url) as tx:
            backup.load(tx, passwords, RELEASED / "backup.zip", lambda size: None)
            assert schema.revision(tx) == "0005"
        if postgres == CITUS_URL:
            sharding.distribute(url)
    site = Site(postgres, tmp_path, existing=(url, passwords))
    yield site.serve("--no-worker")
    site.close()


def test_everything_that_the_first_release_stored_is_whole(upgraded, tmp_path):
    site, names = upgraded, EXPECTED["tenants"]
    api = Api(site.url, EXPECTED["key"])
    for path, old in EXPECTED["answers"].items():
        new = api.get(path).json()
        assert within(old, new["data"] if isinstance(old, list) else new), path
    digest = "--entry", EXPECTED["digest"]["entry"], "--digest", EXPECTED["digest"]["value"]
    assert site.cli("verify", "--tenant", names["long"], *digest).returncode == 0
    assert site.sql("SELECT event_id FROM holds WHERE end_user = 'ann'") == [("live",)]

    browser = site.browser()
    team = browser.sign_in(EXPECTED["owner"]).url + "team"
    assert browser.get(team).text.count(EXPECTED["owner"]) >= 3, "who made the key and invitation"

    # The markup has been raised since these turns were left unpaid.
    owing = site.find_tenant(names["owing"])
    site.top_up(owing, "10")
    assert site.balance(owing) == usd("11") - sum(EXPECTED["unpaid"])

    # The spool's folder is named after the server's address, and its turns must be recent.
    folder = tmp_path / "spool" / hashlib.sha256(site.url.encode()).hexdigest()[:16]
    for file in shutil.copytree(RELEASED / "spool", folder).iterdir():
        file.write_text(re.sub(r"2027-01-04T[^\"]+", utcnow().isoformat(), file.read_text()))
    long = site.find_tenant(names["long"])
    before, client = site.balance(long), Turnledger(site.url, api.key, spool_dir=folder.parent)
    eventually(client.flush)
    client.close()
    assert before - site.balance(long) == usd("0.23")
    assert site.cli("verify").stdout == "The books are sound.\n"
    assert site.cli("reconcile").stdout.endswith("No drift.\n")


def test_the_rollups_that_a_migration_adds_are_those_that_the_worker_makes(new_site):
    site = new_site()
    tenant = site.tenant(postpaid=True)
    site.billing.debit(
        make(tenant, user=user, tags=tags, occurred_at=utcnow() - age * DAY)
        for make in (turn, event)
        for user in (None, "ann")
        for tags in (None, ["a"], ["a", "b"])
        for age in (0, 1, 40)
    )
    site.roll_up()
    site.billing.debit([turn(tenant)])
    folded = Counter(site.sql("SELECT * FROM usage_rollups"))
    new_facets = "'user_item_month', 'user_tag_month'"
    nobodys = ", ".join(rollups.user_and_tag("''", tag) for tag in ("'a'", "'b'"))
    without_a_user = f"facet IN ('user', 'user_tag') AND value IN ('', {nobodys})"

    with as_owner(site.owner_url) as tx:
        for as_before in (
            f"DELETE FROM usage_rollups WHERE facet IN ({new_facets}) OR ({without_a_user})",
            "DROP INDEX leader_boards",
            "CREATE INDEX users_by_month ON usage_rollups (tenant)",
            "UPDATE alembic_version SET version_num = '0023'",
        ):
            tx.plain.run(as_before)
        migrating.migrate(tx, "0024")

    assert Counter(site.sql("SELECT * FROM usage_rollups")) == folded


@pytest.mark.skipif(not CITUS_URL, reason="set TURNLEDGER_TEST_CITUS_URL to a coordinator")
def test_on_citus_the_rows_are_on_the_shards_alone_and_still_guarded(upgraded):
    spread = "FROM pg_dist_partition WHERE partmethod = 'h' OR repmodel = 't'"
    sizes = dict(
        upgraded.sql(f"SELECT logicalrelid::text, pg_relation_size(logicalrelid) {spread}")
    )

    assert sizes == dict.fromkeys((*citus._EVERYWHERE, *citus._BY_TENANT), 0)
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="append-only"):
        upgraded.sql("DELETE FROM ledger_entries")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        upgraded.sql("INSERT INTO usage_events (tenant) VALUES (1)", role="ingest")


@pytest.fixture
def next_release(tmp_path, monkeypatch):
    """Migrates a database as a later program would, with one more migration."""

    def migrate(site, can_stay):
        latest, folder = schema.known_revisions()[-1], tmp_path / f"migrations-{can_stay}"
        shutil.copytree(schema.MIGRATIONS, folder)
        (folder / "versions" / "9999_next.py").write_text(
            f"from engine.admin.ddl import run\nrevision, down_revision = '9999', '{latest}'\n"
            f"older_nodes_can_stay = {can_stay}\n"
            "def upgrade(): run('ALTER TABLE usage_events ADD note text')\n"
        )
        with monkeypatch.context() as later, as_owner(site.owner_url) as tx:
            later.setattr(schema, "MIGRATIONS", folder)
            migrating.upgrade(tx)

    return migrate


@pytest.mark.parametrize("can_stay", [True, False])
def test_a_node_stays_ready_on_a_newer_schema_only_if_its_migration_allows(
    new_site, next_release, can_stay
):
    site = new_site()
    next_release(site, can_stay)
    with site.runtime.ingest.transaction() as tx:
        if can_stay:
            schema.check_current(tx)
        else:
            with pytest.raises(Misconfigured, match="upgrade turnledger"):
                schema.check_current(tx)
    assert isinstance(site.billing.debit([turn(site.tenant(postpaid=True))])[0], Billed)


def test_debits_do_not_wait_while_migrate_adds_prices(new_site, monkeypatch):
    site, outcomes = new_site(), []
    tenant = site.tenant(postpaid=True)

    def upgrade(tx):
        return between_debits(tx, lambda: ("0001", "0002"))

    monkeypatch.setattr(migrating, "upgrade", upgrade)
    monkeypatch.setattr(
        catalogue, "entries", lambda: outcomes.extend(site.billing.debit([turn(tenant)])) or []
    )

    assert site.cli("migrate").returncode == 0
    assert [type(outcome) for outcome in outcomes] == [Billed]


@pytest.mark.parametrize("change", ["pin", "migrate"])
def test_a_change_waits_out_a_long_read_and_fails_no_debit(new_site, next_release, change, caplog):
    site, done = new_site(), threading.Event()
    tenant = site.tenant(postpaid=True)

    def debit():
        outcomes = []
        while not done.is_set():
            outcomes += site.billing.debit([turn(tenant)])
        return outcomes

    def make_change():
        if change == "migrate":
            return next_release(site, True)
        return [site.cli("pin", "--markup", markup) for markup in "23456"]

    with ThreadPoolExecutor(3) as pool:
        debits = [pool.submit(debit) for _ in range(2)]
        try:
            with psycopg.connect(site.owner_url) as reader:
                reader.execute("SELECT count(*) FROM usage_events")
                changing = pool.submit(make_change)
                eventually(lambda: "Waiting for a long read" in caplog.text, 60)
            changing.result(120)
        finally:
            done.set()

    assert {type(outcome) for each in debits for outcome in each.result()} == {Billed}
    last = site.billing.debit([turn(tenant)])[0].receipt.charge
    assert (last, site.faults()) == (usd("0.60" if change == "pin" else "0.10"), [])


def test_a_pin_during_a_backup_asks_for_no_lock_until_that_ends(new_site, tmp_path, monkeypatch):
    site, copying, finish = new_site(), threading.Event(), threading.Event()
    monkeypatch.setattr(backup, "_BLOCK_BYTES", 1)
    site.sql("CREATE ROLE lodger_" + (lodger := secrets.token_hex(4)))
    site.sql(f"CREATE TABLE theirs (n int); ALTER TABLE theirs OWNER TO lodger_{lodger}")

    def slowly(size):
        copying.set()
        finish.wait(60)

    waits = "SELECT locktype FROM pg_locks JOIN pg_database d ON d.oid = database WHERE NOT granted"
    with ThreadPoolExecutor(2) as pool:
        saving = pool.submit(backup.backup, site.owner_url, tmp_path / "books.zip", slowly)
        copying.wait(60)
        pinning = pool.submit(site.cli, "pin", "--markup", "2")
        waiting = eventually(lambda: site.sql(f"{waits} AND datname = current_database()"))
        finish.set()
    assert (waiting, saving.result(), pinning.result().returncode) == ([("advisory",)], None, 0)
    assert b"theirs" not in (tmp_path / "books.zip").read_bytes()
