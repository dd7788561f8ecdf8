"""Limits on guessing, shared by every node. An attempt is counted before it is checked."""

from collections.abc import Iterable
from datetime import timedelta

from sqlalchemy import case, delete, func, update
from sqlalchemy.dialects.postgresql import insert

from engine.core.database import Database, Tx
from engine.errors import Problem
from portal.accounts.models import Throttle
from portal.accounts.tokens import digest

WINDOW = timedelta(minutes=15)


class Throttled(Problem):
    code = "too_many_attempts"


def attempt(database: Database, limits: dict[str, int]) -> None:
    """Count one attempt against each subject, and refuse it if any is over its limit."""
    with database.transaction(staff=True) as tx:
        # It stops at the first limit, so one address cannot use up an account's wider allowance.
        over = any(_count(tx, subject) > limit for subject, limit in limits.items())
    if over:
        raise Throttled("too many attempts; wait a quarter of an hour and try again")


def _stored(subjects: Iterable[str]) -> list[str]:
    """Subjects are kept as digests, since what was typed as an address may be a password."""
    return [digest(subject).hex() for subject in subjects]


def _count(tx: Tx, subject: str) -> int:
    ends, running = func.now() + WINDOW, Throttle.expires_at > func.now()
    first = insert(Throttle).values(subject=_stored([subject])[0], attempts=1, expires_at=ends)
    counted = first.on_conflict_do_update(
        index_elements=[Throttle.subject],
        set_={
            "attempts": case((running, Throttle.attempts + 1), else_=1),
            "expires_at": case((running, Throttle.expires_at), else_=ends),
        },
    )
    return tx.scalars(counted.returning(Throttle.attempts)).one()


def forgive(tx: Tx, subjects: Iterable[str]) -> None:
    """The attempt was right, so it does not count."""
    counted = update(Throttle).where(Throttle.subject.in_(_stored(subjects)))
    tx.execute(counted.values(attempts=Throttle.attempts - 1))


def clear(tx: Tx, subjects: Iterable[str]) -> None:
    tx.execute(delete(Throttle).where(Throttle.subject.in_(_stored(subjects))))


def forget_expired(tx: Tx) -> None:
    tx.execute(delete(Throttle).where(Throttle.expires_at < func.now()))
