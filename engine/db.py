"""Connections and transactions. Everything is set per transaction, so a pooler may sit between."""

import os
import socket
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import cache
from typing import Any, ClassVar, TypeAlias, TypeVar

import msgspec
import psycopg
from psycopg.adapt import Buffer, Loader
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import namedtuple_row
from sqlalchemy import exc, pool

from engine.errors import Unavailable

Params: TypeAlias = Sequence[Any] | Mapping[str, Any] | None

# A dead peer is noticed in seconds instead of the kernel's hours.
_CONNECTION_DEFAULTS = {
    "connect_timeout": 3,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
    "client_encoding": "UTF8",
    "application_name": "turnledger",
}

# Every query here has an index. Left to itself, the planner scans a table that was nearly empty
# when it was last analysed, and starts parallel workers for a handful of rows. Bitmap scans
# never mark dead index entries, of which holds and rollups make many.
_SETTINGS = (
    "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off;"
    "SET LOCAL max_parallel_workers_per_gather = 0; SET LOCAL lock_timeout = '5s';"
    "SET LOCAL idle_in_transaction_session_timeout = '60s';"
)
_BY_KEY = (
    "SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off;"
    "SET LOCAL plan_cache_mode = force_generic_plan;"
)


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


class _NumericLoader(Loader):
    """Sums of money arrive as `numeric`; a whole one is an int, as the amounts themselves are."""

    def load(self, data: Buffer) -> int | Decimal:
        text = bytes(data).decode()
        return int(text) if text.lstrip("-").isdigit() else Decimal(text)


class Tx:
    """One open transaction."""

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


class Database:
    """A pool of connections as one role."""

    def __init__(self, url: str, size: int = 8) -> None:
        self.url = url
        self._distributed: bool | None = None
        self._settings = _SETTINGS
        self._in_use: dict[Tx, float] = {}
        self._pool = pool.QueuePool(
            self._connect,  # type: ignore[arg-type]
            pool_size=size,
            max_overflow=size,
            timeout=3,
            reset_on_return=None,
            use_lifo=True,
        )

    def _connect(self) -> psycopg.Connection[Any]:
        options: dict[str, Any] = _CONNECTION_DEFAULTS | conninfo_to_dict(self.url)
        connection = psycopg.connect(autocommit=True, **options)
        connection.adapters.register_loader("numeric", _NumericLoader)
        [(backend, commit_mode, self._distributed)] = connection.execute(
            """SELECT pg_backend_pid(), current_setting('synchronous_commit'),
                      coalesce(current_setting('turnledger.distributed', true) = 'on', false)"""
        )
        if backend != connection.info.backend_pid or self._distributed:
            # Behind a pooler the next transaction may get a backend without our plans, and
            # Citus routes by the values of parameters.
            connection.prepare_threshold = None
        if commit_mode == "off":
            self._settings = _SETTINGS + "SET LOCAL synchronous_commit = on;"
        return connection

    @property
    def distributed(self) -> bool:
        """Whether this is Citus. The first connection tells."""
        if self._distributed is None:
            with suppress(Unavailable), self.transaction():
                pass
        return bool(self._distributed)

    def close(self) -> None:
        self._pool.dispose()

    def hang_up_stalled(self, seconds: float) -> None:
        """Fail the transactions older than this. Keepalives miss a peer that is up but silent."""
        for tx, began in list(self._in_use.items()):
            if time.monotonic() - began > seconds:
                with (
                    suppress(OSError, psycopg.Error),
                    socket.socket(fileno=os.dup(tx.connection.fileno())) as line,
                ):
                    line.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def transaction(
        self,
        *,
        tenant: int | None = None,
        staff: bool = False,
        read_only: bool = False,
        snapshot: bool = False,
        by_key: bool = False,
    ) -> Iterator[Tx]:
        """Commit on success. Raises `Unavailable` when PostgreSQL is unreachable or too busy.

        `tenant` and `staff` say which rows the `portal` role may see. `snapshot` gives every
        statement the same view. `by_key` suits statements that only look rows up by key.
        """
        begin = "BEGIN ISOLATION LEVEL " + ("REPEATABLE READ" if snapshot else "READ COMMITTED")
        begin += " READ ONLY;" if read_only else ";"
        if tenant is not None:
            begin += f"SET LOCAL turnledger.tenant = {int(tenant)};"
        if staff:
            begin += "SET LOCAL turnledger.staff = 'on';"
        try:
            lease, tx = self._begin(begin, by_key)
            try:
                yield tx
                if tx.connection.pgconn.transaction_status != psycopg.pq.TransactionStatus.INTRANS:
                    # PostgreSQL answers the COMMIT of a failed transaction with a quiet rollback.
                    raise psycopg.OperationalError("the transaction ended before its commit")
                tx.command("COMMIT")
            except BaseException:
                try:
                    tx.command("ROLLBACK")
                except psycopg.Error:
                    lease.invalidate()
                raise
            finally:
                del self._in_use[tx]
                lease.close()
        except (psycopg.OperationalError, exc.TimeoutError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise Unavailable(f"the database did not answer: {reason}") from error

    def _begin(self, begin: str, by_key: bool) -> tuple[pool.PoolProxiedConnection, Tx]:
        # After a restart every pooled connection is dead; each failure here discards one.
        for attempts_left in range(self._pool.size(), -1, -1):
            lease = self._pool.connect()
            tx = Tx(lease.dbapi_connection, bool(self._distributed))  # type: ignore[arg-type]
            self._in_use[tx] = time.monotonic()
            try:
                script = begin + self._settings + (_BY_KEY if by_key and not tx.distributed else "")
                # Citus repeats to its workers the whole text in which it finds a SET.
                for part in script.split(";")[:-1] if tx.distributed else [script]:
                    tx.command(part)
            except psycopg.Error:
                del self._in_use[tx]
                lease.invalidate()
                if not attempts_left:
                    raise
            else:
                return lease, tx
        raise AssertionError("unreachable")
