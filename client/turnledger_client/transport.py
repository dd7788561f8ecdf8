"""JSON over kept-alive connections to one server."""

import contextlib
import functools
import http.client
import json
import random
import ssl
import time
from collections import deque
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

from turnledger_client.errors import Unavailable

Json = dict[str, Any]

_MAX_IDLE_SECONDS = 20
_MAX_RETRY_AFTER_SECONDS = 3600
_tls = functools.cache(ssl.create_default_context)


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def without_none(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def backoff_seconds(failures: int, retry_after: float = 0) -> float:
    """Jittered, so that apps do not all return at once after an outage."""
    return max(retry_after, min(0.25 * 2.0 ** min(failures, 10), 30) * random.uniform(0.5, 1))


def normal_url(url: str) -> str:
    """Give each server one spelling, since the spool's folder is named after the URL."""
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
        raise ValueError("the server's URL must look like https://billing.example.com")
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return f"{parts.scheme}://{host}:{port}{parts.path.rstrip('/')}"


def _retry_after(header: str | None) -> float:
    if not header:
        return 0
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(header).timestamp() - time.time()
        except ValueError:
            return 0
    return min(seconds, _MAX_RETRY_AFTER_SECONDS) if seconds > 0 else 0


class Transport:
    def __init__(self, url: str, api_key: str, timeout_seconds: float, retries: int) -> None:
        self._url, self._parts = url, urlsplit(url)
        self._timeout_seconds, self._retries = timeout_seconds, retries
        self._headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
        self._idle: deque[tuple[http.client.HTTPConnection, float]] = deque()

    def post(self, path: str, body: bytes) -> tuple[int, Json]:
        """Try once. Raises `Unavailable` for any failure that a retry might cure."""
        reply, content = self._exchange(path, body)
        if reply.status >= 500 or reply.status in (408, 429):
            wait = _retry_after(reply.getheader("Retry-After"))
            raise Unavailable(f"{self._url} answered {reply.status}", wait)
        try:
            document = json.loads(content)
        except ValueError:
            document = None
        if not isinstance(document, dict):
            document = {"detail": f"{self._url} answered {reply.status}, and not as turnledger"}
        return reply.status, document

    def post_with_retries(self, path: str, body: bytes) -> tuple[int, Json]:
        """Every try sends the same bytes, which the server treats as one request."""
        failures, maybe_received = 0, False
        while True:
            try:
                return self.post(path, body)
            except Unavailable as error:
                error.maybe_received = maybe_received = maybe_received or error.maybe_received
                if failures >= self._retries or error.retry_after > self._timeout_seconds:
                    raise
                time.sleep(backoff_seconds(failures, error.retry_after))
                failures += 1

    def close(self) -> None:
        while connection := self._take_idle():
            connection.close()

    def _exchange(self, path: str, body: bytes) -> tuple[http.client.HTTPResponse, bytes]:
        sent = False
        try:
            if connection := self._take_idle():
                sent = True
                # The server may have closed an idle connection. A new one is tried below.
                with contextlib.suppress(ConnectionError, ssl.SSLError):
                    return self._round_trip(connection, path, body)
            connection = self._connect()
            sent = True
            return self._round_trip(connection, path, body)
        except (OSError, http.client.HTTPException) as error:
            raise Unavailable(f"no answer from {self._url}: {error!r}", 0, sent) from error

    def _round_trip(
        self, connection: http.client.HTTPConnection, path: str, body: bytes
    ) -> tuple[http.client.HTTPResponse, bytes]:
        try:
            connection.request("POST", self._parts.path + path, body, self._headers)
            reply = connection.getresponse()
            content = reply.read()
        except BaseException:
            connection.close()
            raise
        if not reply.will_close:
            self._idle.append((connection, time.monotonic()))
        return reply, content

    def _take_idle(self) -> http.client.HTTPConnection | None:
        with contextlib.suppress(IndexError):
            while True:
                connection, since = self._idle.pop()
                # A firewall may drop an idle connection without a word, which costs a timeout.
                if time.monotonic() - since < _MAX_IDLE_SECONDS:
                    return connection
                connection.close()
        return None

    def _connect(self) -> http.client.HTTPConnection:
        address, timeout = self._parts.netloc, self._timeout_seconds
        connection = (
            http.client.HTTPSConnection(address, timeout=timeout, context=_tls())
            if self._parts.scheme == "https"
            else http.client.HTTPConnection(address, timeout=timeout)
        )
        connection.connect()
        return connection
