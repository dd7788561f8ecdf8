"""Numbered pages, for lists that are ranked and so have no key to page by."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from engine.errors import Invalid
from portal.web.access import asked


@dataclass(frozen=True, slots=True)
class Numbered[T]:
    """`name` is the page number's name in the address, and `skipped` counts the earlier rows."""

    rows: Sequence[T]
    name: str
    number: int
    skipped: int
    more: bool


def numbered[T](
    read: Callable[[int, int], Sequence[T]], size: int, name: str = "page"
) -> Numbered[T]:
    """The page that the address asks for. `read` takes an offset and a limit."""
    text = asked(name) or "1"
    if not (text.isascii() and text.isdigit() and len(text) < 7 and int(text)):
        raise Invalid("the page must be a number from 1 up", name)
    skipped = (int(text) - 1) * size
    found = read(skipped, size + 1)
    return Numbered(found[:size], name, int(text), skipped, len(found) > size)


def numbered_from[T](rows: Sequence[T], size: int, name: str = "page") -> Numbered[T]:
    return numbered(lambda offset, limit: rows[offset : offset + limit], size, name)
