"""One client that floods, stalls or sends nonsense takes nothing from the others."""

import asyncio
import json
import socket
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock
from wsgiref.validate import validator

import psutil
import pytest

from engine.core import waiting
from engine.errors import Unavailable
from engine.metering.committer import Committer
from engine.metering.requests import Release
from engine.outcomes import Released
from portal.accounts import keys
from portal.app import create_app
from portal.server import bodies, key_checks, lanes, wsgi
from portal.server.key_checks import KeyChecks
from portal.web import downloads
from tests.callers import Api
from tests.harness import eventually, race, turn

MIB = 1024 * 1024


def opened(stack, site, head, body=b""):
    """A connection that has sent this much of a request, and no more."""
    line = stack.enter_context(socket.socket())
    line.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    line.settimeout(60)
    line.connect(("127.0.0.1", site.server.port))
    line.sendall("\r\n".join([head[0], "Host: 127.0.0.1", *head[1:], "", ""]).encode() + body)
    return line


def status_of(line):
    return int(line.recv(12)[9:])


def test_small_turns_sent_in_chunks_are_all_billed(site):
    tenant = site.tenant(postpaid=True)

    def send(_):
        body = json.dumps(turn(tenant)).encode()
        return site.api.post("/v1/turns", data=iter([body[:20], body[20:]])).status_code

    assert Counter(race(32, lambda n: tuple(map(send, range(5))))) == {(201,) * 5: 32}


def test_bodies_that_are_declared_and_never_sent_take_no_room(site):
    tenant, declared = site.tenant(postpaid=True), f"Content-Length: {4 * MIB}"
    with ExitStack() as stack:
        for _ in range(24):
            keyless = opened(stack, site, ["POST /v1/turns/batch HTTP/1.1", declared])
            opened(stack, site, ["POST /login HTTP/1.1", declared], b"x")
            key = f"Authorization: Bearer {site.key}"
            opened(stack, site, ["POST /v1/turns/batch HTTP/1.1", declared, key], b"x")

        batch = site.api.post("/v1/turns/batch", {"items": [turn(tenant) for _ in range(500)]})

        assert {result["status"] for result in batch.json()["results"]} == {201}
        assert status_of(keyless) == 401


class Sender:
    """Granian's side of a request whose body stops after these chunks, unless it is `whole`."""

    def __init__(self, *chunks, whole=False):
        self.chunks, self.whole = list(chunks), whole

    def reader(self):
        return self

    async def read(self):
        if not self.chunks:
            await asyncio.Event().wait()
        return self.chunks.pop(0), self.whole and not self.chunks


@pytest.mark.parametrize("size", [100, MIB, None])
def test_a_half_sent_body_times_out(size, monkeypatch):
    monkeypatch.setattr(bodies, "READ_SECONDS", 0.01)
    with pytest.raises(bodies.TooSlow):
        asyncio.run(bodies.Bodies().read(Sender(), size, "key"))


def test_one_key_cannot_use_up_the_room_for_large_bodies():
    async def run():
        room, chunk = bodies.Bodies(), bytes(3 * MIB)
        stalled = [asyncio.create_task(room.read(Sender(chunk), None, "loud")) for _ in range(30)]
        refused, _ = await asyncio.wait(stalled, return_when=asyncio.FIRST_COMPLETED)
        assert isinstance(refused.pop().exception(), Unavailable)
        assert len(await room.read(Sender(chunk, b"", whole=True), None, "quiet")) == 3 * MIB

    asyncio.run(run())


def test_two_thousand_wrong_keys_cost_one_query_and_a_right_one_is_found(site, monkeypatch):
    monkeypatch.setattr(key_checks, "SECONDS_PER_REFUSAL", 0)

    async def run():
        checks = KeyChecks(keys.KeyCache(site.runtime.portal), site.runtime.portal)
        return await asyncio.gather(
            *map(checks.find, [*map("tl_{}".format, range(2000)), site.key])
        )

    with mock.patch.object(keys, "read_live", wraps=keys.read_live) as read:
        *wrong, right = asyncio.run(run())

    assert (set(wrong), right.id, read.call_count) == ({None}, keys.id_of(site.key), 1)


def test_wrong_keys_wait_their_turn_up_to_a_limit_and_a_right_one_does_not(site, monkeypatch):
    monkeypatch.setattr(key_checks, "SECONDS_PER_REFUSAL", 3600)
    monkeypatch.setattr(key_checks, "MAX_REFUSALS_WAITING", 90)

    async def run():
        checks = KeyChecks(keys.KeyCache(site.runtime.portal), site.runtime.portal)
        wrong = [asyncio.create_task(checks.find(f"tl_{n}")) for n in range(100)]
        await asyncio.sleep(0)
        wrong[5].cancel()
        await wrong[0]
        right = await checks.find(site.key)
        return right.id, [n for n, each in enumerate(wrong) if each.done()]

    assert asyncio.run(run()) == (keys.id_of(site.key), [0, 5, *range(90, 100)])


def test_a_flood_of_wrong_keys_leaves_a_right_one_served(site):
    tenant, fresh = site.tenant(postpaid=True), Api(site.url, site.new_key("ingest", "read"))
    wallet = f"/v1/tenants/{tenant.id}/wallet"
    with ExitStack() as stack:
        flood = [
            opened(stack, site, [f"GET {wallet} HTTP/1.1", f"Authorization: Bearer tl_{n}"])
            for n in range(700)
        ]
        replies = fresh.post("/v1/turns", turn(tenant)), fresh.get(wallet)
        assert [reply.status_code for reply in replies] == [201, 200]
        assert {status_of(line) for line in flood} == {401}


@pytest.mark.slow
def test_downloads_that_stop_reading_are_capped_for_their_tenant_alone(site):
    big, other = site.tenant(postpaid=True), site.tenant(postpaid=True)
    tags = [f"{n:0250}" for n in range(20)]
    site.billing.debit([turn(big, tags=tags) for _ in range(2500)])
    support = site.browser("support")
    head = [
        f"GET /t/{big.id}/usage.csv HTTP/1.1",
        f"Cookie: turnledger={support.cookies['turnledger']}",
    ]
    with ExitStack() as stack:
        statuses = Counter(status_of(opened(stack, site, head)) for _ in range(12))

        assert statuses == {200: downloads.MAX_PER_TENANT, 429: 12 - downloads.MAX_PER_TENANT}
        assert support.get(f"/t/{other.id}/usage.csv").ok
        assert support.get("/healthz").ok
    eventually(lambda: support.get(f"/t/{big.id}/usage.csv").ok)


class Client:
    """Granian's side of a reply. One that is `stalled` takes no bytes."""

    def __init__(self, stalled=False):
        self.stalled, self.status, self.body, self.aborted = stalled, None, b"", False

    def write_bytes(self, *reply):
        if len(reply) == 3:
            self.status, _, self.body = reply
            return None
        return asyncio.sleep(3600 if self.stalled else 0)

    def writer(self, status, headers):
        self.status = status
        return self

    def abort(self):
        self.aborted = True


def ask(*request, **options):
    return asyncio.run(asking(*request, **options))


async def asking(threads, path="/", method="GET", body=b"", headers=(), client=None):
    headers = {"host": "localhost", "content-length": str(len(body)), **dict(headers)}
    place = {"server": "127.0.0.1:80", "client": "127.0.0.1:9", "scheme": "http"}
    scope = SimpleNamespace(
        path=path, method=method, query_string="", http_version="1.1", headers=headers, **place
    )
    client = client or Client()
    await threads.answer(wsgi.environ_of(scope, body), client, "id")
    return client


def test_a_download_whose_reader_stalls_is_broken_off_and_closed(monkeypatch):
    monkeypatch.setattr(wsgi, "WRITE_SECONDS", 0.01)
    closed = []

    def app(environ, start):
        start("200 OK", [("content-type", "text/csv")])
        try:
            yield from [b"a", b"b"]
        finally:
            closed.append(True)

    client = ask(wsgi.WsgiThreads(app), client=Client(stalled=True))
    assert (client.aborted, closed) == (True, [True])


def test_requests_that_wait_for_stripe_leave_every_thread_to_the_pages():
    stripe_answers, calling = threading.Event(), []

    def app(environ, start):
        if environ["PATH_INFO"] == "/pay":
            with waiting.aside():
                calling.append(1)
                stripe_answers.wait(60)
        start("200 OK", [("content-length", "0")])
        return []

    threads = wsgi.WsgiThreads(app)
    with ThreadPoolExecutor(wsgi.MAX_WAITING_ASIDE) as pool:
        paying = [pool.submit(ask, threads, "/pay") for _ in range(wsgi.MAX_WAITING_ASIDE)]
        eventually(lambda: len(calling) == len(paying))
        assert ask(threads).status == 200
        with pytest.raises(Unavailable):
            ask(threads, "/pay")
        stripe_answers.set()
    assert {payment.result().status for payment in paying} == {200}


def test_one_callers_slow_pages_leave_the_threads_to_others():
    finish, working = threading.Event(), []

    def app(environ, start):
        if environ["PATH_INFO"].endswith("/slow"):
            working.append(1)
            finish.wait(60)
        start("200 OK", [("content-length", "0")])
        return []

    async def run():
        threads, loud = wsgi.WsgiThreads(app), {"cookie": "loud"}
        slow = asyncio.gather(
            *(asking(threads, "/t/a/slow", headers=loud) for _ in range(lanes.MAX_QUEUED))
        )
        await asyncio.to_thread(eventually, lambda: len(working) >= wsgi.MAX_WORKING_PER_CALLER)
        with pytest.raises(Unavailable):
            await asking(threads, "/t/a/", headers=loud)
        others = [("/t/a/", {"cookie": "quiet"}), ("/t/b/", loud), ("/login", {})]
        for path, headers in others:
            assert (await asking(threads, path, headers=headers)).status == 200
        assert len(working) == wsgi.MAX_WORKING_PER_CALLER
        finish.set()
        assert {reply.status for reply in await slow} == {200}

    try:
        asyncio.run(run())
    finally:
        finish.set()


def test_a_single_turn_does_not_wait_for_another_tenants_batch():
    committing, finish, done = threading.Event(), threading.Event(), []

    def apply(items, wait):
        if len(items) > 1:
            committing.set()
            finish.wait(60)
        return [Released(False)] * len(items)

    queue = Committer(apply, lambda whole: done.extend(each.context for each in whole))
    queue.submit([Release("loud", str(n)) for n in range(1000)], "batch")
    assert committing.wait(60)
    queue.submit([Release("loud", "behind")], "its own next")
    queue.submit([Release("quiet", "1")], "single")
    eventually(lambda: done)
    finish.set()
    queue.close()
    assert (done[0], sorted(done[1:])) == ("single", ["batch", "its own next"])


def test_the_last_few_of_a_batch_share_the_next_commit():
    groups, done, finish = [], [], defaultdict(threading.Event)

    def apply(items, wait):
        groups.append([item.tenant for item in items])
        finish[items[0].tenant].wait(60)
        return [Released(False)] * len(items)

    def batch(*tenants):
        queue.submit([Release(tenant, str(n)) for n, tenant in enumerate(tenants)], tenants[0])

    queue = Committer(apply, done.extend)
    for tenants in (["a"] * 100, ["b"] * 99 + ["a"]):
        batch(*tenants)
        eventually(lambda tenants=tenants: tenants[0] in [group[0] for group in groups])
    finish["a"].set()
    eventually(lambda: done)
    # Time for a commit of the one item that had to wait for its wallet, were one to start.
    time.sleep(0.1)
    batch(*["c"] * 100)
    eventually(lambda: len(groups) > 2)
    finish["b"].set()
    queue.close()

    assert ([len(group) for group in groups], len(done)) == ([100, 99, 101], 3)


@pytest.mark.filterwarnings("error")
def test_flask_is_called_as_the_wsgi_standard_says(site):
    threads = wsgi.WsgiThreads(validator(create_app(site.runtime)))
    form = {"content-type": "application/x-www-form-urlencoded"}
    replies = [
        ask(threads, "/login"),
        ask(threads, "/login", "HEAD"),
        ask(threads, "/static/app.css"),
        ask(threads, "/日"),
        ask(threads, "/login", "POST", b"email=a", form),
    ]
    assert [reply.status for reply in replies] == [200, 200, 200, 404, 400]


@pytest.mark.parametrize("path", ["/%E6%97%A5", "/%FF", "/%256Cogin", "/t/%E6%97%A5/usage/%00"])
def test_a_strange_path_is_not_found(site, path):
    with ExitStack() as stack:
        assert status_of(opened(stack, site, [f"GET {path} HTTP/1.1"])) == 404


def test_while_stripe_hangs_only_payments_wait(new_site):
    site = new_site().serve("--no-worker")
    tenant, staff = site.tenant("1"), site.browser("support")
    # The stand-in lives in the first process of `serve`, which answers no request itself.
    stripe = psutil.Process(site.server.process.pid)
    with ThreadPoolExecutor(16) as pool:
        stripe.suspend()
        try:
            path = f"/v1/tenants/{tenant.id}/topups"
            buying = [pool.submit(site.api.post, path, {"amount": "5"}) for _ in range(16)]
            eventually(lambda: site.count("topups", tenant) == 17)
            replies = [staff.get("/staff/"), site.api.get(path), site.api.get("/livez")]
            assert (all(replies), any(buyer.done() for buyer in buying)) == (True, False)
        finally:
            stripe.resume()
    assert {buyer.result().status_code for buyer in buying} == {201}
