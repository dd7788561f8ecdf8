"""Claim and retry: how a table becomes a queue of work that calls the outside world."""

import logging
from collections.abc import Callable
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, func, inspect, select, update
from sqlalchemy.orm import Mapped, mapped_column

from engine.core.database import Database
from engine.core.models.base import Base
from engine.errors import Problem

# A claim lapses by itself if its process dies.
LEASE = timedelta(minutes=2)
_LONGEST_WAIT_SECONDS = 7200

log = logging.getLogger(__name__)


class Queued(Base):
    """A row that waits for work while `next_attempt_at` is set. `problem` says why it waits."""

    __abstract__ = True

    attempt: Mapped[int] = mapped_column(server_default="0")
    next_attempt_at: Mapped[datetime | None]
    problem: Mapped[str | None]


def growing_wait(attempt: int) -> timedelta:
    return timedelta(seconds=min(2 * attempt**3, _LONGEST_WAIT_SECONDS))


def work_through[Row: Queued](
    database: Database,
    model: type[Row],
    work: Callable[[Row], object],
    *only: ColumnElement[bool],
    limit: int = 200,
    wait: Callable[[int], timedelta] = growing_wait,
) -> None:
    """Call `work`, outside any transaction, for each row that is due and that nobody else claims.

    A row leaves the queue when `work` returns. If it raises, that row alone waits and comes
    again, so `work` must be safe to repeat.
    """
    due = select(model).where(model.next_attempt_at <= func.now(), *only)
    with database.transaction(read_only=True) as tx:
        rows = tx.scalars(due.order_by(model.next_attempt_at).limit(limit)).all()
    for seen in rows:
        if (row := claim(database, seen)) is None:
            continue
        try:
            work(row)
        except Exception as error:
            foreseen = isinstance(error, Problem)
            name = f"{model.__tablename__} {inspect(row).identity}"
            log.warning("%s will be tried again: %s", name, error, exc_info=not foreseen)
            problem = str(error) if foreseen else "an unforeseen error, which is in the log"
            _change(database, row, next_attempt_at=func.now() + wait(row.attempt), problem=problem)
        else:
            _change(database, row, next_attempt_at=None)


def claim[Row: Queued](database: Database, row: Row) -> Row | None:
    """The row as it is now, or None if someone else has taken or finished it since it was read."""
    lease = func.now() + LEASE
    return _change(database, row, attempt=row.attempt + 1, next_attempt_at=lease)


def _change[Row: Queued](database: Database, row: Row, **values: object) -> Row | None:
    """`attempt` rises with every claim, so only the latest claimant's change takes effect."""
    model, state = type(row), inspect(row)
    key = zip(state.mapper.primary_key, state.identity or (), strict=True)
    mine = update(model).where(
        *(column == value for column, value in key),
        model.attempt == row.attempt,
        model.next_attempt_at.is_not(None),
    )
    with database.transaction(staff=True) as tx:
        return tx.scalar(mine.values(**values).returning(model))
