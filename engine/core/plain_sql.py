"""Plain SQL, for where the statement is the design: the debit, the guard, rollups, exports,
audits and the schema owner's commands. Everything else queries the models through SQLAlchemy."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, TypeAlias, TypeVar

import msgspec
import psycopg
from psycopg.rows import namedtuple_row

Params: TypeAlias = Sequence[Any] | Mapping[str, Any] | None


class Model(msgspec.Struct):
    """A row of one table. A test compares each model with the migrated schema."""

    table: ClassVar[str]


M = TypeVar("M", bound=Model)


@cache
def columns(model: type[Model], alias: str = "") -> str:
    return ", ".join(f"{alias}.{name}" if alias else name for name in model.__struct_fields__)


def as_json(value: object) -> str:
    """One JSON parameter carries many rows faster than an array for each column."""
    return msgspec.json.encode(value).decode()


def as_array(numbers: Iterable[int]) -> str:
    return "{" + ",".join(map(str, numbers)) + "}"


class PlainSql:
    """Statements that go straight to the driver, within an open transaction."""

    __slots__ = ("_cursor", "connection", "distributed")

    def __init__(self, connection: psycopg.Connection[Any], distributed: bool = False) -> None:
        self.connection = connection
        self.distributed = distributed
        self._cursor = connection.cursor()

    def run(self, sql: str, params: Params = None, *, hot: bool = False) -> int:
        """Execute and count the rows. A `hot` statement is prepared once per connection."""
        return self._cursor.execute(sql.encode(), params, prepare=hot).rowcount

    def tuples(self, sql: str, params: Params = None, *, hot: bool = False) -> list[Any]:
        return self._cursor.execute(sql.encode(), params, prepare=hot).fetchall()

    def rows(self, sql: str, params: Params = None) -> list[Any]:
        """Rows whose columns are attributes."""
        cursor = self.connection.cursor(row_factory=namedtuple_row)
        return cursor.execute(sql.encode(), params, prepare=False).fetchall()

    def row(self, sql: str, params: Params = None) -> Any:
        return next(iter(self.rows(sql, params)), None)

    def column(self, sql: str, params: Params = None) -> list[Any]:
        return [row[0] for row in self.tuples(sql, params)]

    def value(self, sql: str, params: Params = None, *, hot: bool = False) -> Any:
        found = self.tuples(sql, params, hot=hot)
        return found[0][0] if found else None

    def select(self, model: type[M], rest: str, params: Params = None) -> list[M]:
        sql = f"SELECT {columns(model)} FROM {model.table} {rest}"
        return [model(*row) for row in self.tuples(sql, params)]

    def find(self, model: type[M], rest: str, params: Params = None) -> M | None:
        return next(iter(self.select(model, rest, params)), None)

    def command(self, sql: str) -> None:
        """Transaction control. It goes past psycopg, which drops every prepared statement
        when it sees a rollback."""
        result = self.connection.pgconn.exec_(sql.encode())
        if result.status != psycopg.pq.ExecStatus.COMMAND_OK:
            if self.connection.broken:
                raise psycopg.OperationalError(result.get_error_message())
            raise psycopg.errors.error_from_result(result)

    def route(self, tenant: int) -> int | None:
        """The parameter for `tenant = coalesce(route, …)`. On Citus it names the statement's one
        tenant, which sends the statement to one shard; elsewhere it is null and changes nothing."""
        return tenant if self.distributed else None

    def shards(self, tenants: Iterable[int]) -> list[list[int]]:
        """Split tenants into groups that one statement may span: on Citus, each stands alone."""
        keys = sorted(tenants)
        if self.distributed:
            return [[key] for key in keys]
        return [keys] if keys else []
