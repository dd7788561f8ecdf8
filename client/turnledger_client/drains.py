"""Puts a time limit on draining: reading a stream to its end after the app has left it.

Providers send usage last, so a stream that is closed early would have to be estimated.
"""

import queue
import threading
import time
from collections.abc import Callable


class Drain:
    """One stream, from its first byte until its turn is settled."""

    def __init__(self, drains: Drains, owner: object, cut: Callable[[], None]) -> None:
        self.owner, self.cut, self.settled = owner, cut, threading.Event()
        self.deadline: float | None = None
        self._drains = drains
        drains.live.add(self)

    def abandon(self) -> None:
        """Start the time limit. It takes no lock, since the garbage collector may call it."""
        if self.deadline is None and not self.settled.is_set():
            self.deadline = time.monotonic() + self._drains.seconds
            self._drains.abandoned.put(self)

    def done(self) -> None:
        self._drains.live.discard(self)
        self.settled.set()

    def wait(self) -> None:
        """Wait until the stream has given its usage, and cut it off at its deadline."""
        if not self.settled.wait(max((self.deadline or 0) - time.monotonic(), 0)):
            self.cut()


class Drains:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.live: set[Drain] = set()
        self.abandoned: queue.SimpleQueue[Drain | None] = queue.SimpleQueue()

    def start(self) -> None:
        threading.Thread(target=self._watch, name="turnledger-drains", daemon=True).start()

    def stop(self) -> None:
        self.abandoned.put(None)

    def finish(self, http_client: object = None) -> None:
        """Wait for every open stream, or for those on the connections of one HTTP client."""
        drains = [
            each
            for each in self.live.copy()
            if http_client is None or getattr(each.owner, "inner", None) is http_client
        ]
        for drain in drains:
            drain.abandon()
        for drain in drains:
            drain.wait()

    def _watch(self) -> None:
        # All have the same limit, so the queue is in order of deadline.
        while drain := self.abandoned.get():
            drain.wait()
            del drain
