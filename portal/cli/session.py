"""What commands share: reaching the database, and showing progress."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import click

from engine.errors import Misconfigured
lazy from engine.admin.owner import as_owner
lazy from engine.core.database import Tx
lazy from portal.actions.actor import Actor
lazy from portal.local.cluster import Cluster
lazy from portal.runtime import Runtime
lazy from portal.settings import Settings, load

ACTOR = "command line"


@contextmanager
def database(
    settings: Settings | None = None, *, create: bool = False
) -> Iterator[tuple[Settings, Cluster | None]]:
    """The settings with database URLs: those given, or else the private cluster's."""
    settings = settings or load()
    if settings.urls:
        yield settings, None
        return
    cluster = Cluster(settings.home)
    if not create and not cluster.exists:
        raise Misconfigured(
            f"there is no database in {settings.home}: run `turnledger init`, or set "
            "TURNLEDGER_HOME or the database URLs"
        )
    with cluster.running():
        yield replace(settings, urls=cluster.urls()), cluster


@contextmanager
def owning() -> Iterator[Tx]:
    """A transaction as the schema owner."""
    with database() as (settings, _), as_owner(settings.url("owner")) as tx:
        yield tx


@contextmanager
def connected() -> Iterator[Runtime]:
    with database() as (settings, _):
        runtime = Runtime(settings)
        try:
            yield runtime
        finally:
            runtime.close()


@contextmanager
def acting() -> Iterator[Actor]:
    with connected() as runtime:
        yield Actor(runtime, ACTOR)


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Reports on stderr, once a command has run long enough for anyone to wonder."""
    terminal, done, shown = sys.stderr.isatty(), 0, False
    due = time.monotonic() + 1

    def advance(count: int) -> None:
        nonlocal done, due, shown
        done += count
        if time.monotonic() >= due:
            share = f" ({min(done * 100 // total, 100)}%)" if total else ""
            click.echo(
                ("\r" if terminal else "") + f"{label}: {done:,}{share}", nl=not terminal, err=True
            )
            due, shown = time.monotonic() + (0.2 if terminal else 5), True

    try:
        yield advance
    finally:
        if terminal and shown:
            click.echo("\r\x1b[K", nl=False, err=True)
