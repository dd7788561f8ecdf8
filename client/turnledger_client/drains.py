"""Puts a time limit on streams that are still being read after the app has left them."""

import queue
import threading
import time
from collections.abc import Callable


class Drain:
    """One stream, from its first byte until its turn is settled."""

    def __init__(self, drains: "Drains", owner: object, cut: Callable[[], None]) -> None:
        self.owner, self.cut, self.settled = owner, cut, threading.Event()
        self.deadline: float | None = None
        self._drains = drains
        drains.live.add(self)

    def abandon(self) -> None:
        """Takes no lock, since the garbage collector may call it at any point."""
        if self.deadline is None and not self.settled.is_set():
            self.deadline = time.monotonic() + self._drains.seconds
            self._drains.abandoned.put(self)

    def done(self) -> None:
        self._drains.live.discard(self)
        self.settled.set()

    def wait(self) -> None:
        """Until the stream has given its usage, or is cut off at its deadline."""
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

    def finish(self, owner: object = None) -> None:
        """Wait for every open stream, or for those on one HTTP client."""
        drains = [each for each in self.live.copy() if owner is None or each.owner is owner]
        for drain in drains:
            drain.abandon()
        for drain in drains:
            drain.wait()

    def _watch(self) -> None:
        # All have the same limit, so the queue is in order of deadline.
        while drain := self.abandoned.get():
            drain.wait()
            del drain
