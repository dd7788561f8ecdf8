"""Meters one call that a framework makes, whichever provider is behind it."""

import contextlib
from collections.abc import AsyncIterator, Iterator

from turnledger_client.metering.meter import FrameworkCall, MeteredTurn


@contextlib.contextmanager
def held(call: FrameworkCall, *, streamed: bool = False) -> Iterator[MeteredTurn]:
    """Hold the call, and bill it on leaving. A stream that opens is billed by its relay instead."""
    turn = call.turn.__enter__()
    try:
        with call:
            yield turn
    except BaseException as error:
        turn.__exit__(None, error, None)
        raise
    if not streamed:
        turn.finish()


@contextlib.asynccontextmanager
async def aheld(call: FrameworkCall, *, streamed: bool = False) -> AsyncIterator[MeteredTurn]:
    turn = await call.turn.__aenter__()
    try:
        with call:
            yield turn
    except BaseException as error:
        await turn.__aexit__(None, error, None)
        raise
    if not streamed:
        await turn.afinish()
