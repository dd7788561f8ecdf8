"""What the schema owner does to the stored secrets: encrypt them, change their key, or give them up."""

from collections.abc import Callable
from dataclasses import dataclass

import pyotp
from sqlalchemy import ColumnElement, delete, func, select, true, update
from sqlalchemy.orm import InstrumentedAttribute

from engine.core.database import Tx
from engine.core.models.deployment import DeploymentStamp
from portal.accounts import audit_log
from portal.accounts.models import BrowserSession, User
from portal.accounts.tokens import new_secret
from portal.accounts.vault import (
    KEY_LOCK,
    PREFIX,
    Vault,
    deployment_secret,
    encrypt_with,
    fingerprint,
    fingerprint_in,
)
from portal.notifications import endpoints, outbox
from portal.notifications.models import DeliveryState, Endpoint, Message

# Every column that holds a secret, and in which rows.
_SECRETS: list[tuple[InstrumentedAttribute[str | None], ColumnElement[bool]]] = [
    (DeploymentStamp.secret, true()),
    (User.totp_secret, true()),
    (BrowserSession.offered_secret, true()),
    (Endpoint.secret, true()),
    (Message.body, Message.confidential.is_(True)),
]


def _lock(tx: Tx) -> None:
    tx.execute(select(func.pg_advisory_xact_lock(KEY_LOCK)))


def _move_to(tx: Tx, vault: Vault, key: str) -> int:
    """Encrypt under this key each secret that is not already. Returns how many that was."""
    moved = 0
    for column, holds_one in _SECRETS:
        others = column != "", ~column.startswith(f"{PREFIX}{fingerprint(key)}:")
        for row in tx.scalars(select(column.class_).where(holds_one, *others).with_for_update()):
            setattr(row, column.key, encrypt_with(key, vault.decrypt(getattr(row, column.key))))
            moved += 1
    tx.flush()
    return moved


def encrypt_all(tx: Tx, vault: Vault, make_key: Callable[[], str]) -> None:
    """Only a database that has no key yet is given one. Raises if its key is not at hand."""
    _lock(tx)
    if fingerprint_in(stored := deployment_secret(tx)):
        _move_to(tx, vault, vault.key_of(stored))
    else:
        _move_to(tx, vault, vault.chosen() or make_key())


def rotate(tx: Tx, actor: str, vault: Vault, new: str) -> int:
    """Returns how many secrets changed key."""
    _lock(tx)
    old = vault.key_of(deployment_secret(tx))
    if moved := _move_to(tx, vault, new):
        detail = f"From {fingerprint(old)} to {fingerprint(new)}"
        audit_log.record(tx, actor, "secret key rotated", None, detail)
    return moved


@dataclass(frozen=True, slots=True)
class Losses:
    two_step: list[str]
    endpoints: list[str]
    unsent_links: int


def losses(tx: Tx) -> Losses:
    """What `reset` costs."""
    people = select(User.email).where(User.totp_secret.is_not(None)).order_by(User.email)
    unsent = select(func.count()).where(outbox.PENDING, Message.confidential)
    hooks = [endpoints.label(endpoint) for endpoint in endpoints.listed(tx)]
    return Losses(list(tx.scalars(people)), hooks, tx.scalars(unsent).one())


def reset(tx: Tx, actor: str, key: str) -> None:
    """Give up every stored secret, and start again under this key."""
    _lock(tx)
    tx.execute(update(DeploymentStamp).values(secret=encrypt_with(key, new_secret())))
    tx.execute(delete(BrowserSession))
    # Two-step sign-in stays on, with a secret that no device has. Turning it off would let a
    # password alone in. Recovery codes are digests, and still work.
    for user in tx.scalars(select(User).where(User.totp_secret.is_not(None))):
        user.totp_secret = encrypt_with(key, pyotp.random_base32())
    for endpoint in endpoints.listed(tx):
        outbox.cancel_all(tx, endpoint.id, "the endpoint's secret was lost")
        tx.delete(endpoint)
    links = update(Message).where(Message.confidential)
    tx.execute(links.where(outbox.PENDING).values(status=DeliveryState.CANCELLED))
    tx.execute(links.values(body=""))
    audit_log.record(tx, actor, "secrets reset", None, f"Under the key {fingerprint(key)}")
