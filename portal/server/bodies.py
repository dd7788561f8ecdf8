"""Reading request bodies within limits of size, time and memory."""

import asyncio
from collections import Counter
from contextlib import suppress
from typing import Any

from granian.rsgi import RSGIReadError, Scope

from engine.errors import Problem, Unavailable
from portal.api import problems

READ_SECONDS = 30
MAX_BYTES_PER_SENDER = 64 * 1024 * 1024
MAX_BYTES = 3 * MAX_BYTES_PER_SENDER
# A body of this size is always let in, so a single turn never waits behind batches.
_SMALL = 16 * 1024
_DISCARD_SECONDS = 0.5


class TooSlow(Problem):
    code = "timeout"


def declared_size(scope: Scope) -> int | None:
    """None if the body comes in chunks, and its size is not known beforehand."""
    headers = scope.headers
    return None if "transfer-encoding" in headers else int(headers.get("content-length") or 0)


async def discard(reader: Any) -> None:
    """Most clients send their whole body before they read. Without this they would see only a
    reset, and never the reason for it."""
    with suppress(TimeoutError, RSGIReadError):
        async with asyncio.timeout(_DISCARD_SECONDS):
            while not (await reader.read())[1]:
                pass


class Bodies:
    """Counts the bytes that have really arrived, for each sender: a key's id, or "" for all who
    have shown none. A size that is only declared takes nothing from anyone."""

    def __init__(self) -> None:
        self._held: Counter[str] = Counter()
        self._total = 0

    async def read(self, protocol: Any, size: int | None, sender: str) -> bytes:
        if size == 0:
            return b""
        try:
            async with asyncio.timeout(READ_SECONDS):
                if size is not None and size <= _SMALL:
                    body: bytes = await protocol.read()
                    return body
                return await self._read_in_chunks(protocol.reader(), size or 0, sender)
        except TimeoutError:
            raise TooSlow(f"the body did not arrive within {READ_SECONDS} seconds") from None

    async def _read_in_chunks(self, reader: Any, declared: int, sender: str) -> bytes:
        body, ended = bytearray(), False
        try:
            while not ended:
                if max(declared, len(body)) > problems.MAX_BODY_BYTES:
                    raise problems.TooLarge
                if len(body) > _SMALL and (
                    self._held[sender] > MAX_BYTES_PER_SENDER or self._total > MAX_BYTES
                ):
                    raise Unavailable("too many large requests at once")
                chunk, ended = await reader.read()
                body += chunk
                self._count(sender, len(chunk))
        except Problem:
            await discard(reader)
            raise
        finally:
            self._count(sender, -len(body))
        if len(body) > problems.MAX_BODY_BYTES:
            raise problems.TooLarge
        return bytes(body)

    def hold(self, sender: str, body: bytes) -> int:
        """Go on counting a body while its request is answered. Returns what `free` takes."""
        size = len(body) if len(body) > _SMALL else 0
        if size:
            self._count(sender, size)
        return size

    def free(self, sender: str, size: int) -> None:
        if size:
            self._count(sender, -size)

    def _count(self, sender: str, size: int) -> None:
        self._held[sender] += size
        self._total += size
        if not self._held[sender]:
            del self._held[sender]
