"""Relays a provider's stream to the app.

A thread or task reads each stream from its first byte, whatever the app does. So a break, a
cancellation or a forgotten reference cannot lose the usage; it only starts the time limit.
"""

import asyncio
import contextlib
import functools
import queue
import sys
import threading
import weakref
from collections.abc import AsyncIterator, Iterator
from typing import Any

from turnledger_client.drains import Drain, Drains
from turnledger_client.sdk.events import Events
from turnledger_client.turn import Turn

# Bytes for the app, then None at the end, or what broke the stream.
Item = bytes | Exception | None

# An event loop holds its tasks weakly.
_tasks: set["asyncio.Task[None]"] = set()


class _Relay:
    def __init__(
        self, response: Any, turn: Turn, hide_usage: bool, drains: Drains, http: object
    ) -> None:
        self.source, self.turn, self.events = response, turn, Events(turn, hide_usage)
        self.drain = Drain(drains, http, self.cut)
        self.stopped = False

    def cut(self) -> None:
        """The time limit has passed: bill what is known."""
        self.stopped = True
        self.events.conclude()
        self.turn.finish_later()
        self.drain.done()

    def response(self, body: type, base: str) -> Any:
        """The response that the SDK gets, of whichever httpx it uses."""
        source = self.source
        stream = _body_class(body, type(source).__module__.partition(".")[0], base)(self)
        weakref.finalize(stream, self.drain.abandon)
        stale = ("content-encoding", "content-length")
        return type(source)(
            source.status_code,
            headers=[pair for pair in source.headers.multi_items() if pair[0] not in stale],
            stream=stream,
            request=source.request,
            extensions=source.extensions,
            history=source.history,
        )


@functools.cache
def _body_class(body: type, module: str, base: str) -> type:
    return type(body.__name__, (body, getattr(sys.modules[module], base)), {})


def _checked(item: Item) -> bytes | None:
    if isinstance(item, Exception):
        raise item
    return item


def _cut_short() -> Exception:
    return TimeoutError("the stream was closed, and did not end within drain_seconds")


class ThreadRelay(_Relay):
    def start(self) -> Any:
        self.items: queue.SimpleQueue[Item] = queue.SimpleQueue()
        threading.Thread(target=self._read, name="turnledger-stream", daemon=True).start()
        return self.response(_Body, "SyncByteStream")

    def _read(self) -> None:
        end: Item = None
        try:
            for chunk in self.source.iter_bytes():
                if self.stopped:
                    raise _cut_short()
                passed = self.events.feed(chunk)
                # The app sees the end of the stream only after the turn is billed.
                if self.events.ended:
                    self._settle()
                self.items.put(passed)
            self.items.put(self.events.rest())
        except Exception as error:
            end = error
        finally:
            self._settle()
            self.items.put(end)
            self.source.close()

    def _settle(self) -> None:
        self.events.conclude()
        self.turn.finish()
        self.drain.done()


class _Body:
    def __init__(self, relay: ThreadRelay) -> None:
        self._relay = relay

    def __iter__(self) -> Iterator[bytes]:
        while (chunk := _checked(self._relay.items.get())) is not None:
            yield chunk

    def close(self) -> None:
        self._relay.drain.abandon()
        # Another thread may be waiting on the stream that this one closes.
        self._relay.items.put(None)


class _Reader(asyncio.Task[None]):
    drain: Drain

    def cancel(self, msg: Any = None) -> bool:
        # Only a shutdown, such as that of asyncio.run(), cancels while the loop stands still.
        # It then waits for the task, which gives the stream its time to end.
        if self.get_loop().is_running():
            return super().cancel(msg)
        self.drain.abandon()
        return False


class TaskRelay(_Relay):
    def start(self) -> Any:
        self.items: asyncio.Queue[Item] = asyncio.Queue()
        self._task = _Reader(self._read(), name="turnledger-stream")
        self._task.drain = self.drain
        _tasks.add(self._task)
        self._task.add_done_callback(_tasks.discard)
        return self.response(_AsyncBody, "AsyncByteStream")

    def cut(self) -> None:
        super().cut()
        with contextlib.suppress(RuntimeError):  # The loop is already closed.
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    async def _read(self) -> None:
        end: Item = _cut_short()
        try:
            async for chunk in self.source.aiter_bytes():
                passed = self.events.feed(chunk)
                if self.events.ended:
                    await self._settle()
                self.items.put_nowait(passed)
            self.items.put_nowait(self.events.rest())
            end = None
        except Exception as error:
            end = error
        finally:
            try:
                await self._settle()
            finally:
                self.items.put_nowait(end)
                await self.source.aclose()

    async def _settle(self) -> None:
        self.events.conclude()
        await self.turn.afinish()
        self.drain.done()


class _AsyncBody:
    def __init__(self, relay: TaskRelay) -> None:
        self._relay = relay

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (chunk := _checked(await self._relay.items.get())) is not None:
            yield chunk

    async def aclose(self) -> None:
        self._relay.drain.abandon()
        self._relay.items.put_nowait(None)
