"""Only a few of one caller's requests about one tenant are worked on at a time. The rest wait on
the event loop, where they take no thread and no database connection from anyone else."""

import asyncio
import re
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from wsgiref.types import WSGIEnvironment

from engine.errors import Unavailable

MAX_QUEUED = 200

_TENANT = re.compile(r"(/t/[^/]*|/v1/tenants/[^/]*)?")


class Lanes:
    def __init__(self, width: int) -> None:
        self._places: dict[object, asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, width)
        )
        self._requests: Counter[object] = Counter()

    @asynccontextmanager
    async def place(self, environ: WSGIEnvironment) -> AsyncIterator[Callable[[], object]]:
        """Yields a function with which any thread may give the place up early."""
        # Callers who show neither a key nor a cookie cannot be told apart, so each goes alone.
        caller = environ.get("HTTP_AUTHORIZATION") or environ.get("HTTP_COOKIE") or object()
        lane = caller, _TENANT.findall(environ["PATH_INFO"])[0]
        if self._requests[lane] >= MAX_QUEUED:
            raise Unavailable("too many of your requests are waiting")
        held: list[asyncio.Semaphore] = []

        def leave() -> None:
            if held:
                held.pop().release()

        self._requests[lane] += 1
        try:
            await self._places[lane].acquire()
            held.append(self._places[lane])
            loop = asyncio.get_running_loop()
            yield lambda: loop.call_soon_threadsafe(leave)
        finally:
            leave()
            self._requests[lane] -= 1
            if not self._requests[lane]:
                del self._requests[lane], self._places[lane]
