"""Lists page by key, never by offset, so the last page costs what the first does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Select, SQLColumnExpression, asc, desc, literal, tuple_

from engine.errors import Invalid


@dataclass(frozen=True, slots=True)
class Window:
    """The rows older than `cursor`; with `newer`, those newer than it, or else the oldest."""

    limit: int = 50
    cursor: str | None = None
    newer: bool = False

    @property
    def order(self) -> str:
        return "ASC" if self.newer else "DESC"

    @property
    def beyond(self) -> str:
        return ">" if self.newer else "<"

    def key(self, parts: int) -> list[int] | None:
        """The cursor's numbers."""
        if self.cursor is None:
            return None
        numbers = self.cursor.split("_")
        if len(numbers) != parts or not all(
            n.isascii() and n.isdigit() and len(n) <= 17 for n in numbers
        ):
            raise bad_cursor()
        return [int(n) for n in numbers]


@dataclass(frozen=True, slots=True)
class Page[T]:
    """Newest first, with the cursors that lead on from either end."""

    rows: list[T]
    older: str | None = None
    newer: str | None = None


def keyset[S: Select[*tuple[Any, ...]]](
    query: S,
    window: Window,
    order: Sequence[SQLColumnExpression[Any]],
    edge: Sequence[object] | None,
) -> S:
    """Cut a query to the window, plus one row that tells whether more follow. `edge` holds the
    cursor row's values of `order`."""
    if edge is not None:
        key, cursor = tuple_(*order), tuple_(*map(literal, edge))
        query = query.where(key > cursor if window.newer else key < cursor)
    direction = asc if window.newer else desc
    return query.order_by(*map(direction, order)).limit(window.limit + 1)


def bad_cursor() -> Invalid:
    return Invalid("cursor must be the `next` of an earlier answer", "cursor")


def page_of[T](found: list[T], window: Window, cursor_of: Callable[[T], str]) -> Page[T]:
    """`found` is up to `limit + 1` rows, in the window's order."""
    rows, more, resumed = found[: window.limit], len(found) > window.limit, bool(window.cursor)
    if not rows:
        return Page([])
    if window.newer:
        rows.reverse()
        more, resumed = resumed, more
    return Page(
        rows, cursor_of(rows[-1]) if more else None, cursor_of(rows[0]) if resumed else None
    )
