"""Plain SQL, for where the statement is the design: the debit, the guard, rollups, exports,
audits and the schema owner's commands. Everything else queries the models through SQLAlchemy."""

from collections.abc import Iterable
from functools import cache
from typing import Any, ClassVar

import msgspec
import psycopg
from psycopg import pq

from engine.core.pipeline import Params, Pipeline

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

    __slots__ = ("_plain", "fetched", "statement")

    def __init__(self, plain: PlainSql, sql: str, params: Params) -> None:
        self._plain, self.statement = plain, (sql, params)
        self.fetched: list[Any] = []

    @property
    def rows(self) -> list[Any]:
        self._plain.send()
        return self.fetched


class PlainSql:
    """Statements that go straight to the driver, within an open transaction.

    `distributed` and `route` belong to `engine.core.sharding`.
    """

    __slots__ = ("_pipeline", "_queue", "connection", "distributed", "route")

    def __init__(self, pipeline: Pipeline, distributed: bool = False) -> None:
        self._pipeline, self.connection = pipeline, pipeline.connection
        self.distributed = distributed
        self.route: int | None = None
        self._queue: list[Queued] = []

    def _routed(self, params: Params) -> Params:
        return {"route": self.route, **params} if isinstance(params, dict) else params

    def _execute(self, sql: str, params: Params) -> psycopg.Cursor[Any]:
        self.send()
        return self.connection.execute(sql.encode(), self._routed(params), prepare=False)

    def run(self, sql: str, params: Params = None) -> int:
        """Execute and count the rows."""
        return self._execute(sql, params).rowcount

    def tuples(self, sql: str, params: Params = None, *, hot: bool = False) -> list[Any]:
        """A `hot` statement is prepared once per connection."""
        return self.queue(sql, params).rows if hot else self._execute(sql, params).fetchall()

    def column(self, sql: str, params: Params = None) -> list[Any]:
        return [row[0] for row in self.tuples(sql, params)]

    def value(self, sql: str, params: Params = None, *, hot: bool = False) -> Any:
        found = self.tuples(sql, params, hot=hot)
        return found[0][0] if found else None

    def queue(self, sql: str, params: Params = None) -> Queued:
        """A hot statement that goes out with the next read, or with the commit. Statements run in
        order, and each sees what was committed before it began, as if it were sent alone."""
        self._queue.append(queued := Queued(self, sql, self._routed(params)))
        if self.distributed:
            self.send()
        return queued

    def send(self) -> None:
        """Run what is queued, in one round trip."""
        if queue := self._queue:
            self._queue = []
            found = self._pipeline.run([queued.statement for queued in queue])
            for queued, rows in zip(queue, found, strict=True):
                queued.fetched = rows

    def command(self, sql: str) -> None:
        """Transaction control, which may be several statements."""
        self.send()
        result = self.connection.pgconn.exec_(sql.encode())
        if result.status != pq.ExecStatus.COMMAND_OK:
            if self.connection.broken:
                raise psycopg.OperationalError(result.get_error_message())
            raise psycopg.errors.error_from_result(result)

    def commit(self) -> None:
        begun = self.connection.pgconn.transaction_status == pq.TransactionStatus.INTRANS
        if not begun and not (self._queue and self._queue[0].statement[0] == BEGIN):
            # PostgreSQL answers the COMMIT of a failed transaction with a quiet rollback.
            raise psycopg.OperationalError("the transaction ended before its commit")
        # If a statement before it fails, PostgreSQL skips the COMMIT and reports the failure.
        self.queue("COMMIT")
        self.send()

    def roll_back(self) -> None:
        self._queue = []
        self.command("ROLLBACK")
