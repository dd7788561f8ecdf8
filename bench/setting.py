"""What the parts of a run share."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from engine.core.models.tenants import Tenant
from engine.tenants import tenants
from tests.harness import Site, race

ROUNDS = 3


@dataclass(frozen=True, slots=True)
class Setting:
    server_url: str
    folder: Path
    pgledger_url: str | None
    seconds: int
    rows: int

    @contextmanager
    def site(self) -> Iterator[Any]:
        """A deployment as `serve` runs it by default, worker and all. `verify` must pass after."""
        site = Site(self.server_url, Path(tempfile.mkdtemp(dir=self.folder)), markup="1.25")
        try:
            yield site.serve()
            if (result := site.cli("verify")).returncode:
                raise RuntimeError(f"verify failed: {result.stdout}{result.stderr}")
        finally:
            site.close()
            self.drop(site.owner_url)

    def drop(self, url: str) -> None:
        name = conninfo_to_dict(url)["dbname"]
        with psycopg.connect(self.server_url, autocommit=True) as server:
            server.execute(f"DROP DATABASE {name} WITH (FORCE)".encode())
            server.execute(
                f"DROP ROLE IF EXISTS {name}_portal, {name}_ingest, {name}_payments".encode()
            )


def make_tenants(site: Any, prefix: str, count: int, *, postpaid: bool) -> list[Tenant]:
    """Named `prefix` and a number. Prepaid ones pay in through Checkout."""
    with site.staff() as tx:
        made = [
            tenants.create(tx, f"{prefix}{n}", f"Customer {n}", postpaid=postpaid)[0]
            for n in range(count)
        ]
    if not postpaid:
        site.control("controls", drop=1)
        race(2, lambda half: [site.top_up(tenant, "999999") for tenant in made[half::2]])
        site.control("controls")
        # The sweep would otherwise go over all these payments during a measurement.
        site.sql("DELETE FROM sandbox_objects WHERE kind = 'event'")
    return made


def bytes_a_row(site: Any) -> int:
    tables = (
        "usage_events ledger_entries accruals usage_tags usage_rollups revenue_rollups ledger_seals"
    )
    sizes = " + ".join(f"pg_total_relation_size('{table}')" for table in tables.split())
    return int(site.sql(f"SELECT ({sizes}) / count(*) FROM usage_events")[0][0])


def timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def medians(measures: dict[str, Callable[[], float]]) -> dict[str, float]:
    """The measures take turns, so that a slow spell of the machine falls on them all."""
    rounds = [{name: measure() for name, measure in measures.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds) for name in measures}


def percentile(samples: list[float], share: float) -> float:
    return sorted(samples)[min(int(len(samples) * share), len(samples) - 1)]


def heading(title: str, *columns: str) -> None:
    print(f"\n| {' | '.join((title, *columns))} |\n{'|---' * (len(columns) + 1)}|", flush=True)


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
