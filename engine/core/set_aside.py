"""Items that background work could not handle. Each is recorded for staff and tried again later,
so that one bad item never stops the rest."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import timedelta

from sqlalchemy import delete, func, inspect, select
from sqlalchemy.dialects.postgresql import insert

from engine.core.database import Database, Tx, reason_of
from engine.core.models.deployment import SetAside
from engine.errors import Unavailable

RETRY_AFTER = timedelta(minutes=10)
# An item that is still there fails again at each try. One that has not, for this long, is gone.
_FORGET_AFTER = timedelta(days=1)


log = logging.getLogger(__name__)


def note(tx: Tx, job: str, tenant_key: int, subject: str, error: Exception) -> None:
    log.error("%s: %s is set aside", job, subject, exc_info=error)
    reason = reason_of(error)
    latest = {"problem": (reason or type(error).__name__)[:500], "tried_at": func.now()}
    new = insert(SetAside).values(job=job, tenant_key=tenant_key, subject=subject, **latest)
    tx.execute(new.on_conflict_do_update(index_elements=inspect(SetAside).primary_key, set_=latest))


def clear(tx: Tx, job: str, tenant_key: int, subjects: Collection[str]) -> None:
    mine = delete(SetAside).where(SetAside.job == job, SetAside.tenant_key == tenant_key)
    tx.execute(mine.where(SetAside.subject.in_(subjects)))


def noted(tx: Tx, job: str) -> dict[tuple[int, str], bool]:
    """For each of the job's items, whether it is too soon to try it again."""
    too_soon = SetAside.tried_at > func.now() - RETRY_AFTER
    found = select(SetAside.tenant_key, SetAside.subject, too_soon).where(SetAside.job == job)
    return {(key, subject): rest for key, subject, rest in tx.execute(found)}


def resting(tx: Tx, job: str) -> set[tuple[int, str]]:
    """The tenant keys and subjects of the items that are not to be tried yet."""
    return {item for item, too_soon in noted(tx, job).items() if too_soon}


def each[T](
    database: Database,
    job: str,
    items: Iterable[T],
    name: Callable[[T], tuple[int, str]],
    handle: Callable[[T], object],
) -> None:
    """Handle the items one by one, setting aside any that fails. `name` gives an item's tenant
    key and subject. One that only met a lock or an outage is left for the next run."""
    with database.transaction(staff=True, read_only=True) as tx:
        known = noted(tx, job)
    for item in items:
        key, subject = name(item)
        if known.get((key, subject)):
            continue
        try:
            handle(item)
        except Unavailable as error:
            log.warning("%s: %s will be tried again: %s", job, subject, error)
        except Exception as error:
            with database.transaction(staff=True) as tx:
                note(tx, job, key, subject, error)
        else:
            if (key, subject) in known:
                with database.transaction(staff=True) as tx:
                    clear(tx, job, key, [subject])


def listed(tx: Tx, limit: int) -> Sequence[SetAside]:
    """The oldest first."""
    return tx.scalars(select(SetAside).order_by(SetAside.first_failed_at).limit(limit)).all()


def count(tx: Tx) -> int:
    return tx.scalars(select(func.count()).select_from(SetAside)).one()


def forget_old(tx: Tx) -> None:
    tx.execute(delete(SetAside).where(SetAside.tried_at < func.now() - _FORGET_AFTER))
