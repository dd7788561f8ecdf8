"""Prometheus metrics, added up across a node's web processes."""

import os
from collections.abc import Iterator
from functools import cache

import prometheus_client as prometheus
from prometheus_client import multiprocess
from prometheus_client.core import GaugeMetricFamily, Metric

from engine.core.database import Database
from engine.errors import Unavailable

_ITEMS = prometheus.Counter(
    "turnledger_ingest_items", "Turns, events, holds and releases answered.", ["route", "status"]
)
REQUEST_SECONDS = prometheus.Histogram(
    "turnledger_request_seconds",
    "Time to answer pages and the rest of the API.",
    ["route", "status"],
)
COMMIT_SECONDS = prometheus.Histogram(
    "turnledger_commit_wait_seconds",
    "The longest wait of a request in each shared commit.",
    buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 4),
)


@cache
def _items(route: str, status: int) -> prometheus.Counter:
    return _ITEMS.labels(route, status)


def count_items(route: str, status: int, count: int) -> None:
    _items(route, status).inc(count)


_GAUGES = {
    "rows_not_rolled_up": """SELECT sum(last_id - rolled_id) FROM wallets
                             JOIN rollup_marks USING (tenant)""",
    "unpaid_turns": "SELECT count(*) FROM unpaid_turns",
    "invoices_not_sent": "SELECT count(*) FROM invoice_collections WHERE next_attempt_at IS NOT NULL",
    "messages_not_sent": "SELECT count(*) FROM outbox WHERE status = 'pending'",
    "drifts": """SELECT jsonb_array_length(report -> 'drifts') FROM reconciliations
                 ORDER BY ran_at DESC LIMIT 1""",
    "worker_lag_seconds": "SELECT greatest(extract(epoch FROM now() - min(due_at)), 0) FROM schedules",
}


class _Books:
    def __init__(self, database: Database) -> None:
        self._database = database

    def collect(self) -> Iterator[Metric]:
        try:
            with self._database.transaction(staff=True, read_only=True) as tx:
                values = {name: tx.plain.value(sql) or 0 for name, sql in _GAUGES.items()}
        except Unavailable:
            values = {}
        for name, value in (values | {"database_up": bool(values)}).items():
            yield GaugeMetricFamily(f"turnledger_{name}", name.replace("_", " "), float(value))


def render(database: Database) -> bytes:
    registry = prometheus.CollectorRegistry()
    registry.register(_Books(database))
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return prometheus.generate_latest(registry)
