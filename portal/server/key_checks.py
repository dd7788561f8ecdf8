"""Checking API keys on the event loop, before a request may take a thread or send its body."""

import asyncio
from collections import deque

from engine.core.database import Database
from engine.errors import Unavailable
from portal.accounts.keys import Key, KeyCache

_PATIENCE_SECONDS = 4
_REST_AFTER_A_WRONG_KEY = 0.02
SECONDS_PER_REFUSAL = 0.004
# Senders who hang up do not wait their turn, so beyond this many the answer goes at once.
MAX_REFUSALS_WAITING = 8192

type _Answer = asyncio.Future[Key | None]


class KeyChecks:
    """A flood of wrong keys takes only a small share of the process. All the keys that are waiting
    are read with one query, one query runs at a time, and wrong keys are answered at a set pace,
    which their senders must keep to."""

    def __init__(self, cache: KeyCache, database: Database) -> None:
        self._cache, self._database = cache, database
        self._waiting: list[tuple[str, _Answer]] = []
        self._wrong: deque[_Answer] = deque()
        self._reading: asyncio.Task[None] | None = None
        self._refusing: asyncio.Task[None] | None = None

    async def find(self, secret: str) -> Key | None:
        if key := self._cache.remembered(secret):
            return key
        answer: _Answer = asyncio.get_running_loop().create_future()
        self._waiting.append((secret, answer))
        self._reading = self._reading or asyncio.create_task(self._read_all())
        return await answer

    async def _read_all(self) -> None:
        while asked := self._waiting:
            self._waiting = []
            try:
                found = await self._read({secret for secret, _ in asked})
            except Exception as error:
                # Those who came meanwhile would only wait as long again for the same answer.
                asked, self._waiting = asked + self._waiting, []
                for _, answer in asked:
                    if not answer.cancelled():
                        answer.set_exception(error)
                break
            for secret, answer in asked:
                if secret in found or len(self._wrong) >= MAX_REFUSALS_WAITING:
                    _give(answer, found.get(secret))
                else:
                    self._wrong.append(answer)
            if self._wrong:
                self._refusing = self._refusing or asyncio.create_task(self._refuse_all())
                await asyncio.sleep(_REST_AFTER_A_WRONG_KEY)
        self._reading = None

    async def _read(self, secrets: set[str]) -> dict[str, Key]:
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                return await asyncio.to_thread(self._cache.read, secrets)
        except TimeoutError:
            self._database.hang_up_stalled(2 * _PATIENCE_SECONDS)
            raise Unavailable("the key could not be checked in time") from None

    async def _refuse_all(self) -> None:
        while self._wrong:
            _give(self._wrong.popleft(), None)
            await asyncio.sleep(SECONDS_PER_REFUSAL)
        self._refusing = None


def _give(answer: _Answer, key: Key | None) -> None:
    if not answer.cancelled():
        answer.set_result(key)
