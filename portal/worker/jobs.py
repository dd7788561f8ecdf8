"""The background jobs. Each reads what is due from the books, and is safe to run twice at once."""

import logging
import threading
from collections import defaultdict

from engine import upkeep
from engine.audit import continuous, reconcile
from engine.audit.against_stripe import compare_with_stripe
from engine.core import set_aside
from engine.core.paging import Window
from engine.core.periods import DAY, utcnow
from engine.errors import Unavailable
from engine.invoicing import closing, collection
from engine.month_end import positions
from engine.payments import auto_topup, stripe_events
from portal.accounts import links, sessions, throttle
from portal.notifications import delivery, fan_out, outbox
from portal.runtime import Runtime
from portal.worker.scheduler import Job

_DAY = 86_400

log = logging.getLogger(__name__)


def jobs(runtime: Runtime) -> list[Job]:
    stripe_account, billing = runtime.stripe_account, runtime.payments_billing
    posting: dict[str, threading.Thread] = {}
    last_served: dict[str, int] = defaultdict(lambda: delivery.BEFORE_ALL)

    def roll_up(_: object) -> None:
        for _ in range(100):
            if not upkeep.catch_up(billing):
                break

    def close_months(_: object) -> None:
        for done in closing.close_due(runtime.payments, utcnow()):
            for invoice in done.invoices:
                log.info("closed %s", invoice.id)

    def store_months(_: object) -> None:
        for month in positions.store_ended(runtime.payments):
            log.info("stored the month end of %s", f"{month:%Y-%m}")

    def queue_alerts(_: object) -> None:
        for _ in range(100):
            if not fan_out.queue_alerts(runtime):
                break

    def send(destination: str) -> None:
        last_served[destination] = delivery.deliver(runtime, destination, last_served[destination])

    def post(endpoint_id: str) -> None:
        try:
            send(endpoint_id)
        except Unavailable as error:
            log.warning("%s", error)

    def post_webhooks(_: object) -> None:
        """Each endpoint has a thread, and the job does not wait for the slow ones."""
        for done in [name for name, thread in posting.items() if not thread.is_alive()]:
            del posting[done]
        for endpoint_id in set(delivery.waiting_endpoints(runtime)) - posting.keys():
            posting[endpoint_id] = threading.Thread(target=post, args=[endpoint_id], daemon=True)
            posting[endpoint_id].start()

    def check_books(_: object) -> None:
        """With Stripe unreadable the job fails, and so comes again soon. The long comparison of
        our own tables is then repeated only daily, until Stripe answers."""
        with runtime.payments.transaction(read_only=True) as tx:
            latest = reconcile.runs(tx, Window(1)).rows
        if latest and latest[0].unchecked and latest[0].ran_at > utcnow() - DAY:
            compare_with_stripe(stripe_account)
        findings = reconcile.reconcile(stripe_account, utcnow())
        for drift in findings.drifts:
            log.error("drift: %s", drift)
        if findings.unchecked:
            raise Unavailable(findings.unchecked)

    def tidy(_: object) -> None:
        for forget in (
            outbox.forget_old,
            links.forget_old,
            sessions.forget_expired,
            throttle.forget_expired,
            set_aside.forget_old,
        ):
            with runtime.portal.transaction(staff=True) as tx:
                forget(tx)

    return [
        Job(upkeep.ROLLUPS, 2, roll_up),
        Job(upkeep.COLLECTION, 2, lambda _: upkeep.collect_unpaid(billing)),
        Job(auto_topup.JOB, 1, lambda _: auto_topup.run(stripe_account)),
        Job("send invoices", 1, lambda _: collection.send_due(stripe_account)),
        Job(
            "sweep",
            10 if runtime.deployment.sandbox else 60,
            lambda memo: stripe_events.sweep_when_due(stripe_account, memo),
        ),
        Job("close months", 60, close_months),
        Job(positions.JOB, 60, store_months),
        Job(fan_out.JOB, 1, queue_alerts),
        Job("webhooks", 1, post_webhooks),
        Job("email", 1, lambda _: send(delivery.EMAIL)),
        Job(continuous.JOB, 60, lambda _: continuous.advance(runtime.payments, utcnow())),
        Job("reconcile", 7 * _DAY, check_books, first_after_seconds=_DAY),
        Job("tidy", 3600, tidy),
    ]
