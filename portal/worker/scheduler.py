"""The background worker. Its queue is the state of the books; PostgreSQL hands out the turns.

Any number may run. A lease keeps them from repeating each other's work, and every job is also
safe when two do run it at once.
"""

import logging
import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from engine import upkeep
from engine.audit.reconcile import reconcile
from engine.core.periods import utcnow
from engine.core.plain_sql import as_json
from engine.errors import Unavailable
from engine.invoicing import collection as invoicing
from engine.invoicing import invoices
from engine.payments import auto_topup, stripe_events
from portal.accounts import sessions
from portal.notifications import outbox
from portal.runtime import Runtime

LEASE_SECONDS = 15
_RETRY_SECONDS = 600
_DAY = 86_400

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Job:
    """`run` takes what it returned last time."""

    name: str
    every_seconds: float
    run: Callable[[Any], object]
    first_after_seconds: float = 0


def jobs(runtime: Runtime) -> list[Job]:
    gateway = runtime.gateway

    def roll_up(_: object) -> None:
        for _ in range(100):
            if not upkeep.catch_up(gateway.billing):
                break
        upkeep.collect_unpaid(gateway.billing)

    def close_months(_: object) -> None:
        for closing in invoices.close_due(runtime.payments, utcnow()):
            if closing.invoice:
                log.info("closed %s", closing.invoice.id)

    def post_webhooks(_: object) -> None:
        outbox.queue_alerts(runtime)
        outbox.deliver(runtime, "webhook")

    def check_books(_: object) -> None:
        for drift in reconcile(gateway, utcnow()).drifts:
            log.error("drift: %s", drift)

    def tidy(_: object) -> None:
        outbox.forget_old(runtime)
        with runtime.portal.transaction(staff=True) as tx:
            sessions.forget_expired(tx)

    return [
        Job("rollups", 2, roll_up),
        Job("auto top-up", 1, lambda _: auto_topup.run(gateway)),
        Job("send invoices", 1, lambda _: invoicing.send_due(gateway)),
        Job(
            "sweep",
            10 if runtime.deployment.sandbox else 60,
            lambda memo: stripe_events.sweep(gateway, memo),
        ),
        Job("close months", 60, close_months),
        Job("webhooks", 1, post_webhooks),
        Job("email", 1, lambda _: outbox.deliver(runtime, "email")),
        Job("reconcile", 7 * _DAY, check_books, first_after_seconds=_DAY),
        Job("tidy", 3600, tidy),
    ]


class Worker:
    def __init__(self, runtime: Runtime) -> None:
        self._database = runtime.payments
        self._jobs = {job.name: job for job in jobs(runtime)}
        self._name = secrets.token_hex(8)
        self._running: dict[str, threading.Thread] = {}

    def run(self, stop: threading.Event) -> None:
        known = False
        while not stop.is_set():
            try:
                if not known:
                    self._register()
                    known = True
                self._start_due()
            except Unavailable as error:
                log.warning("%s", error)
            stop.wait(0.5)
        for thread in self._running.values():
            thread.join(5)

    def _register(self) -> None:
        with self._database.transaction() as tx:
            for job in self._jobs.values():
                tx.plain.run(
                    """INSERT INTO schedules (job, due_at) VALUES (%s, now() + %s * interval '1 s')
                       ON CONFLICT DO NOTHING""",
                    [job.name, job.first_after_seconds],
                )

    def _start_due(self) -> None:
        """Take the jobs that are due, and renew the leases of those in hand."""
        busy = [name for name, thread in self._running.items() if thread.is_alive()]
        with self._database.transaction() as tx:
            claimed = tx.plain.tuples(
                f"""UPDATE schedules SET holder = %(me)s, due_at = now() + interval '{LEASE_SECONDS} s'
                    WHERE job IN (
                        SELECT job FROM schedules WHERE job = ANY (%(jobs)s) AND CASE
                            WHEN job = ANY (%(busy)s) THEN holder = %(me)s ELSE due_at <= now() END
                        FOR UPDATE SKIP LOCKED)
                    RETURNING job, memo""",
                {"me": self._name, "jobs": list(self._jobs), "busy": busy},
            )
        for name, memo in claimed:
            if name not in busy:
                thread = threading.Thread(
                    target=self._do, args=(self._jobs[name], memo), daemon=True
                )
                self._running[name] = thread
                thread.start()

    def _do(self, job: Job, memo: object) -> None:
        wait = min(job.every_seconds, _RETRY_SECONDS)
        try:
            memo, wait = job.run(memo), job.every_seconds
        except Unavailable as error:
            log.warning("%s will be tried again: %s", job.name, error)
        except Exception:
            log.exception("%s failed and will be tried again", job.name)
        try:
            with self._database.transaction() as tx:
                tx.plain.run(
                    """UPDATE schedules SET holder = NULL, memo = %s, due_at = now() + %s * interval '1 s'
                       WHERE job = %s AND holder = %s""",
                    [as_json(memo), wait, job.name, self._name],
                )
        except Unavailable as error:
            log.warning("the lease on %s is left to lapse: %s", job.name, error)
