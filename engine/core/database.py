"""Connections and transactions. Everything is set per transaction, so a pooler may sit between."""

import math
import os
import select
import socket
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from decimal import Decimal
from functools import cache
from typing import Any, cast

import msgspec
import psycopg
from psycopg.adapt import Buffer, Loader
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import Connection, Engine, create_engine, event, exc
from sqlalchemy.orm import Session
from sqlalchemy.pool import ConnectionPoolEntry

from engine.core.pipeline import Pipeline
from engine.core.plain_sql import BEGIN, PlainSql, as_json
from engine.errors import Unavailable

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
_SETTINGS = {
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "jit": "off",
    "max_parallel_workers_per_gather": "0",
    "lock_timeout": "5s",
    "idle_in_transaction_session_timeout": "60s",
}
_BY_KEY = {
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "plan_cache_mode": "force_generic_plan",
}
_STORAGE_ERRORS = (psycopg.errors.DiskFull.sqlstate, psycopg.errors.IoError.sqlstate)


class _NumericLoader(Loader):
    """Sums of money arrive as `numeric`; a whole one is an int, as the amounts themselves are."""

    def load(self, data: Buffer) -> int | Decimal:
        try:
            return int(data)
        except ValueError:
            return Decimal(bytes(data).decode())


def new_engine(**options: Any) -> Engine:
    """SQLAlchemy over psycopg, with JSON written and read as everywhere else."""
    return create_engine(
        "postgresql+psycopg://",
        json_serializer=as_json,
        json_deserializer=msgspec.json.decode,
        use_native_hstore=False,
        hide_parameters=True,
        **options,
    )


class Tx(Session):
    """One open transaction, as a SQLAlchemy session. `Database.transaction` commits it.

    Rows that it loaded stay readable afterwards. A query always reads a row afresh, because the
    posting functions change rows behind the session's back.
    """

    def __init__(self, connection: Connection, distributed: bool = False) -> None:
        super().__init__(
            connection, expire_on_commit=False, execution_options={"populate_existing": True}
        )
        driver = cast(psycopg.Connection[Any], connection.connection.driver_connection)
        self._plain = PlainSql(connection.info.get(Pipeline) or Pipeline(driver), distributed)

    @property
    def plain(self) -> PlainSql:
        """Plain SQL in the same transaction, which sees what the session has changed."""
        self.flush()
        return self._plain

    def get_bind(self, *args: Any, **options: Any) -> Engine | Connection:
        """The session asks this before each statement, which must follow what is queued."""
        self._plain.send()
        return super().get_bind(*args, **options)


class Database:
    """A pool of connections as one role."""

    def __init__(self, url: str, size: int = 8) -> None:
        self.url, self._size = url, size
        self._distributed: bool | None = None
        self._settings = _SETTINGS
        self._storage_failed_at = -math.inf
        self._in_use: dict[PlainSql, float] = {}
        # SQLAlchemy leaves BEGIN and COMMIT to `transaction`, which sends the settings along.
        self._engine = new_engine(
            isolation_level="AUTOCOMMIT",
            skip_autocommit_rollback=True,
            pool_size=size,
            max_overflow=size,
            pool_timeout=3,
            pool_reset_on_return=None,
            pool_use_lifo=True,
        )
        event.listen(self._engine, "do_connect", self._connect)

    def _connect(self, _: object, pooled: ConnectionPoolEntry, *__: object) -> Any:
        options: dict[str, Any] = _CONNECTION_DEFAULTS | conninfo_to_dict(self.url)
        # Only `hot` statements are prepared. A plan made without its parameters cannot use a
        # partial index, and suits few tenants when one has a million times the rows of another.
        connection = psycopg.connect(autocommit=True, prepare_threshold=None, **options)
        connection.adapters.register_loader("numeric", _NumericLoader)
        # A backend that waits for the rest of a pipeline is not "idle in transaction", so if this
        # host vanishes, only the server's own keepalives free the wallets that it has locked.
        [(backend, commit_mode, self._distributed, *_)] = connection.execute(
            """SELECT pg_backend_pid(), current_setting('synchronous_commit'),
                      coalesce(current_setting('turnledger.distributed', true) = 'on', false),
                      set_config('tcp_keepalives_idle', '20', false),
                      set_config('tcp_keepalives_interval', '5', false),
                      set_config('tcp_keepalives_count', '4', false)"""
        )
        # Behind a pooler the next transaction may get a backend without our plans, and Citus
        # routes by the values of parameters.
        keeps_plans = backend == connection.info.backend_pid and not self._distributed
        pooled.info[Pipeline] = Pipeline(connection, prepare=keeps_plans)
        if commit_mode == "off":
            self._settings = _SETTINGS | {"synchronous_commit": "on"}
        return connection

    @property
    def distributed(self) -> bool:
        """Whether this is Citus. The first connection tells."""
        if self._distributed is None:
            with suppress(Unavailable), self.transaction():
                pass
        return bool(self._distributed)

    def storage_failed_within(self, seconds: float) -> bool:
        """Whether a transaction here has lately met a full or failing disk."""
        return time.monotonic() - self._storage_failed_at < seconds

    def close(self) -> None:
        self._engine.dispose()

    def hang_up_stalled(self, seconds: float) -> None:
        """Fail the transactions older than this. Keepalives miss a peer that is up but silent."""
        for plain, began in list(self._in_use.items()):
            if time.monotonic() - began > seconds:
                with (
                    suppress(OSError, psycopg.Error),
                    socket.socket(fileno=os.dup(plain.connection.fileno())) as line,
                ):
                    line.shutdown(socket.SHUT_RDWR)

    def transaction(
        self,
        *,
        tenant: int | None = None,
        staff: bool = False,
        read_only: bool = False,
        snapshot: bool = False,
        by_key: bool = False,
    ) -> AbstractContextManager[Tx]:
        """Commit on success. Raises `Unavailable` when PostgreSQL is unreachable or too busy.

        `tenant` and `staff` say which rows the `portal` role may see. `snapshot` gives every
        statement the same view. `by_key` suits statements that only look rows up by key.
        """
        settings = dict(_BY_KEY) if by_key else {}
        if tenant is not None:
            settings["turnledger.tenant"] = str(int(tenant))
        if staff:
            settings["turnledger.staff"] = "on"
        begin = "BEGIN ISOLATION LEVEL REPEATABLE READ" if snapshot else BEGIN
        return self._transaction(begin + (" READ ONLY" if read_only else ""), settings, False)

    def pipelined(self) -> AbstractContextManager[Tx]:
        """A `by_key` transaction whose BEGIN is queued, and so costs no round trip of its own."""
        return self._transaction(BEGIN, _BY_KEY, True)

    @contextmanager
    def _transaction(self, begin: str, settings: dict[str, str], queued: bool) -> Iterator[Tx]:
        try:
            connection, tx = self._begin(begin, settings, queued)
            plain = tx.plain
            try:
                yield tx
                tx.flush()
                if not tx.is_active:
                    raise psycopg.OperationalError("the transaction ended before its commit")
                plain.commit()
            except BaseException:
                try:
                    plain.roll_back()
                except psycopg.Error:
                    connection.invalidate()
                raise
            finally:
                del self._in_use[plain]
                tx.close()
                connection.close()
        except (psycopg.Error, exc.DBAPIError, exc.TimeoutError) as error:
            if not is_outage(error):
                raise
            if getattr(cause_of(error), "sqlstate", None) in _STORAGE_ERRORS:
                self._storage_failed_at = time.monotonic()
            raise unavailable(error) from error

    def _begin(self, begin: str, settings: dict[str, str], queued: bool) -> tuple[Connection, Tx]:
        # After a restart every pooled connection is dead; each failure here discards one.
        for attempts_left in range(self._size, -1, -1):
            connection = self._engine.connect()
            try:
                tx = Tx(connection, bool(self._distributed))
                self._open_watched(tx.plain, begin, settings, queued)
            except psycopg.Error:
                connection.invalidate()
                connection.close()
                if not attempts_left:
                    raise
            else:
                return connection, tx
        raise AssertionError("unreachable")

    def _open_watched(
        self, plain: PlainSql, begin: str, settings: dict[str, str], queued: bool
    ) -> None:
        self._in_use[plain] = time.monotonic()
        try:
            _open(plain, begin, self._settings | settings, queued)
        except BaseException:
            del self._in_use[plain]
            raise


def _open(plain: PlainSql, begin: str, settings: dict[str, str], queued: bool) -> None:
    if plain.distributed:
        # Citus repeats to its workers the whole text in which it finds a SET. It also needs the
        # plans that `_BY_KEY` rules out.
        plain.command(begin)
        for name in settings.keys() - _BY_KEY.keys():
            plain.command(f"SET LOCAL {name} = '{settings[name]}'")
    elif queued and not _has_news(plain.connection):
        plain.queue(begin)
        plain.queue(_set_all(tuple(settings.items())))
    else:
        plain.command(begin + "".join(f"; SET LOCAL {k} = '{v}'" for k, v in settings.items()))


def _has_news(connection: psycopg.Connection[Any]) -> bool:
    """An idle connection has something to read only when the server has closed it."""
    watch = select.poll()
    watch.register(connection.fileno(), select.POLLIN)
    return bool(watch.poll(0))


@cache
def _set_all(settings: tuple[tuple[str, str], ...]) -> str:
    """One statement that returns no row, since `set_config` is never null."""
    calls = (f"set_config('{name}', '{value}', true)" for name, value in settings)
    return f"SELECT WHERE {' || '.join(calls)} IS NULL"


def cause_of(error: Exception) -> object:
    """The driver's own error, which SQLAlchemy may have wrapped."""
    return getattr(error, "orig", error)


def is_outage(error: Exception) -> bool:
    """Whether the statement was not to blame. PostgreSQL also ends a connection whose process was
    paused in a transaction, with an error that the driver calls internal."""
    cause = cause_of(error)
    ended = isinstance(cause, psycopg.Error) and cause.diag.severity_nonlocalized == "FATAL"
    return ended or isinstance(cause, psycopg.OperationalError | exc.TimeoutError)


def reason_of(error: Exception) -> str:
    """The driver's own first line, without the statement that SQLAlchemy adds to it."""
    return str(cause_of(error)).strip().partition("\n")[0]


def unavailable(error: Exception) -> Unavailable:
    return Unavailable(f"the database did not answer: {reason_of(error)}")
