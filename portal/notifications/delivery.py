"""Sending what is in the outbox. The mail server and each endpoint are separate destinations, so
that a slow one holds up no other."""

import logging
from collections.abc import Sequence

from sqlalchemy import exists, func, select

from engine.core import queue
from engine.core.database import Tx
from portal.notifications import outbox, smtp, webhooks
from portal.notifications.models import DeliveryState, Endpoint, Message
from portal.notifications.outbox import Rejected, Undelivered
from portal.runtime import Runtime

EMAIL = "email"
_PER_RUN = 1000
# Tenants take turns by their keys. Messages that are about no tenant come before them all.
BEFORE_ALL = -1

log = logging.getLogger(__name__)


def waiting_endpoints(runtime: Runtime) -> Sequence[str]:
    """The ids of those that have a message due."""
    due = outbox.PENDING, Message.address == Endpoint.id, Message.next_attempt_at <= func.now()
    with runtime.portal.transaction(staff=True, read_only=True) as tx:
        return tx.scalars(select(Endpoint.id).where(exists().where(*due))).all()


def deliver(runtime: Runtime, destination: str, after_tenant: int = BEFORE_ALL) -> int:
    """Send what is due by `EMAIL`, or to an endpoint's id.

    The first failure ends the run, to spare a peer that is down. It returns whose turn was last,
    so that the next run can go on from there, past a tenant whose messages keep failing.
    """
    which = Message.channel == EMAIL
    if destination != EMAIL:
        which = (Message.channel == "webhook") & (Message.address == destination)
    for _ in range(_PER_RUN):
        with runtime.portal.transaction(staff=True, read_only=True) as tx:
            seen = outbox.next_due(tx, which, after_tenant)
        if seen is None:
            break
        after_tenant = BEFORE_ALL if seen.tenant_key is None else seen.tenant_key
        if not _attempt(runtime, destination, seen):
            break
    return after_tenant


def _attempt(runtime: Runtime, destination: str, seen: Message) -> bool:
    """Whether the destination is worth sending more to."""
    with runtime.portal.transaction(staff=True) as tx:
        endpoint = None if destination == EMAIL else tx.get(Endpoint, destination)
        if destination != EMAIL and (endpoint is None or endpoint.resting):
            return False
    message = queue.claim(runtime.portal, seen)
    if message is None or message.status != DeliveryState.PENDING:
        return True  # Another worker has it, or it was cancelled.
    result: str | Undelivered
    try:
        if endpoint:
            result = webhooks.post(endpoint, runtime.vault.decrypt(endpoint.secret), message)
        else:
            result = _email(runtime, message)
    except Undelivered as error:
        result = error
    except Exception as error:
        log.exception("message %s could not be sent", message.id)
        result = Undelivered(f"an error on our side: {type(error).__name__}")
    with runtime.portal.transaction(staff=True) as tx:
        outbox.finish(tx, message.id, result, keep_email=runtime.deployment.sandbox)
        if endpoint and isinstance(result, Undelivered):
            _heed(tx, endpoint.id, result)
    return isinstance(result, str) or (endpoint is None and isinstance(result, Rejected))


def _email(runtime: Runtime, message: Message) -> str:
    if runtime.deployment.sandbox:
        return "kept in the sandbox mailbox"
    body = outbox.body_of(runtime.vault, message)
    return smtp.send(runtime.settings.smtp_url, runtime.settings.mail_from, message, body)


def _heed(tx: Tx, endpoint_id: str, answer: Undelivered) -> None:
    """410 and `Retry-After` speak for the endpoint, not just for one message."""
    if (endpoint := tx.get(Endpoint, endpoint_id, with_for_update=True)) is None:
        return
    if isinstance(answer, Rejected):
        endpoint.gone_at = func.now()
        outbox.cancel_all(tx, endpoint.id, "the endpoint answered 410 Gone")
    elif answer.wait:
        endpoint.not_before = func.now() + answer.wait
