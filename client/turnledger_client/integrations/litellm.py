"""Meters LiteLLM for the whole process, and with it `Router` and whatever else calls it.

LiteLLM's callbacks cannot stop a sync call, miss some of its retries, and never hear of a stream
that the app has left. So its public functions are replaced, and a callback only watches for calls
that go round them.
"""

import contextlib
import functools
import importlib
import inspect
import logging
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import litellm
from litellm.integrations.custom_logger import CustomLogger

from turnledger_client import replies
from turnledger_client.errors import Unmetered
from turnledger_client.integrations.litellm_streams import is_cache_hit, relay
from turnledger_client.metering import bounds
from turnledger_client.metering.framework_calls import aheld, held
from turnledger_client.metering.meter import FrameworkCall, Meter
from turnledger_client.metering.text_requests import plan_request
from turnledger_client.runs import current_block
from turnledger_client.transport import Json
from turnledger_client.turn import Turn
from turnledger_client.usage import field

log = logging.getLogger("turnledger")

# Each metered function, and the API whose request it takes.
_APIS = {
    "completion": "chat/completions",
    "acompletion": "chat/completions",
    "text_completion": "completions",
    "atext_completion": "completions",
    "embedding": "embeddings",
    "aembedding": "embeddings",
    "responses": "responses",
    "aresponses": "responses",
    "anthropic_messages": "messages",
}
# No hook can stop these sync functions, so they are replaced by ones that refuse.
_REFUSED = ("image_generation", "image_edit", "speech", "transcription", "rerank", "ocr", "search")
# Parts of the names of call types that no provider charges for.
_FREE_CALLS = (
    "moderation",
    "retrieve",
    "list",
    "delete",
    "cancel",
    "get_",
    "content",
    "_file",
    "mcp",
)
_REQUEST_FIELDS = frozenset(
    {"messages", "input", "prompt", "system", "instructions", "tools", "functions", "text"}
    | {"response_format", "max_tokens", "max_completion_tokens", "max_output_tokens", "n"}
    | {"best_of", "stream", "stream_options", "service_tier", "speed", "background"}
    | {"reasoning", "reasoning_effort", "thinking", "web_search_options", "previous_response_id"}
    | {"conversation", "container", "mcp_servers", "models"}
)
# An async function passes one of these to its sync twin, which then only builds the coroutine.
_ASYNC_FLAGS = ("acompletion", "atext_completion", "aembedding", "aresponses")
# The proxy sets this when it asks for a stream's usage and its caller did not.
_PROXY_ASKED_FOR_USAGE = "_litellm_strip_stream_usage"


@dataclass
class _Installation:
    meter: Meter | None = None
    around_calls: Callable[[Json], AbstractContextManager[object]] = contextlib.nullcontext


_installed = _Installation()


def install(meter: Meter) -> None:
    """Installing again replaces the meter, so that nothing is billed twice."""
    _installed.meter = meter
    _replace_functions()
    watch()


def around_calls(manager: Callable[[Json], AbstractContextManager[object]]) -> None:
    """Run each call inside `manager(arguments)`. The proxy turns errors into HTTP answers there."""
    _installed.around_calls = manager


def watch() -> None:
    if _watcher not in litellm.callbacks:
        litellm.callbacks.append(_watcher)


@functools.cache
def _replace_functions() -> None:
    importlib.import_module("litellm.anthropic_interface")
    replacements = {}
    for name in (*_APIS, *_REFUSED):
        original = getattr(litellm, name)
        replacement = _metered(original, _APIS[name]) if name in _APIS else _refused(original)
        replacements[id(original)] = replacement
    # `from litellm import completion` has put the original in other modules too. LiteLLM's own
    # are left alone, apart from the one behind `litellm.anthropic`, since they are inside a call.
    for module_name, module in list(sys.modules.items()):
        if not module_name.startswith("litellm.") or ".anthropic_interface" in module_name:
            for name, value in list(getattr(module, "__dict__", {}).items()):
                if id(value) in replacements:
                    setattr(module, name, replacements[id(value)])


def _must_bill() -> bool:
    block = current_block()
    if _installed.meter is not None:
        return not isinstance(block, FrameworkCall) and not _installed.meter.is_off()
    return block is not None and block.payer is not None and not isinstance(block, FrameworkCall)


def _unmetered(function: object) -> Unmetered:
    cure = "call ledger.wrap(litellm) before any Router is made"
    if _installed.meter is not None and function not in _APIS:
        cure = "bill it with Turnledger.turn() or event(), inside `with ledger.unbilled()`"
    return Unmetered(f"litellm.{function} is not metered here; {cure}")


def _refused(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def refuse(*args: Any, **options: Any) -> Any:
        if _must_bill():
            raise _unmetered(original.__name__)
        return original(*args, **options)

    return refuse


def _metered(original: Callable[..., Any], api: str) -> Callable[..., Any]:
    signature = inspect.signature(original)
    # These two take `*args`, and pass them on to their sync twins.
    twins = {"embeddings": ["model", "input"], "completions": ["prompt", "model"]}
    positions = twins.get(api) or list(signature.parameters)

    @functools.wraps(original)
    def call(*args: Any, **options: Any) -> Any:
        options |= zip(positions, args, strict=False)
        with _installed.around_calls(options):
            is_twin = any(map(options.get, _ASYNC_FLAGS)) and not _must_bill()
            if is_twin or (planned := _plan(api, options)) is None:
                return original(**options)
            with held(planned.call, streamed=planned.streamed) as turn:
                return planned.note(turn, original(**planned.options), is_async=False)

    @functools.wraps(original)
    async def acall(*args: Any, **options: Any) -> Any:
        options |= zip(positions, args, strict=False)
        with _installed.around_calls(options):
            if (planned := _plan(api, options)) is None:
                return await original(**options)
            async with aheld(planned.call, streamed=planned.streamed) as turn:
                return planned.note(turn, await original(**planned.options), is_async=True)

    return acall if inspect.iscoroutinefunction(original) else call


@dataclass(frozen=True, slots=True)
class _PlannedCall:
    call: FrameworkCall
    options: Json
    streamed: bool
    hide_usage: bool

    def note(self, turn: Turn, response: Any, *, is_async: bool) -> Any:
        if self.streamed and hasattr(response, "__anext__" if is_async else "__next__"):
            return relay(response, turn, self.hide_usage, is_async=is_async)
        if is_cache_hit(response):
            turn.release()
        else:
            _note_substitute(turn, response, self.options)
            turn.so_far.observe(response)
            turn.so_far.completion_bytes = replies.output_bytes(response)
        if self.streamed:
            turn.finish_later()
        return response


def _plan(api: str, options: Json) -> _PlannedCall | None:
    meter = _installed.meter
    if meter is None or meter.is_off():
        return None
    # `extra_body` overrides the other arguments in the request that the provider gets.
    extra = dict(options.get("extra_body") or {})
    request = {key: v for key, v in (options | extra).items() if key in _REQUEST_FIELDS}
    if api == "completions":
        request["input"] = request.pop("prompt", None)
    model, provider = _model_and_provider(options.get("model"), options)
    body, size = bounds.as_json(request | {"model": extra.get("model", model)})
    base_url = options.get("api_base") or options.get("base_url")
    plan, changes = plan_request(api, body, size, meter.provider_for(provider, base_url), meter)
    if extra.keys() & changes.keys():
        options = options | {"extra_body": {k: v for k, v in extra.items() if k not in changes}}
    call = FrameworkCall(meter.turn(plan), same_model_only=True)
    streamed = bool(options.get("stream")) and not options.get("complete_response")
    hide_usage = "stream_options" in changes
    if api == "completions" and options.get(_PROXY_ASKED_FOR_USAGE):
        # LiteLLM would drop the usage before we see it, so we take over hiding it.
        changes[_PROXY_ASKED_FOR_USAGE], hide_usage = False, True
    return _PlannedCall(call, options | changes, streamed, hide_usage)


def _model_and_provider(name: Any, options: Json) -> tuple[str, str]:
    model, provider, *_ = litellm.get_llm_provider(
        litellm.model_alias_map.get(name, name),
        custom_llm_provider=options.get("custom_llm_provider"),
        api_base=options.get("api_base") or options.get("base_url"),
    )
    # These prefixes pick one of the provider's APIs, and are no part of the model's name.
    for route in ("responses/", "converse/", "invoke/", "o_series/", "gpt5_series/"):
        model = model.removeprefix(route)
    return model, provider


def _note_substitute(turn: Turn, response: object, options: Json) -> None:
    """LiteLLM calls the model in `context_window_fallback_dict` past the metered functions."""
    substitute = field(options.get("context_window_fallback_dict"), options["model"])
    if substitute is not None:
        model, provider = _model_and_provider(substitute, {})
        if replies.served_model(response, model) == model:
            turn.so_far.model, turn.so_far.provider = model, provider


class _Watcher(CustomLogger):
    """Refuses an async call that is not metered. A sync one can only be logged."""

    async def async_pre_call_deployment_hook(self, kwargs: Json, call_type: Any) -> None:
        with _installed.around_calls(kwargs):
            if _is_unbilled(name := field(call_type, "value") or "call"):
                raise _unmetered(name)

    def log_pre_api_call(self, model: str, messages: object, kwargs: Any) -> None:
        if _is_unbilled(name := str(kwargs.get("call_type"))):
            log.error("a call to %s is NOT BILLED: %s", model, _unmetered(name))


def _is_unbilled(call_type: str) -> bool:
    is_free = any(word in call_type for word in _FREE_CALLS) and "generate" not in call_type
    return _must_bill() and not is_free


_watcher = _Watcher()
