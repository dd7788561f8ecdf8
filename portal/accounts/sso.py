"""Who staff are at the OpenID provider, and whether they must sign in through it."""

from dataclasses import dataclass

from sqlalchemy import delete, exists, select
from sqlalchemy.dialects.postgresql import insert

from engine.core.database import Tx
from portal.accounts import sessions
from portal.accounts.models import SsoIdentity, SsoRequirement, User


@dataclass(frozen=True, slots=True)
class Identity:
    """Whom the provider vouches for. An address can change hands; a subject never does."""

    issuer: str
    subject: str
    email: str | None
    email_verified: bool


def user_of(tx: Tx, identity: Identity) -> User | None:
    """The account is locked, so that it is not removed from the staff during the sign-in."""
    same = SsoIdentity.issuer == identity.issuer, SsoIdentity.subject == identity.subject
    return tx.scalar(select(User).join(SsoIdentity).where(*same).with_for_update(of=User))


def link(tx: Tx, identity: Identity, user_id: int) -> bool:
    """False if the account already belongs to someone else at this provider."""
    new = insert(SsoIdentity).values(
        issuer=identity.issuer, subject=identity.subject, user_id=user_id
    )
    tx.execute(new.on_conflict_do_nothing())
    owner = user_of(tx, identity)
    return owner is not None and owner.id == user_id


def unlink(tx: Tx, user_id: int) -> bool:
    theirs = delete(SsoIdentity).where(SsoIdentity.user_id == user_id)
    return bool(tx.scalars(theirs.returning(SsoIdentity.user_id)).all())


def linked_users(tx: Tx) -> set[int]:
    return set(tx.scalars(select(SsoIdentity.user_id)))


def required(tx: Tx) -> bool:
    return tx.scalars(select(exists(select(SsoRequirement.only_row)))).one()


def set_required(tx: Tx, wanted: bool) -> bool:
    """Whether that changed anything."""
    change = insert(SsoRequirement).on_conflict_do_nothing() if wanted else delete(SsoRequirement)
    changed = tx.scalar(change.returning(SsoRequirement.only_row)) is not None
    sessions.end_shut_out(tx)
    return changed
