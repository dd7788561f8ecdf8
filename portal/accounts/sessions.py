"""Signed-in browsers. Sessions live in the database, so ending one takes effect at once."""

from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import bindparam, delete, exists, func, select

from engine.core.database import Tx
from engine.core.periods import utcnow
from engine.core.queries import Prepared
from portal.accounts.models import BrowserSession, Membership, SignInMethod, SsoRequirement, User
from portal.accounts.tokens import digest, new_secret

USER_LIFETIME, LINK_LIFETIME = timedelta(hours=12), timedelta(hours=1)

# Every request asks this, so it also stops someone who was signed in before they became staff.
_SHUT_OUT = (
    User.staff_role.is_not(None)
    & (BrowserSession.method == SignInMethod.PASSWORD)
    & exists(select(SsoRequirement.only_row))
)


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
    method: SignInMethod = SignInMethod.PASSWORD

    is_active = True
    is_anonymous = False
    is_authenticated = True

    def get_id(self) -> str:
        return self.token

    @property
    def actor(self) -> str:
        return self.email or "portal link"

    @property
    def must_enrol(self) -> bool:
        """A password alone is not enough for staff. The provider asks for its own second step."""
        return bool(self.staff_role) and self.method == SignInMethod.PASSWORD and not self.has_totp


def start(
    tx: Tx,
    *,
    user_id: int | None = None,
    method: SignInMethod = SignInMethod.PASSWORD,
    awaits_code: bool = False,
    tenant: int | None = None,
    role: str | None = None,
) -> Visitor:
    token = new_secret()
    brief = user_id is None or awaits_code or method == SignInMethod.RESCUE
    tx.add(
        BrowserSession(
            digest=digest(token),
            user_id=user_id,
            tenant_key=tenant,
            role=role,
            method=method,
            awaits_code=awaits_code,
            expires_at=utcnow() + (LINK_LIFETIME if brief else USER_LIFETIME),
        )
    )
    visitor = load(tx, token)
    if visitor is None:
        raise RuntimeError("a new session could not be read back")
    return visitor


_LIVE = Prepared(
    select(
        BrowserSession.tenant_key,
        BrowserSession.role,
        BrowserSession.method,
        BrowserSession.awaits_code,
        BrowserSession.user_id,
        User.email,
        User.staff_role,
        User.totp_secret.is_not(None),
    )
    .outerjoin(User, User.id == BrowserSession.user_id)
    .where(BrowserSession.digest == bindparam("digest"), BrowserSession.expires_at > func.now())
    .where(~_SHUT_OUT)
)
_ROLES = Prepared(
    select(Membership.tenant_key, Membership.role).where(Membership.user_id == bindparam("user"))
)


def load(tx: Tx, token: str) -> Visitor | None:
    found = _LIVE.run(tx, digest=digest(token))
    if not found:
        return None
    [(tenant_key, role, method, awaits_code, user_id, email, staff_role, has_totp)] = found
    if tenant_key is not None and role is not None:
        return Visitor(token, None, None, None, False, False, {tenant_key: role})
    roles = dict(_ROLES.run(tx, user=user_id))
    return Visitor(
        token, user_id, email, staff_role, has_totp, awaits_code, roles, SignInMethod(method)
    )


def end(tx: Tx, token: str) -> None:
    tx.execute(delete(BrowserSession).where(BrowserSession.digest == digest(token)))


def end_all(tx: Tx, user_id: int, *, but: str = "") -> None:
    """End a person's sessions, except the one with the token `but`."""
    theirs = delete(BrowserSession).where(BrowserSession.user_id == user_id)
    tx.execute(theirs.where(BrowserSession.digest != digest(but)))


def end_shut_out(tx: Tx) -> None:
    """They must not come back to life if the requirement is lifted."""
    tx.execute(delete(BrowserSession).where(BrowserSession.user_id == User.id, _SHUT_OUT))


def forget_expired(tx: Tx) -> None:
    tx.execute(delete(BrowserSession).where(BrowserSession.expires_at < func.now()))
