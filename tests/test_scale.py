"""Past one machine: a pooler, a standby, and Citus."""

import os
import shutil
import subprocess
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from engine.core.periods import utcnow
from engine.metering.batch import Batch
from engine.metering.debit import debit
from engine.metering.requests import Report
from engine.pricing.book import PriceBook
from portal.local import postgres_binaries
from portal.local.cluster import Cluster
from tests.callers import Api
from tests.harness import CITUS_URL, Server, eventually, free_port, hold, kill_postgres, turn, usd

PGBOUNCER = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
own_server = pytest.mark.skipif(bool(CITUS_URL), reason="needs a server of its own")


@own_server
@pytest.mark.skipif(not PGBOUNCER, reason="PgBouncer is not installed")
@pytest.mark.slow
def test_two_nodes_behind_pgbouncer_bill_each_turn_once(new_site):
    site, port = new_site(), free_port()
    roles = [conninfo_to_dict(site.urls[role]) for role in ("portal", "ingest", "payments")]
    owner = os.stat(roles[0]["host"])
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chown(folder, owner.st_uid, -1)
        Path(folder, "users").write_text(
            "".join(f'"{r["user"]}" "{r["password"]}"\n' for r in roles)
        )
        Path(folder, "config").write_text(
            f"[databases]\n* = host={roles[0]['host']}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {port}\nunix_socket_dir =\npool_mode = transaction\ndefault_pool_size = 3\n"
            f"auth_type = scram-sha-256\nauth_file = {folder}/users\nserver_round_robin = 1\n"
        )
        as_user = {"user": owner.st_uid} if os.geteuid() == 0 else {}
        pooler = subprocess.Popen([PGBOUNCER, "-q", f"{folder}/config"], cwd=folder, **as_user)
        site.reroute(host="127.0.0.1", port=port)
        eventually(lambda: site.cli("verify").returncode == 0)
        second = Server(site.environment, site.folder / "second.log")
        try:
            site.serve()
            nodes, tenants = (
                [site.api, Api(second.url, site.key)],
                [site.tenant("50") for _ in range(3)],
            )
            turns = [turn(tenants[n % 3], "0.01") for n in range(1500)]

            def send(n):
                sent = turns[n // 2]
                if n % 7 == 0:
                    assert (
                        nodes[n % 2]
                        .post("/v1/holds", hold(tenants[n // 2 % 3], event_id=sent["event_id"]))
                        .ok
                    )
                return nodes[n % 2].post("/v1/turns", sent).status_code

            with ThreadPoolExecutor(16) as pool:
                assert Counter(pool.map(send, range(3000))) == {201: 1500, 200: 1500}
            assert [(site.balance(t), site.wallet(t).held) for t in tenants] == [(usd("45"), 0)] * 3

            # A session from one node works on the other, and no tenant's setting outlives its transaction.
            browser = site.browser("owner", tenants[0])
            assert [browser.get(f"{second.url}/t/{t.id}/usage").status_code for t in tenants] == [
                200,
                404,
                404,
            ]
            for _ in range(6):
                with psycopg.connect(site.environment["TURNLEDGER_PORTAL_URL"]) as pooled:
                    assert pooled.execute("SELECT count(*) FROM wallets").fetchone() == (0,)
            assert [site.cli(command).returncode for command in ("verify", "reconcile")] == [0, 0]
        finally:
            second.stop()
            site.close()
            pooler.terminate()
            pooler.wait()


@pytest.fixture
def standby(own_cluster, tmp_path):
    """A synchronous copy of `own_cluster`."""
    copy = Cluster(tmp_path / "standby")
    copy.home.mkdir()
    tool = max(postgres_binaries.installed().items())[1] / "pg_basebackup"
    subprocess.run(
        [tool, "-d", own_cluster.url("owner"), "-D", copy.data, "-R", "-c", "fast"], check=True
    )
    shutil.copy(own_cluster.home / "passwords.json", copy.home)
    owner = own_cluster.data.stat()
    for path in (copy.data, *copy.data.rglob("*")):
        os.chown(path, owner.st_uid, owner.st_gid)
    with copy.running(), psycopg.connect(own_cluster.url("owner"), autocommit=True) as primary:
        primary.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
        primary.execute("SELECT pg_reload_conf()")
        eventually(
            lambda: (
                primary.execute("SELECT sync_state FROM pg_stat_replication").fetchall()
                == [("sync",)]
            )
        )
        yield copy


def host_of(cluster):
    return conninfo_to_dict(cluster.url("owner"))["host"]


@own_server
@pytest.mark.slow
def test_promoting_a_synchronous_standby_loses_no_acknowledged_debit(
    own_cluster, standby, new_site
):
    site = new_site(own_cluster.url("owner"))
    site.reroute(
        host=f"{host_of(own_cluster)},{host_of(standby)}", target_session_attrs="read-write"
    )
    tenant, acknowledged, stop = site.serve().tenant("900"), {}, threading.Event()

    def post():
        while not stop.is_set():
            sent = turn(tenant, "0.001")
            reply = eventually(
                lambda sent=sent: (
                    (r := site.api.post("/v1/turns", sent)).status_code != 503 and [r]
                ),
                60,
            )[0]
            acknowledged[sent["event_id"]] = reply.json()["usage_id"]

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(post) for _ in range(8)]
        try:
            eventually(lambda: len(acknowledged) > 1500, 60)
            kill_postgres(own_cluster)
            with psycopg.connect(standby.url("owner"), autocommit=True) as promoted:
                promoted.execute("SELECT pg_promote()")
            before = len(acknowledged)
            eventually(lambda: len(acknowledged) > before + 500, 60)
        finally:
            stop.set()
        assert [client.result() for client in clients] == [None] * 8

    rows = site.api.all(f"/v1/tenants/{tenant.id}/usage", limit=1000)
    assert {row["event_id"]: row["id"] for row in rows} == acknowledged
    assert site.cli("verify").returncode == 0


@own_server
@pytest.mark.slow
def test_exports_and_reports_read_from_a_replica(own_cluster, standby, new_site):
    site = new_site(own_cluster.url("owner"))
    site.environment["TURNLEDGER_REPLICA_URL"] = make_conninfo(
        site.urls["portal"], host=host_of(standby)
    )
    tenant = site.tenant(postpaid=True)
    staff = site.serve("--no-worker").browser("support")

    def counts():
        export, report = (
            staff.get(path).text.splitlines()
            for path in (f"/t/{tenant.id}/usage.csv", "/staff/finance/model.csv")
        )
        return len(export) - 1, sum(int(line.split(",")[1]) for line in report[1:])

    site.billing.debit([turn(tenant)])
    eventually(lambda: counts() == (1, 1))
    with psycopg.connect(standby.url("owner"), autocommit=True) as replica:
        replica.execute("SELECT pg_wal_replay_pause()")
        eventually(
            lambda: (
                replica.execute("SELECT pg_get_wal_replay_pause_state()").fetchone() == ("paused",)
            )
        )
        site.billing.debit([turn(tenant)])
        assert (counts(), "2 events" in staff.get(f"/t/{tenant.id}/usage").text) == ((1, 1), True)
        replica.execute("SELECT pg_wal_replay_resume()")
    eventually(lambda: counts() == (2, 2))


@pytest.mark.skipif(not CITUS_URL, reason="set TURNLEDGER_TEST_CITUS_URL to a coordinator")
def test_on_citus_tenants_spread_over_the_workers_and_a_debit_stays_on_one(site):
    tenants = [site.tenant("1") for _ in range(12)]
    nodes = """SELECT nodeport FROM citus_shards
               WHERE shardid = get_shard_id_for_distribution_column('usage_events', %s::int)"""
    homes = {tenant.id: site.sql(nodes, [tenant.key])[0][0] for tenant in tenants}
    assert len(set(homes.values())) == 2

    for tenant in tenants[:4]:
        with site.runtime.ingest.transaction(by_key=True) as tx:
            report = Report(tenant.id, "one", "page", utcnow(), None, ("tag",), 1)
            batch = Batch(tx, PriceBook(), {tenant.id: tenant}, [report], utcnow())
            [outcome] = debit(batch, [report])
            written = site.sql(
                """SELECT nodeport FROM citus_stat_activity JOIN pg_dist_node USING (nodeid)
                   WHERE datname = current_database() AND backend_xid IS NOT NULL AND is_worker_query"""
            )
        assert (written, outcome.receipt.balance) == ([(homes[tenant.id],)], usd("0.99"))
