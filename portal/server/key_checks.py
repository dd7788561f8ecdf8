"""Checking API keys on the event loop, before a request may take a thread or send its body."""

import asyncio

from engine.core.database import Database
from engine.errors import Unavailable
from portal.accounts.keys import Key, KeyCache

_PATIENCE_SECONDS = 4


class KeyChecks:
    """All the keys that are waiting are read with one query, and one query runs at a time. A flood
    of wrong keys therefore costs a right one two queries' wait at most."""

    def __init__(self, cache: KeyCache, database: Database) -> None:
        self._cache, self._database = cache, database
        self._waiting: set[str] = set()
        self._next_read: asyncio.Task[dict[str, Key]] | None = None
        self._reading, self._refusing = asyncio.Lock(), asyncio.Lock()

    async def find(self, secret: str) -> Key | None:
        if (key := self._cache.remembered(secret)) or not secret:
            return key
        self._waiting.add(secret)
        self._next_read = self._next_read or asyncio.create_task(self._read())
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                key = (await asyncio.shield(self._next_read)).get(secret)
        except TimeoutError:
            self._database.hang_up_stalled(2 * _PATIENCE_SECONDS)
            raise Unavailable("the key could not be checked in time") from None
        if key is None:
            # Wrong keys are answered one at a time, so other requests are served in between.
            async with self._refusing:
                await asyncio.sleep(0)
        return key

    async def _read(self) -> dict[str, Key]:
        async with self._reading:
            secrets, self._waiting, self._next_read = self._waiting, set(), None
            return await asyncio.to_thread(self._cache.read, secrets)
