"""Runs each job when it is due. Any number of workers may run: a lease in the table `schedules`
keeps them from repeating each other's work."""

import logging
import secrets
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import case, func, select, update
from sqlalchemy.dialects.postgresql import insert

from engine.core.database import Database, Tx
from engine.core.models.deployment import Schedule
from engine.errors import Problem, Unavailable

LEASE = timedelta(seconds=15)
_RETRY_SECONDS = 600

type Memo = dict[str, Any] | None

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Job:
    """`run` takes what it returned last time."""

    name: str
    every_seconds: float
    run: Callable[[Memo], Memo]
    first_after_seconds: float = 0


def next_run(tx: Tx, job: str) -> datetime | None:
    """None if no worker has started yet, or one is running the job now."""
    return tx.scalar(select(Schedule.due_at).where(Schedule.job == job, Schedule.holder.is_(None)))


class Scheduler:
    def __init__(self, database: Database, jobs: Iterable[Job]) -> None:
        self._database = database
        self._jobs = {job.name: job for job in jobs}
        self._name = secrets.token_hex(8)
        self._running: dict[str, threading.Thread] = {}

    def run(self, stop: threading.Event) -> None:
        registered = False
        while not stop.is_set():
            try:
                if not registered:
                    self._register()
                    registered = True
                self._start_due()
            except Unavailable as error:
                log.warning("%s", error)
            stop.wait(0.5)
        for thread in self._running.values():
            thread.join(5)

    def _register(self) -> None:
        rows = [
            {"job": job.name, "due_at": func.now() + timedelta(seconds=job.first_after_seconds)}
            for job in self._jobs.values()
        ]
        with self._database.transaction() as tx:
            tx.execute(insert(Schedule).values(rows).on_conflict_do_nothing())

    def _start_due(self) -> None:
        """Take the jobs that are due, and renew the leases of those in hand."""
        busy = [name for name, thread in self._running.items() if thread.is_alive()]
        mine_or_due = case(
            (Schedule.job.in_(busy), Schedule.holder == self._name),
            else_=Schedule.due_at <= func.now(),
        )
        wanted = select(Schedule.job).where(Schedule.job.in_(self._jobs), mine_or_due)
        with self._database.transaction() as tx:
            claimed = tx.execute(
                update(Schedule)
                .where(Schedule.job.in_(wanted.with_for_update(skip_locked=True)))
                .values(holder=self._name, due_at=func.now() + LEASE)
                .returning(Schedule.job, Schedule.memo)
            ).all()
        for name, memo in claimed:
            if name not in busy:
                self._running[name] = threading.Thread(
                    target=self._run_job, args=(self._jobs[name], memo), daemon=True
                )
                self._running[name].start()

    def _run_job(self, job: Job, memo: Memo) -> None:
        wait, problem = min(job.every_seconds, _RETRY_SECONDS), None
        try:
            memo, wait = job.run(memo), job.every_seconds
        except Exception as error:
            foreseen = isinstance(error, Problem)
            log.warning("%s will be tried again: %s", job.name, error, exc_info=not foreseen)
            problem = str(error)[:500] if foreseen else "an unforeseen error, which is in the log"
        finished = (
            update(Schedule)
            .where(Schedule.job == job.name, Schedule.holder == self._name)
            .values(
                holder=None,
                memo=memo,
                due_at=func.now() + timedelta(seconds=wait),
                problem=problem,
                failing_since=func.coalesce(Schedule.failing_since, func.now())
                if problem
                else None,
            )
        )
        try:
            with self._database.transaction() as tx:
                tx.execute(finished)
        except Unavailable as error:
            log.warning("the lease on %s is left to lapse: %s", job.name, error)
