"""Stands between an SDK and its HTTP client, where every helper's requests pass.

The flow is written once, as a coroutine. For a sync client its steps block instead of suspending,
so it runs to its end without an event loop.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from typing import Any

from turnledger_client.errors import TurnledgerError
from turnledger_client.sdk import plans
from turnledger_client.sdk.calls import Call, Scope, read_answer
from turnledger_client.sdk.streams import TaskRelay, ThreadRelay
from turnledger_client.turn import Turn

_PLAN = "turnledger_plan"
_current: ContextVar[Call | None] = ContextVar("turnledger_call", default=None)


class _Escape(BaseException):
    """Carries our error past the SDK, which would retry it as a connection error."""

    def __init__(self, error: TurnledgerError) -> None:
        self.error = error


class Metered(ABC):
    _relay: type[ThreadRelay | TaskRelay]

    def __init__(self, inner: Any, scope: Scope, sdk: str) -> None:
        self.inner, self._scope, self._sdk = inner, scope, sdk

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # The SDKs check the type of their HTTP client.
        return type(self.inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)

    def build_request(self, *args: Any, **options: Any) -> Any:
        # The body is amended this early because some clients go on to sign it.
        return self._planned(self.inner.build_request(*args, **options))

    def _planned(self, request: Any) -> Any:
        if _PLAN in request.extensions:
            return request
        if (api := plans.metered_api(request.method, request.url.path)) is None:
            return request
        scope = self._scope
        provider = scope.provider or plans.provider_at(request.url.host, self._sdk)
        plan, content = plans.plan(
            api, request.read(), provider, scope.default_output_tokens, scope.context_tokens
        )
        if content is not request.content:
            request.headers["Content-Length"] = str(len(content))
            request = type(request)(
                request.method,
                request.url,
                headers=request.headers,
                content=content,
                extensions=request.extensions,
            )
        request.extensions[_PLAN] = plan
        return request

    async def _call(self, work: Callable[[], Any], *, follow_up: bool = False) -> Any:
        """Run one SDK call with its retries, then settle a hold that got no answer."""
        call = Call(self._scope, follow_up=follow_up)
        token = _current.set(call)
        try:
            return await self._wait(work())
        except _Escape as escape:
            raise escape.error from escape.error.__cause__
        finally:
            _current.reset(token)
            if call.turn is not None:
                await self._finish(call.turn)

    async def _send(self, request: Any, options: dict[str, Any]) -> Any:
        if (call := _current.get()) is None:
            return await self._call(lambda: self.send(request, **options), follow_up=True)
        try:
            request = self._planned(request)
            if (plan := request.extensions.get(_PLAN)) is None:
                return await self._wait(self.inner.send(request, **options))
            turn = call.turn or await self._enter(call.new_turn(plan))
        except TurnledgerError as error:
            raise _Escape(error) from None

        call.sending(turn)
        response = None
        try:
            response = await self._wait(self.inner.send(request, **options | {"stream": True}))
            is_json = "json" in response.headers.get("content-type", "")
            if not (streamed := response.is_success and plan.streamed and not is_json):
                await self._read(response)
        except BaseException as error:
            call.failed(error if response is None else response.status_code)
            raise
        if not response.is_success:
            call.failed(response.status_code)
            return response

        call.answered()
        if streamed:
            drains = self._scope.runtime().drains
            return self._relay(response, turn, plan.hide_usage, drains, self.inner).start()
        try:
            read_answer(turn, response.content)
        finally:
            await self._finish(turn)
        return response

    @abstractmethod
    def call(self, request: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        """Takes the place of the SDK's `request` method."""

    @abstractmethod
    def send(self, request: Any, **options: Any) -> Any: ...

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


class SyncMetered(Metered):
    _relay = ThreadRelay

    def call(self, request: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        return _run(self._call(lambda: request(*args, **options)))

    def send(self, request: Any, **options: Any) -> Any:
        return _run(self._send(request, options))

    def close(self) -> None:
        self._scope.runtime().drains.finish(self.inner)
        self.inner.close()

    async def _wait(self, result: Any) -> Any:
        return result

    async def _enter(self, turn: Turn) -> Turn:
        return turn.__enter__()

    async def _finish(self, turn: Turn) -> None:
        turn.finish()

    async def _read(self, response: Any) -> None:
        with contextlib.closing(response):
            response.read()


class AsyncMetered(Metered):
    _relay = TaskRelay

    async def call(self, request: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        return await self._call(lambda: request(*args, **options))

    async def send(self, request: Any, **options: Any) -> Any:
        return await self._send(request, options)

    async def aclose(self) -> None:
        runtime = self._scope.runtime()
        await runtime.offload(lambda: runtime.drains.finish(self.inner))
        await self.inner.aclose()

    async def _wait(self, result: Awaitable[Any]) -> Any:
        return await result

    async def _enter(self, turn: Turn) -> Turn:
        return await turn.__aenter__()

    async def _finish(self, turn: Turn) -> None:
        await turn.afinish()

    async def _read(self, response: Any) -> None:
        async with contextlib.aclosing(response):
            await response.aread()
