"""The connections and threads of one process. None of them survives a fork."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from turnledger_client.drains import Drains
from turnledger_client.sender import SpoolSender
from turnledger_client.spool import Spool
from turnledger_client.transport import Transport

_MAX_THREADS = 64
_TOLERATED_SKEW_SECONDS = 60


class Runtime:
    def __init__(self, transport: Transport, spool: Spool, drain_seconds: float) -> None:
        self.transport, self.spool = transport, spool
        self.sender, self.drains = SpoolSender(transport, spool), Drains(drain_seconds)
        self.threads = ThreadPoolExecutor(_MAX_THREADS, "turnledger")
        self._skew_seconds = 0.0

    def start(self) -> None:
        self.sender.start()
        self.drains.start()

    def close(self) -> None:
        self.drains.finish()
        self.drains.stop()
        self.sender.stop()
        self.sender.flush()
        self.transport.close()

    async def offload[T](self, work: Callable[[], T]) -> T:
        """Run blocking code in a thread. It runs to its end even if the caller is cancelled."""
        return await asyncio.shield(asyncio.wrap_future(self.threads.submit(work)))

    def set_clock(self, server_time: float) -> None:
        """Follow the server's clock, as a wrong one would have turns refused or misdated."""
        skew = server_time - time.time()
        self._skew_seconds = skew if abs(skew) > _TOLERATED_SKEW_SECONDS else 0

    def now(self) -> str:
        return datetime.fromtimestamp(time.time() + self._skew_seconds, UTC).isoformat()
