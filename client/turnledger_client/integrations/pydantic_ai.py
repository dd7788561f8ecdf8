"""Meters any pydantic-ai model, through its wrapper models and capabilities."""

import asyncio
import contextlib
import copy
import traceback
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from turnledger_client import Turnledger, replies
from turnledger_client.metering import bounds, text_requests
from turnledger_client.metering.framework_calls import aheld
from turnledger_client.metering.meter import FrameworkCall, Meter
from turnledger_client.metering.plan import Plan
from turnledger_client.metering.stand_in import StandIn
from turnledger_client.metering.streams import AsyncStream, StreamReader
from turnledger_client.transport import Json
from turnledger_client.turn import Turn
from turnledger_client.usage import field


class Billing(AbstractCapability[Any]):
    """Meters whichever model an agent uses. `options` are those of `Turnledger.wrap`."""

    def __init__(self, ledger: Turnledger, **options: Any) -> None:
        super().__init__()
        self._ledger, self._options = ledger, options

    def get_wrapper_model(self, model: Model) -> Model:
        return self._ledger.wrap(model, **self._options)


def wrap(model: Model, meter: Meter) -> Model:
    """The meter goes next to each provider's model, so that it sees every attempt."""
    if isinstance(model, MeteredModel):
        return MeteredModel(model.wrapped, meter)
    if isinstance(model, FallbackModel):
        model = copy.copy(model)
        model.models = [wrap(each, meter) for each in model.models]
        return model
    if isinstance(model, WrapperModel):
        model = copy.copy(model)
        model.wrapped = wrap(model.wrapped, meter)
        return model
    return MeteredModel(model, meter)


class MeteredModel(WrapperModel):
    def __init__(self, wrapped: Model, meter: Meter) -> None:
        super().__init__(wrapped)
        self._meter = meter

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        if self._meter.is_off():
            return await super().request(messages, model_settings, model_request_parameters)
        settings, call = self._prepare(messages, model_settings, model_request_parameters)
        async with aheld(call) as turn:
            return _note(turn, await super().request(messages, settings, model_request_parameters))

    @contextlib.asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        parameters = model_request_parameters
        if self._meter.is_off():
            opening = super().request_stream(messages, model_settings, parameters, run_context)
            async with opening as response:
                yield response
            return
        settings, call = self._prepare(messages, model_settings, parameters)
        async with aheld(call, streamed=True) as turn:
            events = _Events(turn)
            opening = super().request_stream(messages, settings, parameters, run_context)
            stream = AsyncStream(events.read(opening), events)
        try:
            relayed: Any = _RelayedResponse(await anext(stream), _events=events.pass_on(stream))
            yield relayed
        finally:
            events.leave()
            await stream.aclose()
            if _loop_stops_with_agent():
                await stream.wait_until_billed()

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ModelResponse:
        context = request_context
        if self._meter.is_off():
            return await super().compact_messages(context, instructions=instructions)
        parameters = context.model_request_parameters
        _, call = self._prepare(context.messages, context.model_settings, parameters)
        async with aheld(call) as turn:
            return _note(turn, await super().compact_messages(context, instructions=instructions))

    async def batch_create(self, requests: Any) -> Any:
        if not self._meter.is_off():
            raise text_requests.unmetered("a batch, whose usage arrives after the call")
        return await super().batch_create(requests)

    def _prepare(
        self,
        messages: list[ModelMessage],
        run_settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> tuple[ModelSettings, FrameworkCall]:
        """The settings to send, with an output limit, and the call."""
        meter, name = self._meter, self.model_name
        settings: Json = {**(self.settings or {}), **(run_settings or {})}
        # A provider's own settings carry its name, as `openai_service_tier` does.
        options = {key.partition("_")[2]: value for key, value in settings.items()} | settings
        if options.get("background"):
            raise text_requests.unmetered("a background response, whose usage arrives later")
        body, size = bounds.as_json(_prompt(messages, parameters, options) | {"model": name})
        bound, prompt_bytes = bounds.measure(body, size, meter.context_tokens)
        provider = meter.provider_for(self.system, self.base_url)
        limit = settings.get("max_tokens")
        tier = text_requests.requested_tier(options)
        plan = Plan(provider, name, bound, limit or 0, prompt_bytes, tier)
        sent = ModelSettings(**(run_settings or {}))
        if limit is None:
            limit = meter.output_limit(name, text_requests.asks_to_reason(options))
            sent["max_tokens"] = plan.max_output_tokens = plan.added_limit = limit
        plan.fallbacks = text_requests.fallback_plans(plan, options.get("fallbacks"))
        plan.provider_picks_model = bool(plan.fallbacks or options.get("models"))
        return sent, FrameworkCall(meter.turn(plan))


def _loop_stops_with_agent() -> bool:
    """`run_stream_sync` runs the event loop only while the app waits, so nothing drains later."""
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "pydantic_ai._sync_stream" in callers


def _prompt(
    messages: list[ModelMessage], parameters: ModelRequestParameters, options: Json
) -> Json:
    """The request in the shape that `bounds.measure` takes."""
    own_tools = [*parameters.function_tools, *parameters.output_tools]
    tools: list[Json] = [
        {"name": tool.name, "about": tool.description, "schema": tool.parameters_json_schema}
        for tool in own_tools
    ]
    instructions = [part.content for part in parameters.instruction_parts or ()]
    return {
        "instructions": instructions or [field(each, "instructions") for each in messages[-1:]],
        "input": [
            _content(field(part, "content") or field(part, "args"))
            for message in messages
            for part in message.parts
        ],
        "tools": tools + [{"type": tool.kind} for tool in parameters.native_tools],
        "response_format": field(parameters.output_object, "json_schema"),
        "container": options.get("previous_response_id") or options.get("cached_content"),
    }


def _content(content: object) -> object:
    if isinstance(content, list | tuple):
        return [_content(item) for item in content]
    kind = str(getattr(content, "kind", ""))
    if kind == "binary" or kind.endswith(("-url", "-file")):
        return bounds.media_part(field(content, "media_type") if kind == "binary" else kind)
    return content if content is None or isinstance(content, str) else str(content)


def _note(turn: Turn, response: ModelResponse) -> ModelResponse:
    turn.so_far.observe(response)
    turn.so_far.completion_bytes = replies.output_bytes(response)
    return response


class _Events(StreamReader):
    """Reads a stream one event at a time as the agent asks, and to its end once the agent leaves.

    It cannot read ahead, as the agent takes the text so far from the response itself.
    """

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self._response: StreamedResponse | None = None
        self._wanted, self._agent_left = asyncio.Event(), False

    async def read(self, opening: Any) -> AsyncIterator[object]:
        """Yields the response, and then its events."""
        async with opening as self._response:
            yield self._response
            await self._until_wanted()
            async for event in self._response:
                yield event
                await self._until_wanted()

    async def pass_on(self, stream: AsyncStream) -> AsyncIterator[object]:
        self._wanted.set()
        async for event in stream:
            yield event
            self._wanted.set()

    def leave(self) -> None:
        self._agent_left = True
        self._wanted.set()

    def feed(self, item: Any) -> Any:
        kind = getattr(item, "event_kind", None)
        if kind == "part_start":
            self.turn.add_output_bytes(replies.text_bytes(item.part))
        elif kind == "part_delta":
            delta = field(item.delta, "content_delta") or field(item.delta, "args_delta")
            self.turn.add_output(str(delta or ""))
        return item

    def conclude(self, complete: bool) -> None:
        if self._response is not None:
            _note(self.turn, self._response.get())
            super().conclude(complete and not self._response.cancelled)

    async def _until_wanted(self) -> None:
        if not self._agent_left:
            await self._wanted.wait()
            self._wanted.clear()


class _RelayedResponse(StandIn):
    _events: AsyncIterator[object]

    def __aiter__(self) -> AsyncIterator[object]:
        return self._events
