"""Links that work once: invitations, password resets, portal links and rescue links."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, delete, select

from engine.core.database import Tx
from engine.core.periods import utcnow
from engine.errors import NotFound
from portal.accounts.models import OneTimeLink
from portal.accounts.tokens import digest, new_secret

LIFETIMES = {
    "invitation": timedelta(days=7),
    "reset": timedelta(hours=1),
    "portal": timedelta(minutes=5),
    "rescue": timedelta(minutes=15),
}
_KEPT_AFTERWARDS = timedelta(days=30)


class DeadLink(NotFound):
    """A link that does not work. `state` is "used", "expired" or "unknown"."""

    def __init__(self, purpose: str, state: str) -> None:
        super().__init__(
            {
                "used": "this link has already been used",
                "expired": "this link has expired",
                "unknown": "this link is incomplete, was cancelled, or has been replaced",
            }[state]
        )
        self.purpose, self.state = purpose, state


def create(
    tx: Tx,
    purpose: str,
    *,
    email: str | None = None,
    tenant: int | None = None,
    role: str | None = None,
    created_by: str | None = None,
) -> tuple[str, datetime]:
    token, expires_at = new_secret(), utcnow() + LIFETIMES[purpose]
    tx.add(
        OneTimeLink(
            digest=digest(token),
            purpose=purpose,
            email=email,
            tenant_key=tenant,
            role=role,
            created_by=created_by,
            expires_at=expires_at,
        )
    )
    return token, expires_at


def read(tx: Tx, purpose: str, token: str, *, use: bool) -> OneTimeLink:
    link, now = tx.get(OneTimeLink, digest(token), with_for_update=use), utcnow()
    if link is None or link.purpose != purpose:
        raise DeadLink(purpose, "unknown")
    if link.used_at or link.expires_at <= now:
        raise DeadLink(purpose, "used" if link.used_at else "expired")
    if use:
        link.used_at = link.expires_at = now
    return link


def _unused(purpose: str) -> ColumnElement[bool]:
    return (OneTimeLink.purpose == purpose) & OneTimeLink.used_at.is_(None)


def _invited_to(tenant_key: int | None) -> ColumnElement[bool]:
    """No tenant means the staff."""
    return _unused("invitation") & (OneTimeLink.tenant_key == tenant_key)


def _cancel(tx: Tx, *which: ColumnElement[bool]) -> Sequence[OneTimeLink]:
    return tx.scalars(delete(OneTimeLink).where(*which).returning(OneTimeLink)).all()


def invitations(tx: Tx, tenant_key: int | None) -> Sequence[OneTimeLink]:
    """Those that nobody has accepted, the expired ones included."""
    return tx.scalars(
        select(OneTimeLink).where(_invited_to(tenant_key)).order_by(OneTimeLink.email)
    ).all()


def use_staff_invitation(tx: Tx, email: str) -> OneTimeLink | None:
    """For someone who has proved the address in another way than by following the link."""
    theirs = select(OneTimeLink).where(_invited_to(None), OneTimeLink.email == email)
    link = tx.scalar(theirs.where(OneTimeLink.expires_at > utcnow()).with_for_update())
    if link is not None:
        link.used_at = link.expires_at = utcnow()
    return link


def withdraw(tx: Tx, tenant_key: int | None, email: str) -> bool:
    return bool(_cancel(tx, _invited_to(tenant_key), OneTimeLink.email == email))


def withdraw_sent_by(tx: Tx, tenant_key: int | None, sender: str) -> Sequence[OneTimeLink]:
    """An owner invites to one tenant. An operator, who has none, invites to any and to the staff."""
    where = _unused("invitation") if tenant_key is None else _invited_to(tenant_key)
    return _cancel(tx, where, OneTimeLink.created_by == sender)


def cancel_resets(tx: Tx, email: str) -> None:
    _cancel(tx, _unused("reset"), OneTimeLink.email == email)


def forget_old(tx: Tx) -> None:
    tx.execute(delete(OneTimeLink).where(OneTimeLink.expires_at < utcnow() - _KEPT_AFTERWARDS))
