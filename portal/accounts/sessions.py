"""Signed-in browsers. Sessions live in the database, so ending one takes effect at once."""

from dataclasses import dataclass
from datetime import timedelta

from engine.core.database import Tx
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
    tx.plain.run(
        """INSERT INTO sessions (digest, user_id, tenant, role, awaits_code, expires_at)
           VALUES (%s, %s, %s, %s, %s, now() + %s)""",
        [digest(token), user_id, tenant, role, awaits_code, lifetime],
    )
    visitor = load(tx, token)
    if visitor is None:
        raise RuntimeError("a new session could not be read back")
    return visitor


def load(tx: Tx, token: str) -> Visitor | None:
    row = tx.plain.row(
        """SELECT s.user_id, s.tenant, s.role, s.awaits_code, u.email, u.staff_role,
                  u.totp_secret IS NOT NULL AS has_totp,
                  (SELECT json_object_agg(tenant, role) FROM memberships m
                   WHERE m.user_id = s.user_id) AS roles
           FROM sessions s LEFT JOIN users u ON u.id = s.user_id
           WHERE digest = %s AND expires_at > now()""",
        [digest(token)],
    )
    if row is None:
        return None
    roles = {int(tenant): role for tenant, role in (row.roles or {}).items()}
    if row.user_id is None:
        roles = {row.tenant: row.role}
    return Visitor(
        token, row.user_id, row.email, row.staff_role, row.has_totp, row.awaits_code, roles
    )


def end(tx: Tx, token: str) -> None:
    tx.plain.run("DELETE FROM sessions WHERE digest = %s", [digest(token)])


def forget_expired(tx: Tx) -> None:
    for table in ("sessions", "one_time_links", "throttles"):
        tx.plain.run(f"DELETE FROM {table} WHERE expires_at < now()")
