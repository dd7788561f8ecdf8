"""Stands between an SDK and its httpx client, and meters the requests that pass.

The flow is written once, as a coroutine. For a sync client its steps block instead of suspending,
so it runs to its end without an event loop.
"""

import contextlib
import functools
import hashlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from typing import Any

from turnledger_client.errors import TurnledgerError
from turnledger_client.failures import cost_nothing, is_rejection
from turnledger_client.metering.meter import Meter
from turnledger_client.metering.stand_in import StandIn
from turnledger_client.metering.streams import AsyncStream, StreamReader, SyncStream
from turnledger_client.sdk.exchange import Exchange
from turnledger_client.turn import Turn

ExchangeFor = Callable[[Any, Meter], Exchange | None]

_EXCHANGE = "turnledger_exchange"
_SEND_OPTIONS = ("auth", "follow_redirects")


class _SdkCall:
    """One SDK call. Its retries share one hold, one event id and one charge."""

    def __init__(self) -> None:
        self.waiting_turn: Turn | None = None
        self.was_answered = False
        self._may_have_cost = False

    def failed(self, why: BaseException | int) -> None:
        """Note a try that brought no answer. Once one may have cost money, the call is not free."""
        free = is_rejection(why) if isinstance(why, int) else cost_nothing(why)
        self._may_have_cost |= not free
        if self.waiting_turn is not None and not self._may_have_cost:
            self.waiting_turn.release()

    def answered(self) -> None:
        self.waiting_turn, self.was_answered, self._may_have_cost = None, True, False


_current_call: ContextVar[_SdkCall | None] = ContextVar("turnledger_call", default=None)


class _NotRetryable(BaseException):
    """Carries our error past the SDK, which would retry it as a connection error."""

    def __init__(self, error: TurnledgerError) -> None:
        self.error = error


@functools.cache
def _httpx_stream_class(ours: type, response_class: type, base: str) -> type:
    """httpx checks the type of a body, and the SDKs use different editions of httpx."""
    httpx = sys.modules[response_class.__module__.partition(".")[0]]
    return type(ours.__name__, (ours, getattr(httpx, base)), {})


def _with_body(response: Any, content_type: str | None, **body: Any) -> Any:
    stale = {"content-encoding", "content-length"} | ({"content-type"} if content_type else set())
    headers = [pair for pair in response.headers.multi_items() if pair[0] not in stale]
    return type(response)(
        response.status_code,
        headers=headers + ([("content-type", content_type)] if content_type else []),
        request=response.request,
        extensions=response.extensions,
        history=response.history,
        **body,
    )


class MeteredHttp(StandIn, ABC):
    """`keep_alive` is an object that would close the connections if it were collected."""

    _meter: Meter
    _exchange_for: ExchangeFor

    def __init__(
        self, inner: Any, meter: Meter, exchange_for: ExchangeFor, keep_alive: object = None
    ) -> None:
        if issubclass(type(inner), MeteredHttp):
            # Wrapping a wrapped client replaces its meter, so that nothing is billed twice.
            inner = inner.inner
        super().__init__(inner, _meter=meter, _exchange_for=exchange_for, _keep_alive=keep_alive)

    def build_request(self, *args: Any, **options: Any) -> Any:
        # The body is amended this early because some clients go on to sign it.
        return self._planned(self.inner.build_request(*args, **options))

    def request(self, *args: Any, **options: Any) -> Any:
        for_send = {name: options.pop(name) for name in _SEND_OPTIONS if name in options}
        return self.send(self.build_request(*args, **options), **for_send)

    def _planned(self, request: Any) -> Any:
        if _EXCHANGE in request.extensions or request.method in ("GET", "HEAD", "DELETE"):
            return request
        if self._meter.is_off() or (exchange := self._exchange_for(request, self._meter)) is None:
            return request
        if exchange.content is not request.content:
            request.headers["Content-Length"] = str(len(exchange.content))
            request = type(request)(
                request.method,
                request.url,
                headers=request.headers,
                content=exchange.content,
                extensions=request.extensions,
            )
        request.extensions[_EXCHANGE] = exchange
        return request

    async def _call(self, work: Callable[[], Any]) -> Any:
        """Run one SDK call with its retries, then settle a hold that got no answer."""
        call = _SdkCall()
        token = _current_call.set(call)
        try:
            return await self._wait(work())
        except _NotRetryable as carrier:
            raise carrier.error from carrier.error.__cause__
        finally:
            _current_call.reset(token)
            if call.waiting_turn is not None:
                await self._finish(call.waiting_turn)

    def _new_turn(self, exchange: Exchange, call: _SdkCall) -> Turn:
        digest = None
        # SDK middleware can ask again after an answer. That is no repeat: the provider charges both.
        if self._meter.event_ids is not None and not call.was_answered:
            digest = hashlib.sha256(exchange.plan.model.encode() + exchange.content).digest()
        return self._meter.turn(exchange.plan, digest)

    async def _send(self, request: Any, options: dict[str, Any]) -> Any:
        if (call := _current_call.get()) is None:
            return await self._call(lambda: self.send(request, **options))
        try:
            request = self._planned(request)
            exchange: Exchange | None = request.extensions.get(_EXCHANGE)
            if exchange is None:
                return await self._wait(self.inner.send(request, **options))
            turn = call.waiting_turn or await self._enter(self._new_turn(exchange, call))
        except TurnledgerError as error:
            raise _NotRetryable(error) from None

        call.waiting_turn = turn
        turn.resume()
        response, read_stream = None, None
        try:
            response = await self._wait(self.inner.send(request, **options | {"stream": True}))
            if response.is_success and "json" not in response.headers.get("content-type", ""):
                read_stream = exchange.read_stream
            if read_stream is None:
                await self._read(response)
        except BaseException as error:
            call.failed(error if response is None else response.status_code)
            raise
        if not response.is_success:
            call.failed(response.status_code)
            return response

        call.answered()
        if read_stream is not None:
            stream = self._relay(response, read_stream(turn))
            response = _with_body(response, exchange.content_type, stream=stream)
            if not options.get("stream"):
                await self._read(response)
            return response
        try:
            content = exchange.read_whole(turn, response.content)
        finally:
            await self._finish(turn)
        if content is response.content:
            return response
        return _with_body(response, exchange.content_type, content=content)

    @abstractmethod
    def call(self, request: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        """Takes the place of the SDK's method that sends a request and retries it."""

    @abstractmethod
    def send(self, request: Any, **options: Any) -> Any: ...

    @abstractmethod
    def _relay(self, response: Any, reader: StreamReader) -> object: ...

    @abstractmethod
    async def _wait(self, result: Any) -> Any: ...

    @abstractmethod
    async def _enter(self, turn: Turn) -> Turn: ...

    @abstractmethod
    async def _finish(self, turn: Turn) -> None: ...

    @abstractmethod
    async def _read(self, response: Any) -> None: ...


def _run(flow: Coroutine[Any, Any, Any]) -> Any:
    try:
        flow.send(None)
    except StopIteration as end:
        return end.value
    raise RuntimeError("a sync client's flow cannot suspend")


class SyncMeteredHttp(MeteredHttp):
    def call(self, request: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        return _run(self._call(lambda: request(*args, **options)))

    def send(self, request: Any, **options: Any) -> Any:
        return _run(self._send(request, options))

    def close(self) -> None:
        self._meter.runtime().drains.finish(self.inner)
        self.inner.close()

    def _relay(self, response: Any, reader: StreamReader) -> object:
        stream = _httpx_stream_class(SyncStream, response.__class__, "SyncByteStream")
        return stream(response.iter_bytes(), reader, response.close, self)

    async def _wait(self, result: Any) -> Any:
        return result

    async def _enter(self, turn: Turn) -> Turn:
        return turn.__enter__()

    async def _finish(self, turn: Turn) -> None:
        turn.finish()

    async def _read(self, response: Any) -> None:
        with contextlib.closing(response):
            response.read()


class AsyncMeteredHttp(MeteredHttp):
    async def call(self, request: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        return await self._call(lambda: request(*args, **options))

    async def send(self, request: Any, **options: Any) -> Any:
        return await self._send(request, options)

    async def aclose(self) -> None:
        runtime = self._meter.runtime()
        await runtime.offload(lambda: runtime.drains.finish(self.inner))
        await self.inner.aclose()

    def _relay(self, response: Any, reader: StreamReader) -> object:
        stream = _httpx_stream_class(AsyncStream, response.__class__, "AsyncByteStream")
        return stream(response.aiter_bytes(), reader, response.aclose, self)

    async def _wait(self, result: Awaitable[Any]) -> Any:
        return await result

    async def _enter(self, turn: Turn) -> Turn:
        return await turn.__aenter__()

    async def _finish(self, turn: Turn) -> None:
        await turn.afinish()

    async def _read(self, response: Any) -> None:
        async with contextlib.aclosing(response):
            await response.aread()
