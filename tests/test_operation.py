"""Installing, starting, upgrading, backing up and watching a deployment."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import psycopg
import pytest
import requests
from psycopg.conninfo import make_conninfo

from engine.admin import migrating, roles
from engine.admin.owner import as_owner
from engine.core.database import Database
from engine.core.plain_sql import PlainSql
from engine.errors import Misconfigured
from engine.reporting import export, ledger
from portal.local.cluster import Cluster
from tests.callers import Api, Browser
from tests.furnished import furnish
from tests.harness import (
    CARD,
    Server,
    clean_environment,
    eventually,
    kill_postgres,
    new_database,
    race,
    run_cli,
    turn,
    unique,
)

ROOT = Path(__file__).parents[1]
UV = str(Path(sys.executable).with_name("uv"))


def fund_and_debit(server, environment, tenant="acme"):
    key = run_cli(
        environment, "keys", "create", "--name", "k", "--scope", "ingest", "--scope", "manage"
    )
    api = Api(server.url, key.stdout.strip())
    api.post("/v1/tenants", {"id": tenant, "name": tenant})
    requests.post(
        api.post(f"/v1/tenants/{tenant}/topups", {"amount": "5"}).json()["checkout_url"],
        {"card_number": CARD},
        timeout=30,
    )
    sent = {
        "tenant": tenant,
        "event_id": "1",
        "provider": "openai",
        "model": "gpt-4o",
        "tokens": {"input": 1000},
    }
    assert api.post("/v1/turns", sent).json()["balance"] == "4.996875"
    return api, sent


@pytest.mark.slow
def test_the_private_cluster_is_durable_survives_kills_and_stops_cleanly(tmp_path):
    home = tmp_path / ("a long home with spaces " * 5).strip()
    environment, cluster = clean_environment(TURNLEDGER_HOME=str(home)), Cluster(home)
    assert "run `turnledger init`" in run_cli(environment, "verify").stderr
    server = Server(environment, tmp_path / "log")
    api, sent = fund_and_debit(server, environment)
    with psycopg.connect(
        run_cli(environment, "db-url", "--role", "portal").stdout.strip()
    ) as portal:
        names = ("fsync", "synchronous_commit", "full_page_writes", "listen_addresses")
        assert [portal.execute(f"SHOW {name}").fetchone()[0] for name in names] == [
            "on",
            "on",
            "on",
            "",
        ]
    assert (
        "choose another with --port" in run_cli(environment, "serve", "--port", server.port).stderr
    )
    assert (
        "loopback only" in run_cli(environment, "serve", "--host", "0.0.0.0", "--port", "0").stderr
    )

    kill_postgres(cluster)
    eventually(lambda: api.post("/v1/turns", sent).status_code == 200, 60)

    children = server.children()
    server.process.kill()
    server.process.wait()
    kill_postgres(cluster)
    eventually(
        lambda: not any(c.is_running() and c.status() != psutil.STATUS_ZOMBIE for c in children), 40
    )
    server = Server(environment, tmp_path / "log", port=server.port)
    assert Api(server.url, api.key).post("/v1/turns", sent).status_code == 200
    assert (server.stop(), cluster.server()) == (0, None)
    assert (run_cli(environment, "verify").returncode, cluster.server()) == (0, None)
    assert "already initialised" in run_cli(environment, "init", "--payments", "stripe-live").stderr

    (cluster.data / "PG_VERSION").write_text("99\n")
    assert "Install PostgreSQL 99 beside it" in run_cli(environment, "verify").stderr


@pytest.mark.slow
def test_a_managed_server_needs_no_superuser_and_serve_never_takes_the_owner(postgres, tmp_path):
    with psycopg.connect(postgres, autocommit=True) as admin:
        admin.execute("CREATE ROLE landlord LOGIN CREATEROLE PASSWORD 'p@ss'")
        admin.execute("CREATE DATABASE rented OWNER landlord")
        admin.execute("ALTER DATABASE rented SET synchronous_commit = off")
    owner = make_conninfo(postgres, user="landlord", password="p@ss", dbname="rented")

    admin = clean_environment(
        TURNLEDGER_DATABASE_URL=owner, TURNLEDGER_HOME=str(tmp_path / "admin")
    )
    result = run_cli(admin, "init", "--payments", "sandbox")

    urls = dict(word.split("=", 1) for word in shlex.split(result.stdout))
    environment = clean_environment(TURNLEDGER_HOME=str(tmp_path / "unused"), **urls)
    server = Server(environment, tmp_path / "log")
    try:
        fund_and_debit(server, environment)
    finally:
        server.stop()
    assert not (tmp_path / "unused").exists()
    database = Database(urls["TURNLEDGER_INGEST_URL"])
    with database.transaction() as tx:
        assert tx.plain.value("SHOW synchronous_commit") == "on"
    database.close()
    for wrong in (owner, urls["TURNLEDGER_PAYMENTS_URL"]):
        refused = run_cli(environment | {"TURNLEDGER_INGEST_URL": wrong}, "serve", "--port", "0")
        assert "must connect as rented_ingest" in refused.stderr


@pytest.fixture
def landlord(postgres):
    """A new database, the URL of its owner, who is no superuser, and a superuser's connection."""
    name = unique("let").replace("-", "_")
    with psycopg.connect(postgres, autocommit=True) as admin:
        admin.execute(f"CREATE ROLE {name} LOGIN CREATEROLE PASSWORD 'p'")
        admin.execute(f"CREATE DATABASE {name} OWNER {name}")
    with psycopg.connect(postgres, dbname=name, autocommit=True) as admin:
        yield name, make_conninfo(postgres, user=name, password="p", dbname=name), admin


def test_init_sends_the_server_no_password(landlord, monkeypatch):
    (name, url, _), passwords, sent = landlord, roles.new_passwords(), []
    run = PlainSql.run
    monkeypatch.setattr(PlainSql, "run", lambda plain, sql: (sent.append(sql), run(plain, sql)))

    with as_owner(url) as tx:
        roles.create(tx, passwords)

    assert not any(password in sql for password in passwords.values() for sql in sent)
    with psycopg.connect(roles.role_url(url, "ingest", passwords["ingest"])) as ingest:
        assert ingest.info.user == f"{name}_ingest"


@pytest.mark.parametrize(
    ("obstacle", "cause"),
    [
        ("CREATE ROLE {}_ingest REPLICATION", "exists and belongs to another owner"),
        (
            "ALTER SCHEMA public OWNER TO CURRENT_USER; GRANT CREATE ON SCHEMA public TO PUBLIC",
            "does not own that schema",
        ),
    ],
)
def test_init_names_what_stands_in_its_way(landlord, obstacle, cause):
    name, url, admin = landlord
    admin.execute(obstacle.format(name))
    with pytest.raises(Misconfigured, match=cause), as_owner(url) as tx:
        roles.create(tx, roles.new_passwords())


def test_verify_and_exports_need_no_function_that_a_managed_server_withholds(new_site):
    site = new_site()
    tenant = site.tenant(postpaid=True)
    site.billing.debit([turn(tenant)])
    site.sql("REVOKE EXECUTE ON FUNCTION pg_current_wal_lsn FROM PUBLIC")
    assert site.faults() == []
    assert len(list(export.ledger_csv(site.staff, ledger.Range(tenant.key, 0, 9)))) == 1


def test_a_backup_onto_a_full_disk_says_so_and_leaves_nothing(site, tmp_path):
    (tmp_path / "books.zip.partial").symlink_to("/dev/full")
    result = site.cli("backup", tmp_path / "books.zip")
    assert (result.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "could not be written: No space left on device" in result.stderr


def test_a_node_is_not_ready_while_every_debit_fails(new_site):
    site = new_site().serve("--no-worker")
    tenant = site.tenant(postpaid=True)
    for table in ("wallets", "usage_events", "ledger_entries", "holds"):
        with psycopg.connect(site.owner_url) as owner:
            owner.execute(f"LOCK TABLE {table} IN SHARE MODE")
            assert site.api.get("/healthz").status_code == 503, table
    assert site.api.get("/healthz").ok

    site.sql(
        """CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS
               $$ BEGIN RAISE EXCEPTION 'No space left' USING ERRCODE = 'disk_full'; END $$;
           CREATE TRIGGER no_room BEFORE INSERT ON usage_events
               FOR EACH ROW EXECUTE FUNCTION no_room()"""
    )
    assert site.api.post("/v1/turns", turn(tenant)).status_code == 503
    assert [site.api.get(path).status_code for path in ("/healthz", "/livez")] == [503, 200]


FIRST_SCHEMA_DATA = """
INSERT INTO deployment (payments, currency, secret) VALUES ('sandbox', 'USD', 's');
INSERT INTO price_book (version) VALUES (0);
INSERT INTO markups VALUES (now(), 1, 1);
SELECT enforce_markup();
INSERT INTO meters (event_type, unit_price, effective_from) VALUES ('page', 0.01, now());
INSERT INTO tenants (tenant, id, name, timezone) VALUES (1, 'old', 'Old', 'UTC');
INSERT INTO wallets (tenant, postpaid) VALUES (1, true);
INSERT INTO usage_events (tenant, id, accrual_id, event_id, item, occurred_at, day, estimated, late,
                          meter_id, units, unit_price, charge)
    SELECT 1, n, n, n, 'page', now(), current_date, false, false, 1, 2, 0.01, 20000000
    FROM generate_series(1, 50) n;
SELECT post_usage(NULL, ARRAY[1]);
"""


def test_a_populated_database_is_upgraded_by_racing_nodes_and_serve_names_the_fix(
    postgres, tmp_path
):
    owner_url, passwords = new_database(postgres), roles.new_passwords()
    with as_owner(owner_url) as tx:
        roles.create(tx, passwords)
        migrating.migrate(tx, "0001")
        tx.plain.run(FIRST_SCHEMA_DATA)
    urls = {
        f"TURNLEDGER_{role.upper()}_URL": roles.role_url(owner_url, role, passwords[role])
        for role in passwords
    }
    environment = clean_environment(
        TURNLEDGER_DATABASE_URL=owner_url, TURNLEDGER_HOME=str(tmp_path), **urls
    )
    assert "run `turnledger migrate`" in run_cli(environment, "serve", "--port", "0").stderr

    results = race(3, lambda _: run_cli(environment, "migrate"))

    said = sorted(line[:8] for result in results for line in result.stdout.splitlines())
    assert said == ["Migrated", "TURNLEDG", "The sche", "The sche"]
    assert [run_cli(environment, command).returncode for command in ("verify", "reconcile")] == [
        0,
        0,
    ]
    server = Server(environment, tmp_path / "log")
    try:
        key = run_cli(environment, "keys", "create", "--name", "k", "--scope", "read")
        api = Api(server.url, key.stdout.strip())
        assert api.all("/v1/tenants/old/usage/summary", by="model") == [
            {"key": "page", "count": 50, "charge": "1.00"}
        ]
    finally:
        server.stop()
    with psycopg.connect(owner_url) as connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
        connection.execute("UPDATE schema_support SET oldest = '9999'")
    for command in (("serve", "--port", "0"), ("migrate",)):
        assert "upgrade turnledger" in run_cli(environment, *command).stderr


def test_a_backup_restores_whole_into_a_new_home(new_site, tmp_path):
    site = new_site(markup="1.25").serve("--no-worker")
    tenant, _ = furnish(site)
    assert site.cli("pin", "--markup", "2").returncode == 0
    sent = turn(tenant)
    receipt = site.api.post("/v1/turns", sent).json()
    file, home = tmp_path / "books.zip", tmp_path / "restored"
    environment = clean_environment(TURNLEDGER_HOME=str(home))

    # The stand-in would go on delivering webhooks, and the two databases are compared below.
    site.server.stop()
    assert site.cli("backup", file).returncode == 0
    assert file.stat().st_mode & 0o077 == 0
    (tmp_path / "cut.zip").write_bytes(file.read_bytes()[:-200])
    assert (
        "not a whole turnledger backup"
        in run_cli(environment, "restore", tmp_path / "cut.zip").stderr
    )
    assert run_cli(environment, "restore", file).returncode == 0

    assert "not empty" in run_cli(environment, "restore", file).stderr
    with Cluster(home).running(), psycopg.connect(Cluster(home).url("owner")) as restored:
        for (table,) in site.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'"):
            rows = f"SELECT t::text FROM {table} t ORDER BY 1"
            assert restored.execute(rows).fetchall() == site.sql(rows), table
        assert restored.execute("SELECT FROM pg_trigger WHERE tgenabled <> 'O'").fetchall() == []
    assert [run_cli(environment, command).returncode for command in ("verify", "reconcile")] == [
        0,
        0,
    ]
    (home / "secret.key").write_text(site.environment["TURNLEDGER_SECRET_KEY"])
    server = Server(environment, tmp_path / "log")
    try:
        api = Api(server.url, site.key)
        assert api.post("/v1/turns", sent).json()["usage_id"] == receipt["usage_id"]
        assert api.post("/v1/turns", turn(tenant)).json()["charge"] == "0.20"
        assert api.post("/v1/meters", {"event_type": "new", "unit_price": "1"}).ok
    finally:
        server.stop()


def test_metrics_need_their_token_and_logs_are_json_with_no_secrets(site):
    tenant = site.tenant("1")
    site.api.post("/v1/turns", turn(tenant))
    link = site.api.post(f"/v1/tenants/{tenant.id}/portal-links", {"role": "viewer"}).json()["url"]
    reply = Browser(site.url).get(
        link, headers={"X-Request-Id": "from-the-proxy"}, allow_redirects=False
    )

    assert site.api.get("/metrics").status_code == 401
    metrics = Api(site.url, "metrics-token").get("/metrics").text
    assert 'turnledger_ingest_items_total{route="/v1/turns",status="201"}' in metrics
    assert "turnledger_database_up 1.0" in metrics
    log = site.server.log.read_text()
    lines = [json.loads(line) for line in log.splitlines() if not line.startswith("turnledger (")]
    assert reply.headers["x-request-id"] == "from-the-proxy"
    assert [line["route"] for line in lines if line.get("request_id") == "from-the-proxy"] == [
        "/link/<token>"
    ]
    assert not any(
        secret in log for secret in (site.key, link.rpartition("/")[2], "whsec_", "postgresql://")
    )


@pytest.mark.parametrize("proxies", ["0", "1"])
def test_behind_a_tls_proxy(new_site, proxies):
    stripe = {
        "payments": "stripe-test",
        "stripe_key": "sk_test_x",
        "stripe_webhook_secret": "whsec_x",
    }
    site = new_site(
        public_url="https://billing.example.com/", trusted_proxies=proxies, **stripe
    ).serve("--no-worker")
    forwarded = {
        "X-Forwarded-For": "198.51.100.9, 203.0.113.7",
        "X-Forwarded-Proto": "https",
        "Host": "evil.example",
    }

    link = site.api.post(
        f"/v1/tenants/{site.tenant().id}/portal-links", {"role": "viewer"}, headers=forwarded
    ).json()["url"]
    reply = Browser(site.url).get(
        link.removeprefix("https://billing.example.com"), headers=forwarded, allow_redirects=False
    )

    assert re.match(r"__Host-turnledger=.*; Secure; HttpOnly", reply.headers["set-cookie"])
    assert (
        reply.headers["location"][:3],
        "max-age" in reply.headers["strict-transport-security"],
    ) == ("/t/", True)
    assert site.sql("SELECT DISTINCT address FROM audit_log") == [
        ("203.0.113.7" if proxies == "1" else "127.0.0.1",)
    ]


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_installed_outside_the_checkout_the_demo_runs_and_its_curl_line_debits_once(
    tmp_path, source
):
    def run(*command):
        return subprocess.run(
            command, cwd=tmp_path, check=True, capture_output=True, text=True
        ).stdout

    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    elif not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    target = (
        next(tmp_path.glob("*.whl")) if source == "wheel" else f"turnledger @ git+{ROOT.as_uri()}"
    )
    run(UV, "venv", "--python", sys.executable, "venv")
    run(
        UV, "pip", "install", "--python", "venv", "--constraint", ROOT / "requirements.lock", target
    )
    environment = clean_environment(TURNLEDGER_HOME=str(tmp_path / "home"))
    server = Server(
        environment, tmp_path / "log", command=(tmp_path / "venv/bin/turnledger", "demo")
    )
    try:
        said = eventually(lambda: "Ctrl+C" in (text := server.log.read_text()) and text, 120)
        _, url, _, bearer, *_, body = shlex.split(re.search(r"curl .*", said)[0])
        replies = [Api(url, bearer.split()[-1]).post("", data=body).json() for _ in range(2)]
        assert [(r["billed"], r["duplicate"], r["charge"]) for r in replies] == [
            (True, False, "0.0075"),
            (False, True, "0.0075"),
        ]
        browser = Browser(server.url)
        browser.sign_in(*re.search(r"(owner@\S+) +(\S+)", said).groups())
        for path, text in [
            ("/static/app.css", "--accent"),
            ("/t/acme/ledger?kind=refund", "Refund of a payment"),
            ("/t/acme/usage?estimated=yes", "badge warn"),
            ("/t/northwind/usage?late=yes", "archive-scan"),
        ]:
            assert text in browser.get(path).text
    finally:
        assert server.stop() == 0
    demo = environment | {"TURNLEDGER_HOME": str(tmp_path / "home" / "demo")}
    assert [run_cli(demo, command).returncode for command in ("verify", "reconcile")] == [0, 0]
