"""Pages, reads, ingest, export and `verify` on a large database, against a small one."""

import re
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import takewhile
from typing import Any

import psycopg
from sqlalchemy import select

from bench import history, load
from bench.commands import beside_debits, measured
from bench.history import BIG
from bench.setting import (
    Setting,
    bytes_a_row,
    heading,
    make_tenants,
    medians,
    percentile,
    row,
    timed,
)
from engine.audit import continuous
from engine.core import ids
from engine.core.models.payments import Topup
from engine.core.periods import DAY, month_of, previous_month, utcnow
from engine.invoicing import closing
from engine.reporting import rollups
from engine.tenants import tenants
from tests.harness import TURNLEDGER, eventually

SMALL = 100_000
_SAMPLES = 40


def _paths(site: Any) -> Iterator[str]:
    today = utcnow().date()
    last, span = previous_month(month_of(today)), f"from={today - 50 * DAY}&to={today - 10 * DAY}"
    with site.staff() as tx:
        key, postpaid = tenants.get(tx, BIG).key, tenants.get(tx, "p0")
        number, event_id = tx.plain.tuples(
            "SELECT id, event_id FROM usage_events WHERE tenant = %s AND id > 9000 ORDER BY id LIMIT 1",
            [key],
        )[0]
        topup = tx.scalars(select(Topup).where(Topup.tenant_key == key).limit(1)).one()
    closing.close(site.runtime.payments, postpaid, last, utcnow())
    usage, entry = ids.public(ids.USAGE, key, number), ids.public(ids.ENTRY, key, number)
    filters = [
        *("", span, "model=gpt-4o", "model=claude-opus-4-8", "meter=page", "user=user-0"),
        *("user=user-1900", "tag=tag-1", "estimated=true", "late=true", f"event_id={event_id}"),
        *(
            f"model=gpt-5-mini&user=user-3&{span}",
            "tag=tag-1&model=gpt-4o",
            "tag=tag-1&user=user-0",
        ),
        "user=user-0&model=claude-opus-4-8",
    ]
    # An end user's whole spend says least about these, so they are the hardest to rank.
    day, cheap = f"from={today - 20 * DAY}&to={today - 20 * DAY}", "model=gemini-2.5-flash"
    few_match = [
        cheap,
        "tag=tag-1",
        "estimated=true",
        day,
        f"tag=tag-1&{day}",
        f"tag=tag-1&{cheap}",
    ]
    month = f"{today:%Y-%m}"
    for path in [
        *(
            "",
            "?days=90",
            f"usage/{usage}",
            f"ledger/{entry}",
            "usage?after=end",
            "ledger?after=end",
        ),
        *(f"usage?{query}" for query in filters),
        *(
            f"usage?by={by}&{query}"
            for by in ("user", "tag")
            for query in ("", span, "model=gpt-4o")
        ),
        *(f"usage?by=user&{query}" for query in few_match),
        *("usage?tag=tag-1&user=user-1900", "usage?tag=tag-1&model=claude-opus-4-8"),
        *("ledger", f"ledger?{span}", "ledger?kind=topup", "ledger?model=gpt-4o", "topup"),
        *(f"topups/{topup.id}", "statements", f"statements/{month}", f"statements/{month}.pdf"),
        *("limits", "team", "prices"),
    ]:
        yield f"/t/{BIG}/{path}"
    for path in ["", "usage", "invoices", f"invoices/{ids.invoice(postpaid.key, last)}"]:
        yield f"/t/p0/{path}"
    for path in [
        *(
            "",
            "tenants?page=200",
            *(f"tenants?sort={order}" for order in ("-this_month", "this_month", "-balance")),
            f"tenants/{BIG}",
            "holds",
            "finance",
            "audit",
        ),
        *("reconciliation", "prices", "keys", "webhooks"),
        *(
            f"?q={text}"
            for text in ("customer 77", "a@example.com", event_id, entry, topup.payment_intent)
        ),
    ]:
        yield f"/staff/{path}"
    for path in [
        *("wallet", "ledger", "topups", "invoices", "ledger?limit=1000", "usage?limit=1000"),
        *(f"usage?{query}" for query in filters),
        *(
            f"usage/summary?by={by}{dates}"
            for by in ("day", "model", "user", "tag")
            for dates in ("", f"&{span}")
        ),
    ]:
        yield f"/v1/tenants/{BIG}/{path}"


def page_times(site: Any, browser: Any) -> list[tuple[str, float]]:
    """The p95 of each page and read, in seconds."""

    def get(path: str) -> None:
        (site.api if path.startswith("/v1") else browser).get(path).raise_for_status()

    return [
        (path, percentile([timed(partial(get, path)) for _ in range(_SAMPLES + 1)][1:], 0.949))
        for path in _paths(site)
    ]


def _wait_for_rollups(site: Any) -> None:
    def caught_up() -> bool:
        with site.staff() as tx:
            return not rollups.pending(tx)

    eventually(caught_up, 3600)


def _catch_up_verify(site: Any) -> None:
    """The worker is paced for a day's rows, and would spend the next hour on these ninety days'."""
    while True:
        with site.staff() as tx:
            standing = continuous.standing(tx)
        if standing.oldest_pass and not standing.rows_behind:
            return
        if standing.faulty:
            raise RuntimeError("the books are at fault")
        continuous.advance(site.runtime.payments, utcnow())


def grow(site: Any, rows: int) -> None:
    history.load(site.urls["ingest"], rows)
    _wait_for_rollups(site)
    _catch_up_verify(site)
    # What autovacuum would get to by itself, done now so that it does not run during a timing.
    with psycopg.connect(site.owner_url, autocommit=True) as connection:
        connection.execute("VACUUM ANALYZE")
        connection.execute("CHECKPOINT")


def _export(browser: Any) -> int:
    with browser.get(f"/t/{BIG}/usage.csv", stream=True) as reply:
        return int(sum(chunk.count(b"\n") for chunk in reply.iter_content(1 << 20)) - 1)


@contextmanager
def _long_reads(site: Any, browser: Any) -> Iterator[None]:
    """Exports and `verify`, each over and over."""
    running = [True]

    def export() -> None:
        while running:
            with browser.get(f"/t/{BIG}/usage.csv", stream=True) as reply:
                for _ in takewhile(lambda _: running, reply.iter_content(1 << 20)):
                    pass

    def verify() -> None:
        while running:
            quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            with subprocess.Popen([TURNLEDGER, "verify"], env=site.environment, **quiet) as process:
                while running and process.poll() is None:
                    time.sleep(0.1)
                process.terminate()

    with ThreadPoolExecutor(2) as pool:
        work = [pool.submit(export), pool.submit(verify)]
        try:
            time.sleep(2)
            yield
        finally:
            running.clear()
            for each in work:
                each.result()


def compare_ingest(site: Any, empty: Any, seconds: int) -> None:
    browser = site.browser("operator")

    def rate(on: Any, batch: int, reading: bool) -> float:
        with _long_reads(on, browser) if reading else nullcontext():
            result = load.rate(on.url, on.key, on.owner_url, seconds, batch=batch)
        _wait_for_rollups(on)
        return result

    cases = {
        "Empty database": (empty, False),
        "The large one": (site, False),
        "While an export and `verify` run on it": (site, True),
    }
    columns = [
        medians({name: partial(rate, on, batch, reading) for name, (on, reading) in cases.items()})
        for batch in (0, 100)
    ]
    heading("Ingest over 1,000 wallets", "Single turns", "Batches of 100")
    for name in cases:
        row(name, *(f"{c[name]:,.0f} ({c[name] / c['Empty database']:.0%})" for c in columns))


def report(site: Any, browser: Any, small: list[tuple[str, float]]) -> None:
    [(rows,)] = site.sql("SELECT count(*) FROM usage_events")
    heading(f"p95 at {rows:,} rows", "ms", f"Against {SMALL:,} rows")
    for (_, before), (path, now) in zip(small, page_times(site, browser), strict=True):
        row(
            re.sub(r"(?<=[_=])[0-9a-f-]{12,}", "…", path),
            f"{now * 1000:.1f}",
            f"{now / before:.1f}×",
        )

    heading(f"At {rows:,} rows", "Rows a second", "Peak memory")
    # A fresh process, so that the peak is the export's.
    site.server.stop()
    browser = site.serve().browser("operator")
    started, exported = time.perf_counter(), _export(browser)
    speed = exported / (time.perf_counter() - started)
    row(f"CSV export of {exported:,} rows", f"{speed:,.0f}", f"{site.server.peak_megabytes()} MB")
    for command in ("verify", "reconcile"):
        took, megabytes = measured(site, command)
        row(f"`{command}`", f"{rows / took:,.0f}", f"{megabytes} MB")

    heading("Storage", "Bytes a row")
    row("With end users, and tags on a quarter", bytes_a_row(site))


def month_end(site: Any) -> None:
    """The rows were all posted just now, so the present month is the one with the work."""
    browser, month = site.browser("operator"), f"{utcnow():%Y-%m}"
    [(count, rows)] = site.sql("SELECT count(*), (SELECT count(*) FROM usage_events) FROM tenants")
    heading(f"Month end for {count:,} tenants at {rows:,} rows", "Median ms")

    def read(client: Any, path: str) -> float:
        return timed(lambda: client.get(f"{path}?month={month}").raise_for_status())

    ways: dict[str, Callable[[], float]] = {
        "Page": partial(read, browser, "/staff/month-end"),
        "CSV": partial(read, browser, "/staff/finance/month-end.csv"),
        "API": partial(read, site.api, "/v1/reports/month-end"),
    }
    for name, seconds in medians(ways).items():
        row(name, f"{seconds * 1000:.0f}")


def owners_commands(site: Any) -> None:
    """They go last, since they change the largest tenant. It is debited all the while."""
    with site.staff() as tx:
        tenant, today = tenants.get(tx, BIG), utcnow().date()
    heading("For the largest tenant", "Rows", "Time", "Its debits meanwhile")

    which = "--tenant", BIG, "--model", "gpt-4o", "--from", today - 7 * DAY, "--to", today - DAY
    order = "--name", "doubled", "--reason", "Counted twice", "--reduce", "50", "--apply"
    took, waits = beside_debits(site, tenant, "correct", *which, *order)
    [(rows,)] = site.sql("SELECT count(*) FROM corrected_rows")
    row("`correct` a week of one model", f"{rows:,}", f"{took:.1f} s", waits)

    count = "SELECT count(*) FROM usage_events WHERE tenant = %s AND coalesce(end_user = %s, %s)"
    for name, user in [("its busiest end user", "user-0"), ("all of it", None)]:
        [(rows,)] = site.sql(count, [tenant.key, user, user is None])
        whom = ("--tenant", BIG, "--user", user) if user else ("--tenant", BIG)
        took, waits = beside_debits(site, tenant, "erase", *whom, "--apply")
        row(f"`erase` {name}", f"{rows:,}", f"{took:.1f} s", waits)


def run(setting: Setting) -> None:
    with setting.site() as site:
        make_tenants(site, "w", history.PREPAID, postpaid=False)
        make_tenants(site, "p", history.POSTPAID, postpaid=True)
        browser = site.browser("operator")
        grow(site, SMALL)
        small = page_times(site, browser)
        grow(site, setting.rows - SMALL)
        month_end(site)
        report(site, browser, small)
        with setting.site() as empty:
            make_tenants(empty, "w", history.PREPAID, postpaid=False)
            compare_ingest(site, empty, setting.seconds)
        owners_commands(site)
