"""`./run bench`. Everything runs on loopback, for a fixed time or a fixed number of rows."""

import os
import platform
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click
import psycopg

from bench import commands, ingest, integrations, large, neighbours
from bench.setting import Setting
from portal.local.cluster import Cluster

PARTS = {
    "ingest": ingest.run,
    "neighbours": neighbours.run,
    "commands": commands.run,
    "integrations": integrations.run,
    "large": large.run,
}


@contextmanager
def _server(url: str | None, folder: Path) -> Iterator[str]:
    with ExitStack() as stack:
        if url is None:
            stack.enter_context((cluster := Cluster(folder / "cluster")).running())
            url = cluster.url("owner")
        yield url


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option(
    "--pgledger",
    metavar="URL",
    help="A superuser's URL of a local database that has pgledger. Its server hosts the whole run.",
)
@click.option("--seconds", type=click.IntRange(1, 60), default=8, show_default=True)
@click.option("--rows", type=click.IntRange(200_000, 10**8), default=10**7, show_default=True)
def main(parts: tuple[str, ...], pgledger: str | None, seconds: int, rows: int) -> None:
    """Time PARTS, or all of them."""
    with tempfile.TemporaryDirectory() as folder, _server(pgledger, Path(folder)) as url:
        with psycopg.connect(url) as server:
            names = ("server_version", "fsync", "synchronous_commit", "shared_buffers")
            shown = [server.execute(f"SHOW {name}".encode()).fetchall()[0][0] for name in names]
        click.echo(f"{os.cpu_count()} cores, Python {platform.python_version()}")
        click.echo(", ".join(f"{name} {value}" for name, value in zip(names, shown, strict=True)))
        for part in parts or PARTS:
            PARTS[part](Setting(url, Path(folder), pgledger, seconds, rows))


if __name__ == "__main__":
    main()
