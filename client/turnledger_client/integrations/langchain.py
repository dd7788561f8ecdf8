"""Meters any LangChain chat model, and so any chain, agent or LangGraph graph that uses it.

A callback could hold and report, but it could not send an output limit, nor read a stream that the
app has left. So the wrapped model overrides the four methods that every chat model implements.
"""

import contextlib
import functools
from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar, copy_context
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.tracers.context import register_configure_hook
from pydantic import Field

from turnledger_client import replies
from turnledger_client.errors import Unmetered
from turnledger_client.integrations import openai_anthropic
from turnledger_client.metering import bounds, text_requests
from turnledger_client.metering.framework_calls import aheld, held
from turnledger_client.metering.meter import FrameworkCall, Meter
from turnledger_client.metering.plan import Plan
from turnledger_client.metering.streams import AsyncStream, StreamReader, SyncStream
from turnledger_client.report import BYTES_PER_TOKEN
from turnledger_client.runs import current_block
from turnledger_client.transport import Json
from turnledger_client.turn import Turn
from turnledger_client.usage import field, items

_METERED = "turnledger_metered"
_LIMIT_FIELDS = (
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "max_new_tokens",
    "num_predict",
)
_SETTINGS = (*_LIMIT_FIELDS, "n", "service_tier", "reasoning", "reasoning_effort", "thinking")
_NESTED_OPTIONS = ("extra_body", "generation_config", "options")
# These packages also pass on the provider's own usage object, which says more than LangChain's.
_OWN_USAGE_FIELDS = {"openai": "token_usage", "anthropic": "usage"}


def wrap(model: BaseChatModel, meter: Meter) -> BaseChatModel:
    copy: Any = model.model_copy()
    base: Any = getattr(model, "_unmetered", model.__class__)
    object.__setattr__(copy, "__class__", _metered_class(base))
    vars(copy)["turnledger_meter"] = meter
    watch()
    metered: BaseChatModel = copy
    return metered


@functools.cache
def _metered_class(base: Any) -> type:
    def _get_ls_params(self: Any, *args: Any, **options: Any) -> Any:
        return base._get_ls_params(self, *args, **options) | {_METERED: True}

    is_anthropic = base.__name__ == "ChatAnthropic" and hasattr(base, "_async_client")
    overrides = _metered_clients(base) if is_anthropic else _metered_methods(base)
    namespace = overrides | {
        "__module__": base.__module__,
        "_get_ls_params": _get_ls_params,
        "_stream_chat_model_events": None,  # Without it, events are made from `_stream`.
        # It is a field so that it survives `configurable_fields`, which rebuilds a model from them.
        "__annotations__": {"turnledger_meter": Any},
        "turnledger_meter": Field(exclude=True, repr=False),
    }
    metered: Any = type(base)(base.__name__, (base,), namespace)
    metered._unmetered = base
    return metered  # type: ignore[no-any-return]


def _metered_clients(base: Any) -> Json:
    """ChatAnthropic's streams drop the cache's lifetime and the searches, which its SDK sees."""

    def metered(name: str) -> property:
        original = getattr(base, name).__get__
        return property(lambda self: openai_anthropic.wrap(original(self), self.turnledger_meter))

    return {name: metered(name) for name in ("_client", "_async_client")}


def _metered_methods(base: Any) -> Json:
    def _generate(self: Any, messages: list[BaseMessage], *args: Any, **options: Any) -> Any:
        if self.turnledger_meter.is_off():
            return base._generate(self, messages, *args, **options)
        model, call = _prepare(self, messages, options)
        with held(call) as turn:
            return _note_result(turn, base._generate(model, messages, *args, **options))

    async def _agenerate(self: Any, messages: list[BaseMessage], *args: Any, **options: Any) -> Any:
        if self.turnledger_meter.is_off():
            return await base._agenerate(self, messages, *args, **options)
        model, call = _prepare(self, messages, options)
        async with aheld(call) as turn:
            return _note_result(turn, await base._agenerate(model, messages, *args, **options))

    def _stream(
        self: Any, messages: list[BaseMessage], *args: Any, **options: Any
    ) -> Iterator[Any]:
        if self.turnledger_meter.is_off():
            yield from base._stream(self, messages, *args, **options)
            return
        model, call = _prepare(self, messages, options)
        with held(call, streamed=True) as turn:
            stream = SyncStream(base._stream(model, messages, *args, **options), _Chunks(turn))
        yield from stream

    async def _astream(
        self: Any, messages: list[BaseMessage], *args: Any, **options: Any
    ) -> AsyncIterator[Any]:
        if self.turnledger_meter.is_off():
            stream = base._astream(self, messages, *args, **options)
        else:
            model, call = _prepare(self, messages, options)
            async with aheld(call, streamed=True) as turn:
                chunks = _kept_open(base._astream(model, messages, *args, **options))
                stream = AsyncStream(chunks, _Chunks(turn))
        async with contextlib.aclosing(stream):
            async for chunk in stream:
                yield chunk

    # LangChain falls back on another of these where a model lacks one, which is then metered.
    # It also reads their signatures, to see whether they take a `run_manager`.
    return {
        method.__name__: functools.wraps(getattr(base, method.__name__))(method)
        for method in (_generate, _agenerate, _stream, _astream)
        if getattr(base, method.__name__) is not getattr(BaseChatModel, method.__name__)
    }


async def _kept_open(chunks: AsyncIterator[Any]) -> AsyncIterator[Any]:
    """Gemini's model lists its streams in a context variable, and closes them if the app leaves."""
    for variable in copy_context():
        if variable.name.upper().endswith("ASTREAM_SINK"):
            variable.set(None)
    async for chunk in chunks:
        yield chunk


def _prepare(model: Any, messages: list[BaseMessage], options: Json) -> tuple[Any, FrameworkCall]:
    """The model to call, with an output limit and with usage turned on, and its call."""
    meter: Meter = model.turnledger_meter
    options = {name: value for name, value in options.items() if name != "run_manager"}
    names = model._get_ls_params(**options)
    base_url = getattr(model, "openai_api_base", None) or getattr(model, "anthropic_api_url", None)
    provider = meter.provider_for(names["ls_provider"], base_url)
    if not (name := names.get("ls_model_name")):
        raise Unmetered(f"{type(model).__name__} does not say which model it calls")

    attributes = vars(model)
    settings = {key: attributes[key] for key in _SETTINGS if attributes.get(key) is not None}
    settings |= (attributes.get("model_kwargs") or {}) | options
    for nested in (attributes.get("extra_body"), *map(options.get, _NESTED_OPTIONS)):
        settings |= nested if isinstance(nested, dict) else {}
    prompt = [{"content": m.content, "calls": getattr(m, "tool_calls", None)} for m in messages]
    body, size = bounds.as_json(settings | {"model": name, "messages": prompt})
    bound, prompt_bytes = bounds.measure(body, size, meter.context_tokens)
    plan = Plan(provider, name, bound, 0, prompt_bytes, text_requests.requested_tier(body))

    changes: Json = {}
    if given := [body[key] for key in _LIMIT_FIELDS if (body.get(key) or 0) > 0]:
        plan.max_output_tokens = max(given)
    else:
        plan.max_output_tokens = meter.output_limit(name, text_requests.asks_to_reason(body))
        if limit_field := next((key for key in _LIMIT_FIELDS if key in attributes), None):
            changes[limit_field] = plan.added_limit = plan.max_output_tokens
    plan.max_output_tokens *= body.get("n") or 1
    plan.fallbacks = text_requests.fallback_plans(plan, body.get("fallbacks"))
    # ChatOpenAI asks for a stream's usage only from OpenAI's own servers.
    if attributes.get("stream_usage", False) is None and provider != "mistral":
        changes["stream_usage"] = True
    return model.model_copy(update=changes) if changes else model, FrameworkCall(meter.turn(plan))


def _note_result(turn: Turn, result: ChatResult) -> ChatResult:
    for generation in result.generations:
        turn.so_far.observe(generation.generation_info)
        turn.so_far.completion_bytes += _output_bytes(generation.message)
    details = result.llm_output or {}
    for generation in result.generations[:1]:
        turn.so_far.observe(generation.message)
        package = (details | generation.message.response_metadata).get("model_provider")
        if own_usage := details.get(_OWN_USAGE_FIELDS.get(package, "")):
            turn.so_far.usage = None
            turn.so_far.observe(details | {"usage": own_usage})
    return result


def _output_bytes(message: BaseMessage) -> int:
    calls = items(message, "tool_call_chunks") or items(message, "tool_calls")
    return replies.text_bytes([message.content, calls])


class _Chunks(StreamReader):
    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self._blocks: dict[object, object] = {}

    def feed(self, item: ChatGenerationChunk) -> ChatGenerationChunk:
        message, report = item.message, self.turn.so_far
        # A tool call's block may come in several chunks, and counts once.
        self._blocks |= {b["id"]: b for b in items(message, "content") if field(b, "id")}
        if item.generation_info:
            report.observe(item.generation_info)
        if (field(message, "usage_metadata") or message.response_metadata) and report.observe(
            message
        ):
            self.turn.save()
        self.turn.add_output_bytes(_output_bytes(message))
        return item

    def conclude(self, complete: bool) -> None:
        report = self.turn.so_far
        report.observe({"content": list(self._blocks.values())})
        if report.usage and not report.usage.get("input_tokens"):
            # Some models lose the input count if the provider gives it only in its first event.
            output_bytes = report.usage.get("output_tokens", 0) * BYTES_PER_TOKEN
            report.usage, report.completion_bytes = None, output_bytes
        super().conclude(complete)


class _RefuseUnmetered(BaseCallbackHandler):
    """Stops a model that was not wrapped from running for free inside a `paying` block."""

    raise_error = run_inline = True
    ignore_chain = ignore_agent = ignore_retriever = ignore_retry = ignore_custom_event = True

    def on_chat_model_start(self, serialized: Json, messages: Any, **details: Any) -> None:
        self.on_llm_start(serialized, [], **details)

    def on_llm_start(self, serialized: Json, prompts: Any, **details: Any) -> None:
        block = current_block()
        if block and block.payer and not field(details.get("metadata"), _METERED):
            raise Unmetered(
                f"{field(serialized, 'name')} is called inside `paying` but is not metered; pass "
                "the chat model to ledger.wrap(), or call it inside `with ledger.unbilled()`"
            )


@functools.cache
def watch() -> None:
    handler = ContextVar("turnledger_langchain", default=_RefuseUnmetered())  # noqa: B039
    register_configure_hook(handler, inheritable=False)
