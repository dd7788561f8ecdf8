"""The stand-in's objects, in one PostgreSQL table, so that they outlive a restart."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.types.json import Jsonb

type Object = dict[str, Any]


class Refusal(Exception):
    """An error in Stripe's shape."""

    def __init__(self, message: str, status: int = 400, **fields: Any) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"error": {"type": "invalid_request_error", "message": message, **fields}}


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def now() -> int:
    return int(time.time())


class Objects:
    """One transaction's view. `events` are the ids of those that it emitted."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self.connection = connection
        self.events: list[str] = []

    def find(self, kind: str, object_id: str) -> Object | None:
        row = self.connection.execute(
            "SELECT body FROM sandbox_objects WHERE id = %s AND kind = %s",
            [object_id.replace("\0", ""), kind],
        ).fetchone()
        return row[0] if row else None

    def get(self, kind: str, object_id: str) -> Object:
        found = self.find(kind, object_id)
        if found is None:
            raise Refusal(f"No such {kind}: '{object_id}'", 404, code="resource_missing")
        return found

    def put(self, item: Object) -> Object:
        self.connection.execute(
            """INSERT INTO sandbox_objects (id, kind, body) VALUES (%s, %s, %s)
               ON CONFLICT (id) DO UPDATE SET body = excluded.body""",
            [item["id"], item["object"], Jsonb(item)],
        )
        return item

    def delete(self, kind: str, object_id: str | None = None) -> None:
        """One object, or all of a kind."""
        which = "id = %(id)s" if object_id else "true"
        self.connection.execute(
            f"DELETE FROM sandbox_objects WHERE kind = %(kind)s AND {which}",
            {"kind": kind, "id": object_id},
        )

    def list(
        self,
        kind: str,
        having: Object | None = None,
        *,
        after: str | None = None,
        since: int = 0,
        types: list[str] | None = None,
        limit: int | None = None,
    ) -> list[Object]:
        """Newest first."""
        where = ["kind = %(kind)s", "coalesce((body ->> 'created')::bigint, 0) >= %(since)s"]
        if having:
            where.append("body @> %(having)s AND kind <> 'event' AND kind <> 'idempotency_key'")
        if after:
            where.append("n < (SELECT n FROM sandbox_objects WHERE id = %(after)s)")
        if types:
            where.append("body ->> 'type' = ANY (%(types)s)")
        params = {"kind": kind, "since": since, "after": after, "types": types, "limit": limit}
        rows = self.connection.execute(
            f"""SELECT body FROM sandbox_objects WHERE {" AND ".join(where)}
                ORDER BY n {"+ 0" if having else ""} DESC LIMIT %(limit)s""".encode(),
            params | {"having": Jsonb(having)},
        )
        return [body for (body,) in rows]


class Store:
    """Requests take turns, also across processes, as they appear to at Stripe."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._turn = threading.Lock()
        self._connection: psycopg.Connection[Any] | None = None

    @contextmanager
    def open(self) -> Iterator[Objects]:
        with self._turn:
            if self._connection is None or self._connection.closed:
                self._connection = psycopg.connect(
                    self._url, autocommit=True, prepare_threshold=None, connect_timeout=3
                )
            with self._connection.transaction():
                self._connection.execute(
                    """SET LOCAL enable_seqscan = off; SET LOCAL jit = off;
                       SELECT pg_advisory_xact_lock(hashtext('stripe stand-in'))"""
                )
                yield Objects(self._connection)

    def close(self) -> None:
        with self._turn:
            if self._connection is not None:
                self._connection.close()
