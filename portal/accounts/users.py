"""Users, their passwords and their roles. These tables need a staff transaction."""

import threading
from functools import cache

from argon2 import PasswordHasher
from argon2.exceptions import VerificationError
from sqlalchemy import exists, select
from sqlalchemy.dialects.postgresql import insert

from engine.core.database import Tx
from engine.errors import Conflict, Invalid, NotFound
from engine.tenants.tenants import clean_email
from portal.accounts import links, sessions, sso
from portal.accounts.models import Membership, User

# The first role of each can change who has access.
MEMBER_ROLES = ("owner", "viewer")
STAFF_ROLES = ("operator", "support")
SHORTEST_PASSWORD, LONGEST_PASSWORD = 8, 1024

_HASHER = PasswordHasher()
# Each hash takes 64 MiB, so only a few run at once.
_HASHING = threading.Semaphore(2)


def find(tx: Tx, email: str) -> User | None:
    return tx.scalar(select(User).where(User.email == email.strip().lower()))


def get(tx: Tx, user_id: int, *, lock: bool = False) -> User:
    user = tx.get(User, user_id, with_for_update=lock)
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
    stored = user.password_hash if user else None
    checked = stored or _decoy()
    try:
        with _HASHING:
            return _HASHER.verify(checked, password[: LONGEST_PASSWORD + 1]) and stored is not None
    except VerificationError:
        return False


def create(tx: Tx, email: str, password_hash: str | None) -> User:
    email = clean_email(email)
    new = insert(User).values(email=email, password_hash=password_hash)
    if (user := tx.scalars(new.on_conflict_do_nothing().returning(User)).first()) is None:
        raise Conflict(f"{email} already has an account", "email")
    return user


def set_password(tx: Tx, user: User, password_hash: str) -> None:
    get(tx, user.id, lock=True).password_hash = password_hash
    links.cancel_resets(tx, user.email)
    sessions.end_all(tx, user.id)


def check_can_join(tx: Tx, user: User, tenant_key: int | None) -> None:
    """Staff are never also customers, so no member of staff can act as an owner."""
    if tenant_key is not None and user.staff_role:
        raise Conflict(f"{user.email} is staff, and cannot also belong to a tenant", "email")
    if tenant_key is None and tx.scalar(select(exists().where(Membership.user_id == user.id))):
        raise Conflict(f"{user.email} is a customer; staff need an address of their own", "email")


def grant(tx: Tx, user: User, role: str, tenant_key: int | None) -> None:
    user = get(tx, user.id, lock=True)
    check_can_join(tx, user, tenant_key)
    if tenant_key is None:
        user.staff_role = role
    else:
        tx.merge(Membership(tenant_key=tenant_key, user_id=user.id, role=role))


def revoke(tx: Tx, user: User, tenant_key: int | None) -> None:
    if tenant_key is None:
        get(tx, user.id, lock=True).staff_role = None
        sso.unlink(tx, user.id)
    else:
        tx.delete(tx.get_one(Membership, (tenant_key, user.id)))
    links.withdraw(tx, tenant_key, user.email)
    sessions.end_all(tx, user.id)


def people(tx: Tx, tenant_key: int | None, *, lock: bool = False) -> list[tuple[User, str]]:
    """The members of a tenant or, for None, the staff, each with their role."""
    if tenant_key is None:
        staff = select(User).where(User.staff_role.is_not(None)).order_by(User.email)
        found = tx.scalars(staff.with_for_update() if lock else staff)
        return [(user, user.staff_role) for user in found if user.staff_role]
    members = (
        select(User, Membership.role)
        .join(Membership)
        .where(Membership.tenant_key == tenant_key)
        .order_by(User.email)
    )
    rows = tx.execute(members.with_for_update() if lock else members)
    return [(user, role) for user, role in rows]


def role_of(tx: Tx, email: str, tenant_key: int | None) -> str | None:
    return next((role for user, role in people(tx, tenant_key) if user.email == email), None)
