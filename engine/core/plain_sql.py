"""Plain SQL, for where the statement is the design: the debit, the guard, rollups, exports,
audits and the schema owner's commands. Everything else queries the models through SQLAlchemy."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, TypeAlias

import msgspec
import psycopg
from psycopg import pq

Params: TypeAlias = Sequence[Any] | Mapping[str, Any] | None

BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"


class Row(msgspec.Struct):
    """Columns of one table, as a statement carries them. It costs far less to make than a model,
    which matters in the debit. A test compares each with its table."""

    table: ClassVar[str]


@cache
def columns(row: type[Row], alias: str = "") -> str:
    return ", ".join(f"{alias}.{name}" if alias else name for name in row.__struct_fields__)


def as_json(value: object) -> str:
    """One JSON parameter carries many rows faster than an array for each column."""
    return msgspec.json.encode(value).decode()


def as_array(numbers: Iterable[int]) -> str:
    return "{" + ",".join(map(str, numbers)) + "}"


class Queued:
    """A statement that waits to be sent with others. Asking for its rows sends them all."""

    __slots__ = ("_plain", "fetched", "params", "sql")

    def __init__(self, plain: "PlainSql", sql: str, params: Params) -> None:
        self._plain, self.sql, self.params = plain, sql, params
        self.fetched: list[Any] = []

    @property
    def rows(self) -> list[Any]:
        self._plain.send()
        return self.fetched


class PlainSql:
    """Statements that go straight to the driver, within an open transaction.

    `distributed` and `route` belong to `engine.core.sharding`.
    """

    __slots__ = ("_cursors", "_queue", "connection", "distributed", "in_doubt", "route")

    def __init__(self, connection: psycopg.Connection[Any], distributed: bool = False) -> None:
        self.connection, self.distributed = connection, distributed
        self.route: int | None = None
        # After a pipeline fails, which of its statements were prepared is not known.
        self.in_doubt = False
        self._cursors = [connection.cursor()]
        self._queue: list[Queued] = []

    def _execute(self, sql: str, params: Params, hot: bool, slot: int = 0) -> psycopg.Cursor[Any]:
        if slot == len(self._cursors):
            self._cursors.append(self.connection.cursor())
        if isinstance(params, dict):
            params = {"route": self.route, **params}
        return self._cursors[slot].execute(sql.encode(), params, prepare=hot)

    def run(self, sql: str, params: Params = None, *, hot: bool = False) -> int:
        """Execute and count the rows. A `hot` statement is prepared once per connection."""
        self.send()
        return self._execute(sql, params, hot).rowcount

    def tuples(self, sql: str, params: Params = None, *, hot: bool = False) -> list[Any]:
        self.send()
        return self._execute(sql, params, hot).fetchall()

    def column(self, sql: str, params: Params = None) -> list[Any]:
        return [row[0] for row in self.tuples(sql, params)]

    def value(self, sql: str, params: Params = None, *, hot: bool = False) -> Any:
        found = self.tuples(sql, params, hot=hot)
        return found[0][0] if found else None

    def queue(self, sql: str, params: Params = None) -> Queued:
        """A hot statement that goes out with the next read, or with the commit. Statements run in
        order, and each sees what was committed before it began, as if it were sent alone."""
        self._queue.append(queued := Queued(self, sql, params))
        if self.distributed:
            self.send()
        return queued

    def send(self) -> None:
        """Run what is queued, in one round trip."""
        if not (queue := self._queue):
            return
        self._queue = []
        if len(queue) == 1:
            cursors = [self._execute(queue[0].sql, queue[0].params, True)]
        else:
            self.in_doubt = True
            with self.connection.pipeline():
                cursors = [
                    self._execute(q.sql, q.params, q.sql != "COMMIT", n)
                    for n, q in enumerate(queue)
                ]
            self.in_doubt = False
        for queued, cursor in zip(queue, cursors, strict=True):
            if cursor.pgresult is not None and cursor.pgresult.ntuples:
                queued.fetched = cursor.fetchall()

    def command(self, sql: str) -> None:
        """Transaction control. It goes past psycopg, which drops every prepared statement
        when it sees a rollback."""
        self.send()
        result = self.connection.pgconn.exec_(sql.encode())
        if result.status != pq.ExecStatus.COMMAND_OK:
            if self.connection.broken:
                raise psycopg.OperationalError(result.get_error_message())
            raise psycopg.errors.error_from_result(result)

    def commit(self) -> None:
        status = self.connection.pgconn.transaction_status
        if status == pq.TransactionStatus.INTRANS or (self._queue and self._queue[0].sql == BEGIN):
            # If a statement before it fails, PostgreSQL skips the COMMIT and reports the failure.
            if self._queue:
                self.queue("COMMIT")
                self.send()
            else:
                self.command("COMMIT")
        else:
            # PostgreSQL answers the COMMIT of a failed transaction with a quiet rollback.
            raise psycopg.OperationalError("the transaction ended before its commit")

    def roll_back(self) -> None:
        self._queue = []
        self.command("ROLLBACK")
