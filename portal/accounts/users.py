"""Users, their passwords and their roles. These tables need a staff transaction."""

import threading
from functools import cache

from argon2 import PasswordHasher
from argon2.exceptions import VerificationError

from engine.core.database import Tx
from engine.core.plain_sql import Model
from engine.errors import Conflict, Invalid, NotFound
from engine.tenants.tenants import clean_email

MEMBER_ROLES = ("owner", "viewer")
STAFF_ROLES = ("support", "operator")
SHORTEST_PASSWORD, LONGEST_PASSWORD = 8, 1024

_HASHER = PasswordHasher()
# Each hash takes 64 MiB, so only a few run at once.
_HASHING = threading.Semaphore(2)


class User(Model):
    table = "users"
    id: int
    email: str
    password_hash: str
    staff_role: str | None
    totp_secret: str | None


def find(tx: Tx, email: str) -> User | None:
    return tx.plain.find(User, "WHERE email = %s", [email.strip().lower()])


def get(tx: Tx, user_id: int) -> User:
    user = tx.plain.find(User, "WHERE id = %s", [user_id])
    if user is None:
        raise NotFound("there is no such person")
    return user


def hash_password(password: str) -> str:
    if not SHORTEST_PASSWORD <= len(password) <= LONGEST_PASSWORD:
        raise Invalid(f"a password must be {SHORTEST_PASSWORD} to 1,024 characters", "password")
    with _HASHING:
        return _HASHER.hash(password)


@cache
def _decoy() -> str:
    return hash_password("no such user")


def password_matches(user: User | None, password: str) -> bool:
    """Takes as long for an unknown address as for a known one."""
    stored = user.password_hash if user else _decoy()
    try:
        with _HASHING:
            return _HASHER.verify(stored, password[: LONGEST_PASSWORD + 1]) and user is not None
    except VerificationError:
        return False


def create(tx: Tx, email: str, password_hash: str) -> User:
    email = clean_email(email)
    user_id = tx.plain.value(
        "INSERT INTO users (email, password_hash) VALUES (%s, %s) ON CONFLICT DO NOTHING RETURNING id",
        [email, password_hash],
    )
    if user_id is None:
        raise Conflict(f"{email} already has an account", "email")
    return get(tx, user_id)


def set_password(tx: Tx, user: User, password_hash: str) -> None:
    tx.plain.run("UPDATE users SET password_hash = %s WHERE id = %s", [password_hash, user.id])
    tx.plain.run("DELETE FROM one_time_links WHERE purpose = 'reset' AND email = %s", [user.email])
    end_sessions(tx, user.id)


def end_sessions(tx: Tx, user_id: int) -> None:
    tx.plain.run("DELETE FROM sessions WHERE user_id = %s", [user_id])


def grant(tx: Tx, user: User, role: str, tenant: int | None) -> None:
    """Staff are never also customers, so no member of staff can act as an owner."""
    tx.plain.run("SELECT FROM users WHERE id = %s FOR UPDATE", [user.id])
    if role in STAFF_ROLES:
        if tx.plain.value("SELECT 1 FROM memberships WHERE user_id = %s LIMIT 1", [user.id]):
            raise Conflict(
                f"{user.email} is a customer; staff need an address of their own", "email"
            )
        tx.plain.run("UPDATE users SET staff_role = %s WHERE id = %s", [role, user.id])
    elif get(tx, user.id).staff_role:
        raise Conflict(f"{user.email} is staff, and cannot also belong to a tenant", "email")
    else:
        tx.plain.run(
            """INSERT INTO memberships (tenant, user_id, role) VALUES (%s, %s, %s)
               ON CONFLICT (tenant, user_id) DO UPDATE SET role = excluded.role""",
            [tenant, user.id, role],
        )


def roster(tx: Tx, tenant: int | None, *, lock: bool = False) -> dict[int, str]:
    """The role of each member of a tenant or, for None, of the staff."""
    sql = "SELECT user_id, role FROM memberships WHERE tenant = %(tenant)s ORDER BY 1"
    if tenant is None:
        sql = "SELECT id, staff_role FROM users WHERE staff_role IS NOT NULL ORDER BY 1"
    return dict(tx.plain.tuples(sql + (" FOR UPDATE" if lock else ""), {"tenant": tenant}))


def people(tx: Tx, tenant: int | None) -> list[tuple[User, str]]:
    roles = roster(tx, tenant)
    found = tx.plain.select(User, "WHERE id = ANY (%s) ORDER BY email", [list(roles)])
    return [(user, roles[user.id]) for user in found]


def change_role(tx: Tx, tenant: int | None, user_id: int, role: str | None) -> User:
    """Give a member of a tenant, or of the staff, another role; None removes them."""
    roles = roster(tx, tenant, lock=True)
    allowed, head = (STAFF_ROLES, "operator") if tenant is None else (MEMBER_ROLES, "owner")
    if user_id not in roles:
        raise NotFound("there is no such person")
    if role is not None and role not in allowed:
        raise Invalid(f"the role must be {' or '.join(allowed)}", "role")
    if roles.pop(user_id) == head != role and head not in roles.values():
        raise Conflict(f"there must be at least one {head}", "role")
    user = get(tx, user_id)
    if role is not None:
        grant(tx, user, role, tenant)
        return user
    tx.plain.run("DELETE FROM memberships WHERE tenant = %s AND user_id = %s", [tenant, user_id])
    tx.plain.run("UPDATE users SET staff_role = NULL WHERE id = %s", [user_id])
    tx.plain.run(
        """DELETE FROM one_time_links
           WHERE purpose = 'invitation' AND email = %s AND tenant IS NOT DISTINCT FROM %s""",
        [user.email, tenant],
    )
    end_sessions(tx, user_id)
    return user
