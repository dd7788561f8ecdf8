"""Prometheus metrics, added up across a node's web processes."""

import os
from collections.abc import Iterator
from functools import cache

import prometheus_client as prometheus
from prometheus_client import multiprocess
from prometheus_client.core import GaugeMetricFamily, Metric
from sqlalchemy import ColumnElement, func, select

from engine.audit import reconcile
from engine.core import set_aside
from engine.core.database import Database, Tx
from engine.core.models.books import Verification
from engine.core.models.deployment import Schedule
from engine.core.models.guard import UnpaidTurn
from engine.core.models.invoices import Collection
from engine.core.models.rollups import RollupMark
from engine.core.models.tenants import Wallet
from engine.core.periods import utcnow
from engine.errors import Unavailable
from portal.notifications import outbox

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


def _gauges(tx: Tx) -> dict[str, float]:
    def count(*which: ColumnElement[bool]) -> int:
        return tx.scalars(select(func.count()).where(*which)).one()

    unrolled = select(func.sum(Wallet.last_id - RollupMark.rolled_id)).where(
        Wallet.tenant_key == RollupMark.tenant_key
    )
    latest, now = reconcile.run(tx, None), utcnow()
    next_due = tx.scalar(select(func.min(Schedule.due_at))) or now
    return {
        "rows_not_rolled_up": tx.scalar(unrolled) or 0,
        "unpaid_turns": count(UnpaidTurn.charge > 0),
        "invoices_not_sent": count(Collection.next_attempt_at.is_not(None)),
        "messages_not_sent": count(outbox.PENDING),
        "drifts": len(latest.drifts) if latest else 0,
        "books_at_fault": count(Verification.fault.is_not(None)),
        "items_set_aside": set_aside.count(tx),
        "jobs_failing": count(Schedule.failing_since.is_not(None)),
        "worker_lag_seconds": max((now - next_due).total_seconds(), 0),
    }


class _Books:
    def __init__(self, database: Database) -> None:
        self._database = database

    def collect(self) -> Iterator[Metric]:
        try:
            with self._database.transaction(staff=True, read_only=True) as tx:
                values = _gauges(tx)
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
