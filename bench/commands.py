"""The command line, the library and the client."""

import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from typing import Any

import psutil
from openai import OpenAI

from bench.setting import Setting, heading, make_tenants, percentile, row, timed
from engine.core.periods import DAY, month_of, previous_month, utcnow
from engine.tenants.tenants import get as get_tenant
from examples.mock_provider import MockProvider
from tests.harness import TURNLEDGER, Server, clean_environment, event, eventually, turn
from turnledger_client import Turnledger

_MILLION = 1_000_000


def measured(site: Any, *arguments: object) -> tuple[float, int]:
    """A command's seconds, and the most memory seen in megabytes."""
    started, peak = time.perf_counter(), 0
    command = [TURNLEDGER, *map(str, arguments)]
    with psutil.Popen(
        command, env=site.environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(f"{command} failed")
    return time.perf_counter() - started, peak >> 20


def beside_debits(site: Any, tenant: Any, *arguments: object) -> tuple[float, str]:
    """A command's seconds, and how long a tenant's debits take meanwhile."""
    with ThreadPoolExecutor(1) as pool:
        running, waits = pool.submit(measured, site, *arguments), [0.0]
        while not running.done():
            waits.append(
                timed(lambda: site.api.post("/v1/events", event(tenant)).raise_for_status())
            )
            time.sleep(0.02)
    p99, longest = (percentile(waits, share) * 1000 for share in (0.99, 1))
    return running.result()[0], f"p99 {p99:.0f} ms, at most {longest:.0f} ms"


def _start_up(setting: Setting) -> None:
    def run(*command: str) -> float:
        return median(
            timed(partial(subprocess.run, command, capture_output=True)) for _ in range(9)
        )

    bare, asked = run(sys.executable, "-c", "pass"), run(TURNLEDGER, "--help")
    row("`turnledger --help`", f"{asked:.2f} s", f"{asked / bare:.1f}× an empty Python program")
    environment = clean_environment(TURNLEDGER_HOME=str(setting.folder / "home"))
    for name, command in [
        ("First `serve`", "serve"),
        ("Later `serve`", "serve"),
        ("First `demo`", "demo"),
    ]:
        started, log = time.perf_counter(), setting.folder / "start.log"
        server = Server(environment, log, command=(TURNLEDGER, command))
        if command == "demo":
            eventually(lambda log=log: "Ctrl+C" in log.read_text(), 120)
        row(
            f"{name}, until ready",
            f"{time.perf_counter() - started:.1f} s",
            "with the private cluster",
        )
        server.stop()


def _client(site: Any) -> None:
    tenant, ask = site.tenant("1000"), [{"role": "user", "content": "Hello " * 500}]
    with (
        MockProvider() as mock,
        Turnledger(site.url, site.key, spool_dir=site.folder / "spool") as ledger,
    ):
        bare = OpenAI(base_url=f"{mock.url}/v1", api_key="unused")
        clients: list[Any] = [bare, ledger.wrap(bare, tenant=tenant.id)]
        pairs = [
            [
                timed(partial(c.chat.completions.create, model="gpt-4o", messages=ask))
                for c in clients
            ]
            for _ in range(1000)
        ]
    plain, wrapped = (percentile(list(times), 0.5) for times in zip(*pairs, strict=True))
    added = f"{(wrapped - plain) * 1000:.1f} ms added"
    row(
        "Client: a wrapped call, hold and turn included",
        added,
        f"{wrapped / plain:.1f}× a bare call to a mock",
    )
    for size, calls in [(1, 2000), (1000, 40)]:
        took = sum(
            timed(partial(site.billing.debit, [turn(tenant, "0.001") for _ in range(size)]))
            for _ in range(calls)
        )
        row(
            f"Library: `debit` of {size:,} at a time",
            f"{size * calls / took:,.0f} a second",
            "one thread",
        )


def _import_and_close(site: Any) -> None:
    last = previous_month(month_of((utcnow() - DAY).date()))
    big, file = site.tenant(postpaid=True), site.folder / "events.csv"
    for count in (1000, _MILLION):
        with open(file, "w") as out:
            out.write("tenant,event_id,event_type,units,occurred_at\n")
            for n in range(count):
                at = f"{last + n * 27 // count * DAY}T{n % 24:02}:{n % 60:02}:00Z"
                out.write(f"{big.id},{uuid.uuid4()},page,{n % 9 + 1},{at}\n")
        took, megabytes = measured(site, "import", file, "--url", site.url, "--key", site.key)
        row(
            f"`import` of {count:,} rows",
            f"{took:.1f} s",
            f"{count / took:,.0f} a second, {megabytes} MB",
        )

    lasted, waits = beside_debits(
        site, big, "close", "--period", f"{last:%Y-%m}", "--tenant", big.id
    )
    row("`close` of a tenant with a million events", f"{lasted:.1f} s", f"its debits: {waits}")

    when = utcnow().replace(year=last.year, month=last.month, day=15)
    small = make_tenants(site, "p", 10_000, postpaid=True)
    site.billing.debit(event(tenant, 9, occurred_at=when) for _ in range(10) for tenant in small)
    took, _ = measured(site, "close", "--period", f"{last:%Y-%m}")
    [(closed,)] = site.sql("SELECT count(*) - 1 FROM invoices")
    row(f"`close` of {closed:,} small tenants", f"{took:.1f} s", "not counting Stripe")
    row("`reconcile` of all that", f"{measured(site, 'reconcile')[0]:.1f} s", "1.1 million rows")


def _move_in_and_correct(site: Any, tenants: int = 1000, rows_each: int = 1000) -> None:
    """Both wait mostly for the stand-in, which answers one call at a time."""
    names, file = [f"moved-{n}" for n in range(tenants)], site.folder / "customers.csv"
    file.write_text("id,name,balance\n" + "".join(f"{name},{name},100\n" for name in names))
    took, waits = beside_debits(site, site.tenant(postpaid=True), "move-in", file, "--apply")
    row(f"`move-in` of {tenants:,} tenants", f"{took:.1f} s", f"debits: {waits}")

    page = {"event_type": "page", "units": 1}
    for name in names:
        site.billing.debit(page | {"tenant": name, "event_id": str(n)} for n in range(rows_each))
    days = "--from", (utcnow() - DAY).date(), "--to", (utcnow() + DAY).date()
    order = "--name", "doubled", "--reason", "Counted twice", "--reduce", "50", *days
    with site.staff() as tx:
        first = get_tenant(tx, names[0])
    took, waits = beside_debits(site, first, "correct", *order, "--apply")
    [(corrected,)] = site.sql("SELECT count(*) FROM corrected_rows")
    row(
        f"`correct` of {corrected:,} rows of {tenants:,} tenants",
        f"{took:.1f} s",
        f"debits: {waits}",
    )


def run(setting: Setting) -> None:
    heading("Command", "Time", "")
    _start_up(setting)
    with setting.site() as site:
        _client(site)
        _import_and_close(site)
    with setting.site() as site:
        _move_in_and_correct(site)
