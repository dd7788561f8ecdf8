"""Debits over HTTP, against the plain reference and pgledger."""

import http.client
import json
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from sqlalchemy import select

from bench import load, pgledger, plain
from bench.relay import Relay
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
from engine.core.models.tenants import Wallet
from engine.pricing import rate_cards
from tests.harness import Server, clean_environment, hold, new_database, turn

_WORK = [
    ("Single turns, one wallet, 32 connections", 1, 0),
    ("Single turns, 1,000 wallets, 32 connections", 1000, 0),
    ("Batches of 100, one wallet, 4 connections", 1, 100),
    ("Batches of 100, 1,000 wallets, 4 connections", 1000, 100),
]
_MODEL = {"provider": "openai", "model": "gpt-4o"}
_TOKENS: dict[str, Any] = {"tokens": {"input": 1000, "output": 200}}


@contextmanager
def _plain(setting: Setting) -> Iterator[tuple[Any, str]]:
    url = new_database(setting.server_url)
    plain.prepare(url, 1000)
    environment = clean_environment(
        PLAIN_DATABASE_URL=url, PYTHONPATH=str(Path(__file__).parents[1])
    )
    granian = [sys.executable, "-m", "granian", "--interface", "wsgi", "--factory"]
    options = ["--workers", "2", "--blocking-threads", "2", "bench.plain:create_app"]
    server = Server(environment, setting.folder / "plain.log", *options, command=granian)
    try:
        yield server, url
    finally:
        server.stop()
        setting.drop(url)


def _against(ours: float, theirs: float | None) -> str:
    return f"{ours / theirs:.1f}× ({theirs:,.0f})" if theirs else "–"


def run(setting: Setting) -> None:
    with setting.site() as site, _plain(setting) as (reference, reference_url):
        make_tenants(site, "w", 1000, postpaid=False)
        ours = partial(load.rate, site.url, site.key, site.owner_url, setting.seconds)
        theirs = partial(load.rate, reference.url, plain.KEY, reference_url, setting.seconds)
        if setting.pgledger_url:
            pgledger.prepare(setting.pgledger_url)

        heading("Work", "Turns a second", "Against plain", "Against pgledger")
        for name, wallets, batch in _WORK:
            measures: dict[str, Callable[[], float]] = {
                "ours": partial(ours, wallets=wallets, batch=batch)
            }
            if not batch:
                measures["plain"] = partial(theirs, wallets=wallets)
            if url := setting.pgledger_url:
                measures["pgledger"] = partial(
                    pgledger.rate, url, setting.folder, setting.seconds, wallets, batch
                )
            rates = medians(measures)
            against = (_against(rates["ours"], rates.get(other)) for other in ("plain", "pgledger"))
            row(name, f"{rates['ours']:,.0f}", *against)

        site.roll_up()
        stored = bytes_a_row(site)

        site.billing.debit(
            {"tenant": f"w{n % 1000}", "event_id": f"{n:036}"} | _MODEL | _TOKENS
            for n in range(20_000)
        )
        heading(
            "Share of the rate of fresh `tokens` turns", "Duplicates", "Raw `usage`", "Meter events"
        )
        for name, _, batch in _WORK[1::2]:
            kinds = ("tokens", "duplicates", "usage", "events")
            rates = medians({kind: partial(ours, kind=kind, batch=batch) for kind in kinds})
            row(name, *(f"{rates[kind] / rates['tokens']:.0%}" for kind in kinds[1:]))

        _latencies(site, reference)
        _whole_calls(setting, site)
        _dearer_cases(site)
        heading("Storage", "Bytes a turn")
        row("Tables, indexes and rollups, with 36-character event ids", stored)


def _whole_calls(setting: Setting, site: Any) -> None:
    """A call is two requests, so it stands against two of pgledger's transfers."""

    def calls(url: str) -> float:
        return load.rate(url, site.key, site.owner_url, setting.seconds, kind="calls")

    def with_budgets() -> float:
        site.sql("INSERT INTO budgets SELECT tenant, 'owner', 'month', '*', 10 ^ 15 FROM wallets")
        try:
            return calls(site.url)
        finally:
            site.sql("DELETE FROM budgets")

    def on_a_card() -> float:
        choose("special")
        try:
            return calls(site.url)
        finally:
            choose("default")

    def choose(card: str) -> None:
        with site.staff() as tx:
            for wallet in tx.scalars(select(Wallet).with_for_update()).all():
                rate_cards.choose(tx, wallet, card)

    model = "--provider", "openai", "--model", "gpt-4o"
    site.cli("pin", "--rate-card", "special", "--markup", "1.1", *model).check_returncode()
    with Relay(site.owner_url, delay_seconds=0.001) as relay:
        site.reroute(["ingest"], **relay.address)
        distant = Server(site.environment, setting.folder / "distant.log", "--no-worker")
        site.reroute(["ingest"])
        try:
            measures: dict[str, Callable[[], float]] = {
                "A hold, then its turn with raw usage, an end user and a tag": partial(
                    calls, site.url
                ),
                "With a budget for each end user": with_budgets,
                "On a rate card with a markup for the model": on_a_card,
                "With 1 ms to PostgreSQL, through a relay": partial(calls, distant.url),
            }
            if url := setting.pgledger_url:
                transfers = partial(pgledger.rate, url, setting.folder, setting.seconds, 1000, 0)
                measures["pgledger"] = lambda: transfers() / 2
            rates = medians(measures)
        finally:
            distant.stop()
    theirs, first = rates.pop("pgledger", None), next(iter(rates.values()))
    heading(
        "Whole calls, 1,000 wallets, 32 connections", "Calls a second", "Share", "Against pgledger"
    )
    for name, ours in rates.items():
        row(name, f"{ours:,.0f}", f"{ours / first:.0%}", _against(ours, theirs))


def _dearer_cases(site: Any) -> None:
    """Through the library, so that the work of HTTP does not hide the difference."""
    idle, crowded = site.tenant("9999"), site.tenant("9999")
    cap = {"amount": "9999", "period": "day", "user": "*"}
    site.api.post(f"/v1/tenants/{crowded.id}/budgets", cap).raise_for_status()
    for n in range(5000):
        site.billing.hold(hold(crowded, user=f"u{n % 100}"))

    def holds(tenant: Any) -> float:
        asked = [hold(tenant, user="u0") for _ in range(50)]
        return median(timed(partial(site.billing.hold, each)) for each in asked)

    def turns(tags: int) -> float:
        names = [f"tag-{n}" for n in range(tags)]
        return timed(partial(site.billing.debit, [turn(idle, tags=names) for _ in range(1000)]))

    heading("Dearer cases", "ms", "Against the plain case")
    for name, dear, cheap in [
        (
            "A hold beside 5,000 live ones, with a budget",
            partial(holds, crowded),
            partial(holds, idle),
        ),
        ("1,000 turns with twenty tags each", partial(turns, 20), partial(turns, 0)),
    ]:
        took = medians({"dear": dear, "cheap": cheap})
        row(name, f"{took['dear'] * 1000:.1f}", f"{took['dear'] / took['cheap']:.1f}×")


def _latencies(site: Any, reference: Any) -> None:
    lines = {
        s.port: http.client.HTTPConnection("127.0.0.1", s.port) for s in (site.server, reference)
    }

    def post(port: int, key: str, path: str, body: dict[str, Any]) -> None:
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        lines[port].request("POST", path, json.dumps(body).encode(), headers)
        reply = lines[port].getresponse()
        if (text := reply.read()) and reply.status != 201:
            raise RuntimeError(text)

    bounds: dict[str, Any] = {"max_input_tokens": 2000, "max_output_tokens": 500}
    samples: dict[str, list[float]] = {"Hold": [], "Its turn": [], "One plain debit": []}
    for n in range(4000):
        names: dict[str, Any] = {"tenant": f"w{n % 1000}", "event_id": str(uuid.uuid4())} | _MODEL
        for each, request in zip(
            samples.values(),
            [
                (site.server.port, site.key, "/v1/holds", names | bounds),
                (site.server.port, site.key, "/v1/turns", names | _TOKENS),
                (reference.port, plain.KEY, "/v1/turns", names | _TOKENS),
            ],
            strict=True,
        ):
            each.append(timed(partial(post, *request)))
    heading("One connection", "p50", "p99")
    base = samples["One plain debit"]
    for name, each in samples.items():
        shown = [(percentile(each, p), percentile(base, p)) for p in (0.5, 0.99)]
        row(
            name,
            *(f"{mine * 1000:.2f} ms ({mine / plain_time:.2f}×)" for mine, plain_time in shown),
        )
