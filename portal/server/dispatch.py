"""What each web process serves, over Granian's RSGI: ingest itself, and the rest through Flask.

Bodies are read here, within their limits, and downloads are pulled a chunk at a time, so a slow
client never occupies one of Flask's threads.
"""

import asyncio
import io
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from granian.rsgi import RSGIProtocolClosed, RSGIProtocolError, RSGIReadError, Scope

from engine.errors import Invalid, Problem, Unavailable
from portal.api import ingest, problems
from portal.app import create_app
from portal.runtime import Runtime
from portal.server import logs

PAGE_THREADS = 12
MAX_PAGES_WAITING = 500
MAX_BYTES_IN_FLIGHT = 64 * 1024 * 1024
_SMALL_BODY = 16 * 1024
_READ_SECONDS = 30
_DISCARD_SECONDS = 0.5

Headers = list[tuple[str, str]]


class Front:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._flask = create_app(runtime)
        self._threads = ThreadPoolExecutor(PAGE_THREADS, "page")
        self._ingest = ingest.Ingest(runtime)
        self._bytes_in_flight = self._pages_waiting = 0

    def __rsgi_del__(self) -> None:
        self._ingest.close()
        self._runtime.close()

    async def __rsgi__(self, scope: Scope, protocol: Any) -> None:
        headers, path = scope.headers, scope.path
        request_id = logs.new_request_id(headers.get("x-request-id"))
        route = ingest.ROUTES.get(path)
        declared = headers.get("content-length")
        size = int(declared or (problems.MAX_BODY_BYTES if "transfer-encoding" in headers else 0))
        # A length that is only claimed must not use up the allowance of those that will be read.
        counted = size if size <= problems.MAX_BODY_BYTES else 0
        self._bytes_in_flight += counted
        try:
            if size > problems.MAX_BODY_BYTES:
                too_large = await _refuse_unread(protocol.reader(), problems.TooLarge())
                if "text/html" not in headers.get("accept", ""):
                    raise too_large
                # A browser gets a page. Flask refuses by the declared length, and reads nothing.
                environ = _environ(scope, b"") | {"CONTENT_LENGTH": str(size)}
                await self._through_flask(environ, protocol, request_id)
                return
            # Small requests are let in even when large ones have used up the allowance.
            if size > _SMALL_BODY and self._bytes_in_flight > MAX_BYTES_IN_FLIGHT:
                raise await _refuse_unread(
                    protocol.reader(), Unavailable("too many large requests at once")
                )
            body = (
                b""
                if not size
                else await (protocol.read() if size <= _SMALL_BODY else _read(protocol.reader()))
            )
            if route is None:
                await self._through_flask(_environ(scope, body), protocol, request_id)
                return
            if scope.method != "POST":
                raise problems.OnlyPost
            status, payload = await self._ingest.answer(
                path, route, headers.get("authorization"), body
            )
        except Problem as problem:
            status, payload = self._ingest.refuse(path if route else "other", problem)
        except (RSGIReadError, RSGIProtocolClosed):
            return
        finally:
            self._bytes_in_flight -= counted
        if status >= 500:
            logs.request_failed(request_id, path if route else "other", status)
        reply = [
            ("content-type", "application/json" if status < 400 else problems.CONTENT_TYPE),
            ("x-request-id", request_id),
        ]
        if status > 400:
            reply += problems.headers(status).items()
        protocol.write_bytes(status, reply, payload)

    async def _through_flask(self, environ: dict[str, Any], protocol: Any, request_id: str) -> None:
        if self._pages_waiting >= MAX_PAGES_WAITING:
            raise Unavailable("too many requests are waiting")
        run = asyncio.get_running_loop().run_in_executor
        self._pages_waiting += 1
        try:
            status, headers, reply = await run(self._threads, self._call_flask, environ, request_id)
        finally:
            self._pages_waiting -= 1
        if isinstance(reply, bytes):
            protocol.write_bytes(status, headers, reply)
            return
        writer = protocol.writer(status, headers)
        try:
            while (chunk := await run(self._threads, next, reply, None)) is not None:
                await writer.write_bytes(chunk)
        except Exception:
            # A download that breaks off must not look complete.
            with suppress(RSGIProtocolError):
                writer.abort()
            raise

    def _call_flask(
        self, environ: dict[str, Any], request_id: str
    ) -> tuple[int, Headers, bytes | Iterator[bytes]]:
        logs.request_id.set(request_id)
        response = self._flask.response_class.from_app(self._flask, environ)
        headers = [*response.headers.items(), ("x-request-id", request_id)]
        if "content-length" not in response.headers and environ["REQUEST_METHOD"] != "HEAD":
            return response.status_code, headers, response.iter_encoded()
        with response:
            return response.status_code, headers, response.get_data()


async def _refuse_unread(reader: Any, problem: Problem) -> Problem:
    """Most clients send their whole body before they read, and would see only a reset."""
    with suppress(TimeoutError, RSGIReadError):
        async with asyncio.timeout(_DISCARD_SECONDS):
            while not (await reader.read())[1]:
                pass
    return problem


async def _read(reader: Any) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_READ_SECONDS):
            async for chunk in reader:
                body += chunk
                if len(body) > problems.MAX_BODY_BYTES:
                    raise await _refuse_unread(reader, problems.TooLarge())
    except TimeoutError:
        raise Invalid("the body did not arrive in time") from None
    return bytes(body)


def _environ(scope: Scope, body: bytes) -> dict[str, Any]:
    host, _, port = scope.server.rpartition(":")
    environ: dict[str, Any] = {}
    for name, value in scope.headers.items():
        # With an underscore, a client's header would pass for the proxy's.
        if "_" not in name and name != "transfer-encoding":
            key = name.upper().replace("-", "_")
            key = key if key == "CONTENT_TYPE" else f"HTTP_{key}"
            environ[key] = f"{environ[key]},{value}" if key in environ else value
    return environ | {
        "REQUEST_METHOD": scope.method,
        "SCRIPT_NAME": "",
        "PATH_INFO": unquote(scope.path, "latin-1"),
        "QUERY_STRING": scope.query_string,
        "CONTENT_LENGTH": str(len(body)),
        "SERVER_NAME": host,
        "SERVER_PORT": port,
        "SERVER_PROTOCOL": f"HTTP/{scope.http_version}",
        "REMOTE_ADDR": scope.client.rpartition(":")[0].strip("[]"),
        "wsgi.version": (1, 0),
        "wsgi.url_scheme": scope.scheme,
        "wsgi.input": io.BytesIO(body),
        "wsgi.errors": sys.stderr,
    }
