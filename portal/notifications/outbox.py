"""The queue of email and webhooks. A message is queued in the transaction that causes it."""

import secrets
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, delete, func, literal, select, update
from sqlalchemy.dialects.postgresql import JSONB, insert

from engine.core.database import Tx
from engine.core.paging import Page, Window, keyset, page_of
from engine.core.periods import utcnow
from engine.errors import Conflict, NotFound
from portal.accounts.vault import Vault
from portal.notifications.models import DeliveryState, Endpoint, Message

RETRY_SECONDS = (5, 60, 300, 1800, 7200, 18_000, 36_000, 86_400)
KEPT = timedelta(days=90)

PENDING = Message.status == DeliveryState.PENDING


class Undelivered(Exception):
    """The attempt failed, and another may succeed. `wait` is the pause that the peer asked for."""

    def __init__(self, reason: str, wait: timedelta | None = None) -> None:
        super().__init__(reason)
        self.wait = wait


class Rejected(Undelivered):
    """The peer said that it will never take this message."""


class Draft(NamedTuple):
    """`address` is an email address or the id of a webhook endpoint."""

    message_id: str
    tenant_key: int | None
    channel: str
    address: str
    subject: str
    body: str
    confidential: bool = False


def queue_all(tx: Tx, drafts: Iterable[Draft]) -> None:
    """An address is sent each `message_id` once."""
    rows = [draft._replace(subject=" ".join(draft.subject.split()))._asdict() for draft in drafts]
    if rows:
        # Asking for the ids makes SQLAlchemy send many rows in each statement.
        tx.execute(insert(Message).on_conflict_do_nothing().returning(Message.id), rows)


def queue(
    tx: Tx, channel: str, address: str, subject: str, body: str, tenant_key: int | None = None
) -> None:
    queue_all(tx, [Draft(_new_id(), tenant_key, channel, address, subject, body)])


def queue_link(
    tx: Tx, vault: Vault, address: str, subject: str, body: str, tenant_key: int | None = None
) -> None:
    """An email with a link that gives access to whoever reads it."""
    body = vault.encrypt(tx, body)
    queue_all(tx, [Draft(_new_id(), tenant_key, "email", address, subject, body, True)])


def _new_id() -> str:
    return f"msg_{secrets.token_hex(12)}"


def body_of(vault: Vault, message: Message) -> str:
    return vault.decrypt(message.body) if message.confidential else message.body


def next_due(tx: Tx, which: ColumnElement[bool], after_tenant: int) -> Message | None:
    """The oldest due message of the next tenant that has one, going round. Tenants thus take
    turns, and one's backlog costs the others neither a wait nor a longer search."""
    waiting = (
        select(Message)
        .where(PENDING, which, Message.next_attempt_at <= func.now())
        .order_by(Message.tenant_key.nulls_first(), Message.next_attempt_at, Message.id)
        .limit(1)
    )
    return tx.scalar(waiting.where(Message.tenant_key > after_tenant)) or tx.scalar(waiting)


def _logged(result: str) -> ColumnElement[list[dict[str, Any]]]:
    entry = [{"at": utcnow().isoformat(), "result": result}]
    return Message.log.op("||")(literal(entry, JSONB))


def finish(tx: Tx, number: int, result: str | Undelivered, *, keep_email: bool) -> None:
    """Record an attempt. A string is what the peer said when it took the message."""
    message = tx.get_one(Message, number, with_for_update=True)
    message.log = _logged(str(result))
    message.problem = None if isinstance(result, str) else str(result)
    if isinstance(result, str):
        message.status = DeliveryState.SENT
    elif message.status == DeliveryState.PENDING:
        if isinstance(result, Rejected) or message.attempt > len(RETRY_SECONDS):
            message.status = DeliveryState.FAILED
        else:
            usual = timedelta(seconds=RETRY_SECONDS[message.attempt - 1])
            message.next_attempt_at = func.now() + max(usual, result.wait or usual)
    # An email may hold a link that signs someone in, so it is forgotten once it is dealt with.
    if message.channel == "email" and message.status != DeliveryState.PENDING and not keep_email:
        message.body = ""


def cancel_all(tx: Tx, address: str, why: str) -> None:
    waiting = update(Message).where(PENDING, Message.address == address)
    tx.execute(waiting.values(status=DeliveryState.CANCELLED, log=_logged(f"Cancelled: {why}")))


def send_again(tx: Tx, number: int) -> Message:
    """Due at once, under the same id. One that had ended gets a full set of attempts again."""
    if (message := tx.get(Message, number, with_for_update=True)) is None:
        raise NotFound("there is no such delivery")
    if message.channel == "webhook":
        if (endpoint := tx.get(Endpoint, message.address)) is None or endpoint.gone_at:
            raise Conflict("its endpoint is removed or turned off")
    elif message.status != DeliveryState.PENDING:
        raise Conflict("an email is not kept once it has been sent or has failed")
    if message.status != DeliveryState.PENDING:
        message.status, message.attempt = DeliveryState.PENDING, 0
    message.next_attempt_at = func.now()
    return message


def page(tx: Tx, window: Window, channel: str | None = None) -> Page[Message]:
    listed = select(Message).where(Message.channel == channel) if channel else select(Message)
    found = tx.scalars(keyset(listed, window, [Message.id], window.key(1)))
    return page_of(list(found), window, lambda message: str(message.id))


def forget_old(tx: Tx) -> None:
    tx.execute(delete(Message).where(~PENDING, Message.created_at < func.now() - KEPT))
