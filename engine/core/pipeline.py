"""Several statements in one round trip, through libpq's pipeline mode.

psycopg's own pipeline writes to the socket for each statement, and took a third of the debit's
time in Python. This one uses its lower level and its adapters, and writes once.
"""

import itertools
import re
import select
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import psycopg
from psycopg import pq
from psycopg.adapt import PyFormat, Transformer

type Params = Sequence[Any] | Mapping[str, Any] | None
type _Statement = tuple[bytes, tuple[int, ...] | None]

_PLACEHOLDER = re.compile(r"%(?:%|s|\((\w+)\)s)")


@lru_cache(maxsize=256)
def _numbered(sql: str) -> tuple[bytes, tuple[str | int, ...]]:
    """The text with `$1` for psycopg's placeholders, and the name or position that each takes."""
    numbers: dict[str | int, int] = {}

    def number(found: re.Match[str]) -> str:
        if found[0] == "%%":
            return "%"
        return f"${numbers.setdefault(found[1] or len(numbers), len(numbers) + 1)}"

    return _PLACEHOLDER.sub(number, sql).encode(), tuple(numbers)


class Pipeline:
    """It lasts as long as its connection. With `prepare`, each statement is planned only once."""

    def __init__(self, connection: psycopg.Connection[Any], *, prepare: bool = False) -> None:
        self.connection, self._libpq, self._prepare = connection, connection.pgconn, prepare
        self._adapter = Transformer(connection)
        self._prepared: dict[_Statement, bytes] = {}
        self._names = (b"hot_%d" % n for n in itertools.count())

    def run(self, statements: Sequence[tuple[str, Params]]) -> list[list[Any]]:
        """The rows of each. If one fails, PostgreSQL skips the rest, and its error is raised."""
        self._libpq.enter_pipeline_mode()
        # For each result to come: the statement that it prepares, or None if it is one's rows.
        expected: list[_Statement | None] = []
        for sql, params in statements:
            self._send(sql, params, expected)
        self._libpq.pipeline_sync()

        rows, failure = [], None
        for prepares, result in zip(expected, self._results(), strict=True):
            if result.status not in (pq.ExecStatus.TUPLES_OK, pq.ExecStatus.COMMAND_OK):
                failure = failure or result
                if prepares:
                    del self._prepared[prepares]
            elif not prepares:
                rows.append(self._rows(result))
        if failure:
            raise psycopg.errors.error_from_result(failure)
        return rows

    def _send(self, sql: str, params: Any, expected: list[_Statement | None]) -> None:
        libpq, adapter = self._libpq, self._adapter
        text, places = _numbered(sql)
        values = adapter.dump_sequence([params[p] for p in places], [PyFormat.AUTO] * len(places))
        # A COMMIT has no plan to keep.
        if not self._prepare or sql == "COMMIT":
            libpq.send_query_params(text, values, adapter.types, adapter.formats)
        else:
            if (statement := (text, adapter.types)) not in self._prepared:
                self._prepared[statement] = next(self._names)
                libpq.send_prepare(self._prepared[statement], text, adapter.types)
                expected.append(statement)
            libpq.send_query_prepared(self._prepared[statement], values, adapter.formats)
        expected.append(None)

    def _results(self) -> list[pq.abc.PGresult]:
        libpq, watch = self._libpq, select.poll()
        results: list[pq.abc.PGresult] = []
        while True:
            while (unsent := libpq.flush()) or libpq.is_busy():
                watch.register(libpq.socket, select.POLLIN | (select.POLLOUT if unsent else 0))
                watch.poll()
                libpq.consume_input()
            if libpq.status != pq.ConnStatus.OK:
                raise psycopg.OperationalError(libpq.get_error_message())
            if (result := libpq.get_result()) is None:
                continue
            if result.status == pq.ExecStatus.PIPELINE_SYNC:
                libpq.exit_pipeline_mode()
                return results
            results.append(result)

    def _rows(self, result: pq.abc.PGresult) -> list[Any]:
        if not result.ntuples:
            return []
        self._adapter.set_pgresult(result)
        return self._adapter.load_rows(0, result.ntuples, tuple)
