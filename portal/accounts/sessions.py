"""Signed-in browsers. Sessions live in the database, so ending one takes effect at once."""

from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import delete, func, select

from engine.core.database import Tx
from engine.core.periods import utcnow
from portal.accounts.models import BrowserSession, Membership, User
from portal.accounts.tokens import digest, new_secret

USER_LIFETIME, LINK_LIFETIME = timedelta(hours=12), timedelta(hours=1)


@dataclass(frozen=True, slots=True)
class Visitor:
    """What Flask-Login calls a user. One who came by a portal link has no `user_id`."""

    token: str
    user_id: int | None
    email: str | None
    staff_role: str | None
    has_totp: bool
    awaits_code: bool
    roles: dict[int, str]

    is_active = True
    is_anonymous = False
    is_authenticated = True

    def get_id(self) -> str:
        return self.token

    @property
    def actor(self) -> str:
        return self.email or "portal link"


def start(
    tx: Tx,
    *,
    user_id: int | None = None,
    awaits_code: bool = False,
    tenant: int | None = None,
    role: str | None = None,
) -> Visitor:
    token = new_secret()
    lifetime = USER_LIFETIME if user_id and not awaits_code else LINK_LIFETIME
    tx.add(
        BrowserSession(
            digest=digest(token),
            user_id=user_id,
            tenant_key=tenant,
            role=role,
            awaits_code=awaits_code,
            expires_at=utcnow() + lifetime,
        )
    )
    visitor = load(tx, token)
    if visitor is None:
        raise RuntimeError("a new session could not be read back")
    return visitor


def load(tx: Tx, token: str) -> Visitor | None:
    rows = tx.execute(
        select(BrowserSession, User, Membership)
        .outerjoin(User, User.id == BrowserSession.user_id)
        .outerjoin(Membership, Membership.user_id == BrowserSession.user_id)
        .where(BrowserSession.digest == digest(token), BrowserSession.expires_at > func.now())
    ).all()
    if not rows:
        return None
    session, user, _ = rows[0]
    if session.tenant_key is not None and session.role is not None:
        return Visitor(token, None, None, None, False, False, {session.tenant_key: session.role})
    roles = {member.tenant_key: member.role for _, _, member in rows if member}
    has_totp = user.totp_secret is not None
    return Visitor(
        token, user.id, user.email, user.staff_role, has_totp, session.awaits_code, roles
    )


def end(tx: Tx, token: str) -> None:
    tx.execute(delete(BrowserSession).where(BrowserSession.digest == digest(token)))


def end_all(tx: Tx, user_id: int, *, but: str = "") -> None:
    """End a person's sessions, except the one with the token `but`."""
    theirs = delete(BrowserSession).where(BrowserSession.user_id == user_id)
    tx.execute(theirs.where(BrowserSession.digest != digest(but)))


def forget_expired(tx: Tx) -> None:
    tx.execute(delete(BrowserSession).where(BrowserSession.expires_at < func.now()))
