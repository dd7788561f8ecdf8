"""Relays a provider's stream to the app.

A thread or task reads each stream from its first item, whatever the app does. So a break, a
cancellation or a forgotten reference cannot lose the usage; it only starts the time limit.
"""

import asyncio
import contextlib
import contextvars
import queue
import threading
import weakref
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

from turnledger_client.drains import Drain
from turnledger_client.turn import Turn

CUT_OFF_TAG = "turnledger:cut-off"

# An event loop holds its tasks weakly.
_tasks: set[asyncio.Task[None]] = set()


class StreamReader:
    """Notes the usage in a stream as it passes. Each kind of stream has its subclass.

    A subclass sets `ended` once no more usage can come, so that the turn is billed before the app
    sees the last item. Otherwise the turn is billed when the stream stops.
    """

    def __init__(self, turn: Turn) -> None:
        self.turn, self.ended = turn, False

    def feed(self, item: Any) -> Any:
        """Read one item. Returns what the app should get for it, or None for nothing."""
        return item

    def rest(self) -> Any:
        """Anything that was held back, once the stream has ended."""
        return None

    def conclude(self, complete: bool) -> None:
        """Called just before the turn is billed. `complete` is False if the stream broke off."""
        if not complete and self.turn.so_far.measured:
            self.turn.so_far.raise_output_to_text()
            self.turn.tag(CUT_OFF_TAG)


@dataclass(frozen=True, slots=True)
class _End:
    error: Exception | None = None


def _drain_timeout() -> Exception:
    return TimeoutError("the stream was closed, and did not end within drain_seconds")


class _Relay:
    def __init__(self, reader: StreamReader, owner: object) -> None:
        self.reader, self.turn = reader, reader.turn
        self.drain = Drain(self.turn.runtime.drains, owner, self.cut)
        self.stopped = self.has_begun = self._concluded = False

    def cut(self) -> None:
        """The time limit has passed: bill what is known."""
        self.stopped = True
        self._conclude(_drain_timeout())
        self.turn.finish_later()
        self.drain.done()

    def _conclude(self, error: Exception | None) -> None:
        if not self._concluded:
            self._concluded = True
            self.reader.conclude(error is None)
            # Some frameworks send the request only when the first item is asked for.
            if not self.has_begun:
                self.turn.note_error(error)


class _ThreadRelay(_Relay):
    def start(self, source: Iterable[Any], close: Callable[[], object] | None) -> None:
        self.items: queue.SimpleQueue[Any] = queue.SimpleQueue()
        run, arguments = contextvars.copy_context().run, (self._read, source, close)
        threading.Thread(target=run, args=arguments, name="turnledger-stream", daemon=True).start()

    def _read(self, source: Iterable[Any], close: Callable[[], object] | None) -> None:
        error: Exception | None = None
        try:
            for item in source:
                if self.stopped:
                    raise _drain_timeout()
                self.has_begun, passed = True, self.reader.feed(item)
                if self.reader.ended:
                    self._bill(None)
                self.items.put(passed)
            self.items.put(self.reader.rest())
        except Exception as failure:
            error = failure
        finally:
            try:
                self._bill(error)
            finally:
                self.items.put(_End(error))
                if close is not None:
                    close()

    def _bill(self, error: Exception | None) -> None:
        self._conclude(error)
        self.turn.finish()
        self.drain.done()


class _DrainingTask(asyncio.Task[None]):
    drain: Drain

    def cancel(self, msg: Any = None) -> bool:
        # Only a shutdown, such as that of asyncio.run(), cancels while the loop is not running.
        # It then waits for the task, which gives the stream its time to end.
        if self.get_loop().is_running():
            return super().cancel(msg)
        self.drain.abandon()
        return False


class _TaskRelay(_Relay):
    def start(
        self, source: AsyncIterable[Any], close: Callable[[], Awaitable[object]] | None
    ) -> None:
        self.items: asyncio.Queue[Any] = asyncio.Queue()
        self.task = _DrainingTask(self._read(source, close), name="turnledger-stream")
        self.task.drain = self.drain
        _tasks.add(self.task)
        self.task.add_done_callback(_tasks.discard)

    def cut(self) -> None:
        super().cut()
        with contextlib.suppress(RuntimeError):  # The loop is already closed.
            self.task.get_loop().call_soon_threadsafe(self.task.cancel)

    async def _read(
        self, source: AsyncIterable[Any], close: Callable[[], Awaitable[object]] | None
    ) -> None:
        error: Exception | None = _drain_timeout()
        try:
            async for item in source:
                self.has_begun, passed = True, self.reader.feed(item)
                if self.reader.ended:
                    await self._bill(None)
                self.items.put_nowait(passed)
            self.items.put_nowait(self.reader.rest())
            error = None
        except Exception as failure:
            error = failure
        finally:
            try:
                await self._bill(error)
            finally:
                self.items.put_nowait(_End(error))
                if close is not None:
                    await close()

    async def _bill(self, error: Exception | None) -> None:
        self._conclude(error)
        await self.turn.afinish()
        self.drain.done()


class SyncStream:
    """The app's end of a relayed stream. `close_source` runs once the source has been read."""

    def __init__(
        self,
        source: Iterable[Any],
        reader: StreamReader,
        close_source: Callable[[], object] | None = None,
        owner: object = None,
    ) -> None:
        self._relay, self._closed = _ThreadRelay(reader, owner), False
        self._relay.start(source, close_source)
        weakref.finalize(self, self._relay.drain.abandon)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        while not self._closed:
            if isinstance(item := self._relay.items.get(), _End):
                self._closed = True
                if item.error is not None:
                    raise item.error
            elif item is not None:
                return item
        raise StopIteration

    def close(self) -> None:
        self._closed = True
        self._relay.drain.abandon()
        # Another thread may be waiting for the next item.
        self._relay.items.put(_End())


class AsyncStream:
    """`SyncStream` for an async source."""

    def __init__(
        self,
        source: AsyncIterable[Any],
        reader: StreamReader,
        close_source: Callable[[], Awaitable[object]] | None = None,
        owner: object = None,
    ) -> None:
        self._relay, self._closed = _TaskRelay(reader, owner), False
        self._relay.start(source, close_source)
        weakref.finalize(self, self._relay.drain.abandon)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        while not self._closed:
            if isinstance(item := await self._relay.items.get(), _End):
                self._closed = True
                if item.error is not None:
                    raise item.error
            elif item is not None:
                return item
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self._closed = True
        self._relay.drain.abandon()
        self._relay.items.put_nowait(_End())

    async def wait_until_billed(self) -> None:
        """After `aclose`, this takes no longer than the time limit for draining."""
        await asyncio.wait([self._relay.task])
