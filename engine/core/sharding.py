"""The one place that knows how statements reach their shard on Citus.

There, a statement runs on one worker only if it names one tenant outright. A statement that may
span tenants therefore compares `tenant` with `of(column)`, and is run inside `each`. On a plain
server both change nothing: the statement runs once, for all its tenants.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator

from engine.core.database import Database, Tx

# The first argument of the database's own functions, which Citus routes by.
ROUTE = "%(route)s::int"


def of(column: str) -> str:
    """SQL for the tenant key in `column`."""
    return f"coalesce({ROUTE}, {column})"


def _groups[T](
    distributed: bool, items: Iterable[T], key: Callable[[T], Hashable]
) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item) if distributed else None, []).append(item)
    return list(groups.values())


def apart[T](
    database: Database, items: Iterable[T], tenant: Callable[[T], Hashable]
) -> list[list[T]]:
    """The groups that should each have a transaction, so that none commits on two workers."""
    return _groups(database.distributed, items, tenant)


def each[T](tx: Tx, items: Iterable[T], tenant_key: Callable[[T], int]) -> Iterator[list[T]]:
    """The groups that one statement may span. Statements are routed to the group in hand."""
    for group in _groups(tx.plain.distributed, items, tenant_key):
        route_to(tx, tenant_key(group[0]))
        yield group


def route_to(tx: Tx, tenant_key: int) -> None:
    """For a transaction that `apart` has already confined."""
    tx.plain.route = tenant_key if tx.plain.distributed else None
