"""Where each request enters a web process. Ingest is answered here, on the event loop, and all
else is passed to Flask."""

from typing import Any

import msgspec
from granian.rsgi import RSGIProtocolClosed, RSGIReadError, Scope

from engine.errors import Problem
from portal import metrics
from portal.accounts.keys import Key
from portal.api import ingest, problems
from portal.app import create_app
from portal.runtime import Runtime
from portal.server import bodies, logs
from portal.server.key_checks import KeyChecks
from portal.server.wsgi import WsgiThreads, environ_of


class Dispatcher:
    """An RSGI application, which is Granian's own interface."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._flask = WsgiThreads(create_app(runtime))
        self._ingest = ingest.Ingest(runtime)
        self._keys = KeyChecks(runtime.keys, runtime.portal)
        self._bodies = bodies.Bodies()

    def __rsgi_del__(self) -> None:
        self._ingest.close()
        self._runtime.close()

    async def __rsgi__(self, scope: Scope, protocol: Any) -> None:
        path = scope.path
        if path == "/livez":
            # It needs no thread, so a database that hangs does not get the process restarted.
            protocol.write_str(200, [("content-type", "text/plain")], "alive\n")
            return
        request_id = logs.new_request_id(scope.headers.get("x-request-id"))
        route, size = ingest.ROUTES.get(path), bodies.declared_size(scope)
        sender, held = "", 0
        try:
            key = await self._key(scope, protocol, route) if path.startswith("/v1/") else None
            sender = key.id if key else ""
            body = await self._bodies.read(protocol, size, sender)
            held = self._bodies.hold(sender, body)
            if route is None or key is None:
                await self._flask.answer(environ_of(scope, body), protocol, request_id)
                return
            status, payload = await self._ingest.answer(path, route, key, body)
        except Problem as problem:
            browser = "text/html" in (scope.headers.get("accept") or "")
            if browser and isinstance(problem, problems.TooLarge):
                # A browser gets a page. Flask refuses by the length alone, and reads nothing.
                too_long = {"CONTENT_LENGTH": str(problems.MAX_BODY_BYTES + 1)}
                await self._flask.answer(environ_of(scope, b"") | too_long, protocol, request_id)
                return
            document = problems.of(problem)
            status, payload = document.status, msgspec.json.encode(document)
            metrics.count_items(path if route else "other", status, 1)
        except RSGIReadError, RSGIProtocolClosed:
            return
        finally:
            self._bodies.free(sender, held)
        if status >= 500:
            logs.request_failed(request_id, path if route else "other", status)
        reply = [
            ("content-type", "application/json" if status < 400 else problems.CONTENT_TYPE),
            ("x-request-id", request_id),
        ]
        if status > 400:
            reply += problems.headers(status).items()
        protocol.write_bytes(status, reply, payload)

    async def _key(self, scope: Scope, protocol: Any, route: ingest.Route | None) -> Key:
        """Flask checks the scopes of its own operations."""
        try:
            if route is not None and scope.method != "POST":
                raise problems.OnlyPost
            secret = problems.bearer(scope.headers.get("authorization") or "")
            return problems.authorise(await self._keys.find(secret), "ingest" if route else None)
        except Problem:
            await bodies.discard(protocol.reader())
            raise
