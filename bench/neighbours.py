"""One tenant misbehaves, in each of several ways, while a bystander reports its turns."""

import json
import re
import resource
import secrets
import socket
import subprocess
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from bench.setting import ROUNDS, Setting, heading, make_tenants, row
from portal.notifications import endpoints, outbox
from tests.harness import TURNLEDGER, eventually, hold, turn

Nuisance = Callable[[Any, Any], AbstractContextManager[object]]


def _bystander(site: Any, seconds: int) -> tuple[float, float, int]:
    """Its p99 and its longest wait in milliseconds, and how many of its requests failed."""
    script = Path(__file__).with_name("bystander.lua")
    options = ["-t1", "-c1", f"-d{seconds}", "--timeout", "10", "-s", str(script)]
    command = ["wrk", *options, site.url, "--", site.key, str(secrets.randbits(48))]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    [(p99, longest, errors)] = re.findall(r"p99 (\d+) max (\d+) errors (\d+)", said)
    return int(p99) / 1000, int(longest) / 1000, int(errors)


@contextmanager
def _repeating(work: Callable[[], object], threads: int = 1) -> Iterator[None]:
    done = threading.Event()

    def repeat() -> None:
        while not done.is_set():
            work()

    with ThreadPoolExecutor(threads) as pool:
        running = [pool.submit(repeat) for _ in range(threads)]
        try:
            yield
        finally:
            done.set()
    for each in running:
        each.result()


@contextmanager
def _stalled(site: Any, requests: list[str]) -> Iterator[None]:
    """Connections that send these request heads while the bystander works, and read nothing."""

    def connect() -> None:
        for head in requests:
            line = lines.enter_context(socket.create_connection(("127.0.0.1", site.server.port)))
            line.sendall(f"{head}\r\nHost: 127.0.0.1\r\n\r\n".encode())

    with ExitStack() as lines, ThreadPoolExecutor(1) as pool:
        connecting = pool.submit(connect)
        yield
        connecting.result()


@contextmanager
def _many_users(site: Any, noisy: Any) -> Iterator[None]:
    """They are recorded first, so what the bystander meets is the worker catching up."""
    cap = {"amount": "0.10", "period": "month", "user": "*"}
    site.api.post(f"/v1/tenants/{noisy.id}/budgets", cap).raise_for_status()
    site.sql(
        "UPDATE schedules SET due_at = now() + interval '1 hour', holder = NULL WHERE job = 'rollups'"
    )
    site.billing.debit(
        turn(noisy, "0.10" if n % 5 == 0 else "0.01", user=f"u{n}") for n in range(50_000)
    )
    site.sql("UPDATE schedules SET due_at = now() WHERE job = 'rollups'")
    yield
    eventually(lambda: site.sql("SELECT count(*) FROM alerts WHERE queued")[0][0] >= 10_000, 120)


def _chunked(site: Any, noisy: Any) -> AbstractContextManager[object]:
    def send() -> None:
        site.api.post("/v1/turns", data=iter([json.dumps(turn(noisy)).encode()])).raise_for_status()
        time.sleep(0.1)

    return _repeating(send, 32)


def _batches(site: Any, noisy: Any) -> AbstractContextManager[object]:
    def send() -> None:
        items = [turn(noisy) for _ in range(1000)]
        site.api.post("/v1/turns/batch", {"items": items}).raise_for_status()

    return _repeating(send)


def _keyless(site: Any, noisy: Any) -> AbstractContextManager[object]:
    return _stalled(site, [f"POST /v1/turns/batch HTTP/1.1\r\nContent-Length: {4 << 20}"] * 16)


def _downloads(site: Any, noisy: Any) -> AbstractContextManager[object]:
    cookie = site.browser("viewer", noisy).cookies["turnledger"]
    return _stalled(
        site, [f"GET /t/{noisy.id}/usage.csv HTTP/1.1\r\nCookie: turnledger={cookie}"] * 100
    )


@contextmanager
def _wrong_keys(site: Any, noisy: Any) -> Iterator[None]:
    """Each connection sends another turn, with another key, as soon as it is refused."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8192), most))
    script = Path(__file__).with_name("wrong_keys.lua")
    command = ["wrk", "-t1", "-c2000", "-d90", "--timeout", "30", "-s", str(script), site.url]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as flood:
        try:
            yield
        finally:
            flood.terminate()
    # The refusals that are still waiting would fall on the next measurement.
    site.api.request("GET", "/v1/tenants", headers={"Authorization": "Bearer tl_0"})


@contextmanager
def _stripe_hangs(site: Any, noisy: Any) -> Iterator[None]:
    """The stand-in lives in `serve`'s first process, which answers no request itself."""
    buyer, stand_in = site.tenant(), psutil.Process(site.server.process.pid)
    with ThreadPoolExecutor(12) as pool:
        stand_in.suspend()
        try:
            for _ in range(12):
                pool.submit(site.api.post, f"/v1/tenants/{buyer.id}/topups", {"amount": "5"})
            yield
            site.api.request("GET", f"/v1/tenants/{buyer.id}", timeout=2).raise_for_status()
        finally:
            stand_in.resume()


@contextmanager
def _pin_during_backup(site: Any, noisy: Any) -> Iterator[None]:
    def command(*words: object) -> Callable[[], object]:
        line = [TURNLEDGER, *map(str, words)]
        return lambda: subprocess.run(line, env=site.environment, capture_output=True, check=True)

    with _repeating(command("backup", site.folder / "books.zip")), ThreadPoolExecutor(1) as pool:
        pinning = pool.submit(command("pin", "--markup", "1.3"))
        yield
    pinning.result()


@contextmanager
def _trickling_webhook(site: Any, noisy: Any) -> Iterator[None]:
    def trickle() -> None:
        with suppress(OSError), listener.accept()[0] as line:
            line.sendall(b"HTTP/1.1 200 OK\r\nX-Slow: ")
            for _ in range(20):
                line.sendall(b"z")
                time.sleep(0.2)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(1)
        with site.staff() as tx:
            endpoint = endpoints.add(
                tx, site.runtime.vault, f"http://127.0.0.1:{listener.getsockname()[1]}/"
            )
            for _ in range(100):
                outbox.queue(tx, "webhook", endpoint.id, "wallet.empty", "{}", noisy.key)
        with _repeating(trickle):
            yield
    site.sql("DELETE FROM webhook_endpoints")


@contextmanager
def _unreadable_turn(site: Any, noisy: Any) -> Iterator[None]:
    owing = site.tenant("1")
    site.billing.hold(hold(owing, event_id="garbled"))
    site.billing.debit([turn(owing, "2", "garbled")])
    site.sql("UPDATE unpaid_turns SET report = '{'")
    site.top_up(owing, "10")
    yield


_NUISANCES: dict[str, Nuisance] = {
    "Nothing": lambda site, noisy: nullcontext(),
    "50,000 end users under a `*` budget, 10,000 of them at it": _many_users,
    "32 clients send small turns in chunks": _chunked,
    "16 connections with no key declare 4 MiB and stall": _keyless,
    "100 CSV downloads stop reading": _downloads,
    "12 top-ups while Stripe hangs": _stripe_hangs,
    "`pin`, while `backup` runs over and over": _pin_during_backup,
    "A webhook endpoint trickles its reply": _trickling_webhook,
    "An unpaid turn cannot be read": _unreadable_turn,
    "2,000 connections send wrong keys, over and over": _wrong_keys,
    "Batches of 1,000, back to back": _batches,
}


def run(setting: Setting) -> None:
    rounds: dict[str, list[tuple[float, float, int]]] = defaultdict(list)
    for _ in range(ROUNDS):
        with setting.site() as site:
            make_tenants(site, "bystander", 1, postpaid=False)
            noisy = site.tenant(postpaid=True, email="ap@example.com")
            _bystander(site, 1)
            for name, nuisance in _NUISANCES.items():
                with nuisance(site, noisy):
                    rounds[name].append(_bystander(site, setting.seconds))
    quiet = median(p99 for p99, _, _ in rounds["Nothing"])
    columns = "A bystander's p99", "Against quiet", "Worst round", "Its longest wait", "Its errors"
    heading("While one tenant does this", *columns)
    for name, measured in rounds.items():
        p99s, longest, errors = zip(*measured, strict=True)
        ratios = (f"{p99 / quiet:.1f}×" for p99 in (median(p99s), max(p99s)))
        row(name, f"{median(p99s):.1f} ms", *ratios, f"{max(longest):.0f} ms", sum(errors))
