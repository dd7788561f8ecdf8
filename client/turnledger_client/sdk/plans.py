"""Decides whether a request is metered, free or refused, and amends it so that it can be billed."""

import functools
import json
import logging
import re
from dataclasses import dataclass

from turnledger_client.errors import Unmetered
from turnledger_client.sdk import bounds
from turnledger_client.transport import Json
from turnledger_client.usage import known_tier

log = logging.getLogger("turnledger")

_METERED = re.compile(r"/(chat/completions|responses|embeddings|v1/messages)/?$")
# Only what is known to cost nothing is listed, so an endpoint that a provider adds is refused.
_FREE = re.compile(
    r"/(messages/count_tokens|responses/input_tokens|moderations|v1/files|openai/files"
    r"|uploads(/[^/]+/(parts|complete))?|conversations(/[^/]+(/items)?)?"
    r"|chat/completions/[^/]+|[^/]+/cancel)$"
)
_HOSTS = {
    "openrouter.ai": "openrouter",
    "api.deepseek.com": "deepseek",
    "generativelanguage.googleapis.com": "google",
    "api.groq.com": "groq",
    "api.x.ai": "x-ai",
    "api.mistral.ai": "mistral",
    "api.together.xyz": "together",
    "api.fireworks.ai": "fireworks",
    "api.cerebras.ai": "cerebras",
    "api.perplexity.ai": "perplexity",
    "azure.com": "azure",
    "amazonaws.com": "aws",
    "api.aws": "aws",
}
_TOOLS_WITH_FEES = ("web_search", "file_search", "code_interpreter")


@dataclass(frozen=True, slots=True)
class Plan:
    """`hold` is this request's part of the hold. `hide_usage` is set when only we asked for it."""

    hold: Json
    prompt_bytes: int
    streamed: bool
    hide_usage: bool


def provider_at(host: str, sdk: str) -> str:
    """Other providers serve the same APIs at their own prices."""
    return next((name for end, name in _HOSTS.items() if f".{host}".endswith(f".{end}")), sdk)


def metered_api(method: str, path: str) -> str | None:
    """The API that the request calls, or None if it is free."""
    if method in ("GET", "HEAD", "DELETE"):
        return None
    if found := _METERED.search(path):
        return found[1]
    if _FREE.search(path):
        return None
    raise unmetered(f"{method} {path}")


def unmetered(what: str) -> Unmetered:
    return Unmetered(
        f"a wrapped client cannot bill {what}; call it on the unwrapped client, "
        "and bill it with Turnledger.turn(), report() or event()"
    )


def plan(
    api: str, content: bytes, provider: str, default_output_tokens: int, context_tokens: int
) -> tuple[Plan, bytes]:
    """The plan, and the body to send."""
    body = json.loads(content or b"{}")
    if not isinstance(body, dict) or not isinstance(body.get("model"), str):
        raise unmetered("a request that names no model")
    streamed, hide_usage, output = bool(body.get("stream")), False, 0
    changes: Json = {}

    def limit(*names: str) -> int:
        """The limit that the caller set under any of these names. Else we send the first."""
        if given := [body[name] for name in names if body.get(name) is not None]:
            return max(map(int, given))
        changes[names[0]] = default_output_tokens
        return default_output_tokens

    if api == "chat/completions":
        names = ("max_completion_tokens", "max_tokens")
        # OpenAI's reasoning models refuse the old name, and its imitators may ignore the new one.
        output = limit(*names if provider in ("openai", "azure") else names[::-1])
        output *= int(body.get("n") or 1)
        options = body.get("stream_options") or {}
        if hide_usage := streamed and not options.get("include_usage"):
            changes["stream_options"] = options | {"include_usage": True}
        if body.get("web_search_options") is not None:
            _warn_of_fee("web_search")
    elif api == "responses":
        _check_response(body)
        output = limit("max_output_tokens")
    elif api == "v1/messages":
        output = limit("max_tokens")

    bound, prompt_bytes = bounds.measure(body, len(content), context_tokens)
    hold = {
        "provider": provider,
        "model": body["model"],
        "max_input_tokens": bound,
        "max_output_tokens": output,
    }
    if tier := "fast" if body.get("speed") == "fast" else known_tier(body.get("service_tier")):
        hold["service_tier"] = tier
    if changes:
        text = json.dumps(body | changes, ensure_ascii=False, separators=(",", ":"))
        content = text.encode(errors="backslashreplace")
    return Plan(hold, prompt_bytes, streamed, hide_usage), content


def _check_response(body: Json) -> None:
    if body.get("background"):
        raise unmetered("a background response, whose usage arrives after the call")
    for kind in map(str, bounds.tool_types(body)):
        if kind == "image_generation":
            raise unmetered("the image_generation tool, whose cost is not in the usage")
        if kind.startswith(_TOOLS_WITH_FEES):
            _warn_of_fee(kind)


@functools.cache
def _warn_of_fee(tool: str) -> None:
    log.warning("the %s tool has a fee that usage omits; bill it with Turnledger.event()", tool)
