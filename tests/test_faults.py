"""The promises under faults, and how the service behaves while it cannot keep them."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from engine.core.periods import utcnow
from engine.metering import committer
from engine.metering.requests import parse_turn
from engine.outcomes import Billed
from tests.fault_run import FaultRun
from tests.harness import CITUS_URL, eventually, hold, kill_postgres, turn, usd

REPLY_BEFORE_COMMIT = """
from engine.core.plain_sql import PlainSql

start, wait_for = PlainSql.__init__, PlainSql.commit

def start_after_the_late_answer(self, pipeline, distributed):
    while pipeline.connection.pgconn.get_result():
        pass
    start(self, pipeline, distributed)

def commit(self):
    if self.connection.info.user.endswith("ingest"):
        self.send()
        self.connection.pgconn.send_query(b"COMMIT")
    else:
        wait_for(self)

PlainSql.__init__, PlainSql.commit = start_after_the_late_answer, commit
"""


@pytest.fixture
def fault_run(request, new_site):
    def make(**size):
        cluster = None if CITUS_URL else request.getfixturevalue("own_cluster")
        return FaultRun(new_site(CITUS_URL or cluster.url("owner")), cluster, **size)

    return make


@pytest.mark.slow
def test_every_acknowledged_turn_is_there_once(fault_run, request):
    long = request.config.getoption("--long")
    run = (
        fault_run(turns=1_000_000, kills=100, batch=300)
        if long
        else fault_run(turns=15_000, kills=9, batch=60)
    )

    run.run()

    print(
        f"{len(run.receipts):,} turns; kills {dict(run.kills)};",
        f"cuts {dict(run.cuts)}; {run.lost_replies} replies lost",
    )
    assert run.problems()[:5] == []
    assert (len(run.kills), len(run.cuts), run.lost_replies > 0) == (3, 2, True)


@pytest.mark.slow
def test_that_run_catches_a_reply_before_the_commit(fault_run, tmp_path):
    run = fault_run(turns=12_000, kills=1, batch=20)
    (tmp_path / "sitecustomize.py").write_text(REPLY_BEFORE_COMMIT)
    run.site.environment["PYTHONPATH"] = str(tmp_path)

    run.run()

    del run.site.environment["PYTHONPATH"]
    assert any("acknowledged, then lost" in problem for problem in run.problems())


@pytest.mark.skipif(bool(CITUS_URL), reason="the server is not ours to kill")
@pytest.mark.slow
def test_with_the_database_down_the_answer_is_503_and_service_returns_by_itself(
    own_cluster, new_site
):
    site = new_site(own_cluster.url("owner")).serve()
    tenant, browser = site.tenant("1"), site.browser("support")
    assert site.api.post("/v1/turns", turn(tenant)).status_code == 201

    kill_postgres(own_cluster)

    replies = [
        site.api.post("/v1/turns", turn(tenant)),
        site.api.post("/v1/turns/batch", {"items": [turn(tenant)]}),
        site.api.post("/v1/holds", hold(tenant)),
        site.api.get(f"/v1/tenants/{tenant.id}/wallet"),
        browser.get("/staff/"),
        browser.get("/healthz"),
    ]
    assert {(reply.status_code, reply.headers.get("retry-after")) for reply in replies} == {
        (503, "1")
    }
    assert not any("/tmp" in reply.text for reply in replies)
    assert browser.get("/livez").ok
    own_cluster.revive()
    assert site.api.post("/v1/turns", turn(tenant)).json()["balance"] == "0.80"
    assert browser.get("/staff/").ok


@pytest.mark.skipif(bool(CITUS_URL), reason="the server is not ours to stop")
@pytest.mark.slow
def test_a_connection_that_falls_silent_is_given_up(new_site):
    site = new_site().serve("--no-worker")
    sent = turn(site.tenant(postpaid=True))
    site.api.post("/v1/turns", sent)
    ours = "SELECT pid FROM pg_stat_activity WHERE usename = current_database() || '_ingest'"
    silent = [psutil.Process(pid) for (pid,) in site.sql(ours)]
    for backend in silent:
        backend.suspend()
    try:
        assert site.api.post("/v1/turns", sent).status_code == 503
        eventually(lambda: site.api.post("/v1/turns", sent).status_code == 200, 40)
    finally:
        for backend in silent:
            backend.resume()


def test_a_locked_wallet_delays_no_other_tenant(site):
    stuck, free = site.tenant("10"), site.tenant("10")
    with ThreadPoolExecutor(60) as pool:
        with site.locked(stuck):
            waiting = [pool.submit(site.api.post, "/v1/turns", turn(stuck)) for _ in range(60)]
            served = [site.api.post("/v1/turns", turn(free)).status_code for _ in range(20)]
            assert site.api.get(f"/v1/tenants/{stuck.id}/wallet").ok
            assert (set(served), any(future.done() for future in waiting)) == ({201}, False)
        assert {future.result().status_code for future in waiting} == {201}

    with site.locked(stuck):
        mixed = site.api.post("/v1/turns/batch", {"items": [turn(stuck), turn(free)]}).json()[
            "results"
        ]
    assert [result["status"] for result in mixed] == [503, 201]
    assert site.balance(stuck) == usd("4")


@pytest.mark.slow
def test_a_wallet_locked_for_a_minute_gets_503s_while_others_are_served(site, request):
    if not request.config.getoption("--long"):
        pytest.skip("it takes a minute; pass --long")
    stuck, free, waits = site.tenant("10"), site.tenant(postpaid=True), []
    with ThreadPoolExecutor(40) as pool, site.locked(stuck):
        # Each waits out its four seconds, forty at a time.
        waiting = [pool.submit(site.api.post, "/v1/turns", turn(stuck)) for _ in range(600)]
        while not all(future.done() for future in waiting):
            reply = site.api.post("/v1/turns", turn(free))
            assert reply.status_code == 201
            waits.append(reply.elapsed.total_seconds() * 1000)
    print(f"{len(waits):,} turns of another tenant; the slowest took {max(waits):.0f} ms")
    assert {future.result().status_code for future in waiting} == {503}
    assert site.balance(stuck) == usd("10")


def test_a_full_queue_refuses_at_once_and_one_tenant_cannot_fill_it(site, monkeypatch):
    monkeypatch.setattr(committer, "MAX_WAITING_PER_TENANT", 10)
    monkeypatch.setattr(committer, "MAX_WAITING", 25)
    monkeypatch.setattr(committer, "MAX_GROUP", 1)
    stuck, free, done = site.tenant("10"), site.tenant("10"), {}
    queue = committer.Committer(
        site.billing.apply, lambda whole: done.update({s.context: s.outcomes for s in whole})
    )

    def submit(tenant, name, count=1):
        queue.submit(
            [parse_turn(json.dumps(turn(tenant)).encode(), utcnow()) for _ in range(count)],
            name,
        )

    with site.locked(stuck):
        submit(stuck, "queued", 12)
        submit(stuck, "crowded")
        submit(free, "too many", 14)
        assert {name: {o.code for o in outcomes} for name, outcomes in done.items()} == {
            "crowded": {"unavailable"},
            "too many": {"unavailable"},
        }
        submit(free, "served")
        assert isinstance(eventually(lambda: done.get("served"))[0], Billed)
    queue.close()

    assert [o.receipt.balance for o in done["queued"]] == [
        usd("10") - n * usd("0.10") for n in range(1, 13)
    ]


def test_sigterm_drains_what_is_in_flight(new_site):
    site = new_site().serve()
    tenant, other = site.tenant("10"), site.tenant("10")
    with ThreadPoolExecutor(8) as pool:
        with site.locked(tenant):
            waiting = [pool.submit(site.api.post, "/v1/turns", turn(tenant)) for _ in range(8)]
            for _ in range(20):
                site.api.post("/v1/turns", turn(other))
            site.server.process.terminate()
            eventually(lambda: not accepts_connections(site.server.port))
        assert [future.result().status_code for future in waiting] == [201] * 8

    assert site.server.process.wait(30) == 0
    assert site.balance(tenant) == usd("9.20")


def accepts_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
