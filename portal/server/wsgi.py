"""Running Flask on threads, behind the event loop.

The body is read before a thread is taken, and a download is pulled a chunk at a time, so a slow
client never occupies one. The adapters that exist are for ASGI, and keep a thread for both.
"""

import asyncio
import io
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any
from wsgiref.types import WSGIApplication, WSGIEnvironment

from granian.rsgi import RSGIProtocolError, Scope
from werkzeug import Response

from engine.core import waiting
from engine.errors import Unavailable
from portal.server import logs
from portal.server.lanes import Lanes

MAX_WORKING = 12
MAX_WORKING_PER_CALLER = 2
MAX_WAITING_ASIDE = 32
MAX_QUEUED = 500
WRITE_SECONDS = 30
_WRITE_BYTES = 64 * 1024


class WsgiThreads:
    def __init__(self, app: WSGIApplication) -> None:
        self._app = app
        self._threads = ThreadPoolExecutor(MAX_WORKING + MAX_WAITING_ASIDE, "page")
        self._download_threads = ThreadPoolExecutor(2, "download")
        self._working = threading.Semaphore(MAX_WORKING)
        self._aside = threading.Semaphore(MAX_WAITING_ASIDE)
        self._lanes, self._download_lanes = Lanes(MAX_WORKING_PER_CALLER), Lanes(1)
        self._queued = 0

    async def answer(self, environ: WSGIEnvironment, protocol: Any, request_id: str) -> None:
        if self._queued >= MAX_QUEUED:
            raise Unavailable("too many requests are waiting")
        self._queued += 1
        try:
            async with self._lanes.place(environ) as leave_lane:
                response, body = await asyncio.get_running_loop().run_in_executor(
                    self._threads, self._call, environ, request_id, leave_lane
                )
        finally:
            self._queued -= 1
        headers = [*response.headers.items(), ("x-request-id", request_id)]
        if body is not None:
            protocol.write_bytes(response.status_code, headers, body)
            return
        with closing(response):
            await self._stream(environ, response, protocol.writer(response.status_code, headers))

    def _call(
        self, environ: WSGIEnvironment, request_id: str, leave_lane: Callable[[], object]
    ) -> tuple[Response, bytes | None]:
        """The response and its body, or no body if it is a download of unknown length."""
        logs.request_id.set(request_id)
        waiting.hook.set(partial(self._step_aside, leave_lane))
        with self._working:
            response = Response.from_app(self._app, environ)
            if "content-length" not in response.headers and environ["REQUEST_METHOD"] != "HEAD":
                return response, None
            with closing(response):
                return response, response.get_data()

    @contextmanager
    def _step_aside(self, leave_lane: Callable[[], object]) -> Iterator[None]:
        """While one request waits for Stripe, another may work in its place."""
        if not self._aside.acquire(blocking=False):
            raise Unavailable("too many requests are waiting for Stripe")
        leave_lane()
        self._working.release()
        try:
            yield
        finally:
            self._working.acquire()
            self._aside.release()

    async def _stream(self, environ: WSGIEnvironment, response: Response, writer: Any) -> None:
        run, chunks = asyncio.get_running_loop().run_in_executor, response.iter_encoded()

        async def pull() -> bytes | None:
            async with self._download_lanes.place(environ):
                return await run(self._download_threads, next, chunks, None)

        try:
            while (chunk := await pull()) is not None:
                # In small pieces, so that the deadline stops a stalled reader and not a slow one.
                for start in range(0, len(chunk), _WRITE_BYTES):
                    async with asyncio.timeout(WRITE_SECONDS):
                        await writer.write_bytes(chunk[start : start + _WRITE_BYTES])
        except Exception as error:
            # A download that breaks off must not look complete.
            with suppress(RSGIProtocolError):
                writer.abort()
            if not isinstance(error, TimeoutError):
                raise


def environ_of(scope: Scope, body: bytes) -> WSGIEnvironment:
    host, _, port = scope.server.rpartition(":")
    environ: WSGIEnvironment = {}
    for name, value in scope.headers.items():
        # With an underscore, a client's header would pass for the proxy's.
        if "_" not in name and name not in ("transfer-encoding", "content-length"):
            key = name.upper().replace("-", "_")
            key = key if key == "CONTENT_TYPE" else f"HTTP_{key}"
            environ[key] = f"{environ[key]},{value}" if key in environ else value
    return environ | {
        "REQUEST_METHOD": scope.method,
        "SCRIPT_NAME": "",
        # Granian has decoded the path. WSGI wants its bytes, spelt as Latin-1.
        "PATH_INFO": scope.path.encode().decode("latin-1"),
        "QUERY_STRING": scope.query_string.encode().decode("latin-1"),
        "CONTENT_LENGTH": str(len(body)),
        "SERVER_NAME": host,
        "SERVER_PORT": port,
        "SERVER_PROTOCOL": f"HTTP/{scope.http_version}",
        "REMOTE_ADDR": scope.client.rpartition(":")[0].strip("[]"),
        "wsgi.version": (1, 0),
        "wsgi.url_scheme": scope.scheme,
        "wsgi.input": io.BytesIO(body),
        "wsgi.errors": sys.stderr,
        "wsgi.multithread": True,
        "wsgi.multiprocess": True,
        "wsgi.run_once": False,
    }
