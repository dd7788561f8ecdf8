"""Decides whether a request of the OpenAI or Anthropic SDK is metered, free or refused."""

import functools
import re
from typing import Any

from turnledger_client.metering.meter import Meter
from turnledger_client.metering.text_requests import plan_request, unmetered
from turnledger_client.sdk import media
from turnledger_client.sdk.events import Events
from turnledger_client.sdk.exchange import Exchange, amended, json_body

_TEXT = re.compile(r"/(chat/completions|responses(?:/compact)?|embeddings|(?<=v1/)messages)/?$")
_MEDIA = re.compile(r"/(images/generations|images/edits|audio/speech|audio/transcriptions)/?$")
# Only what is known to cost nothing is listed, so an endpoint that a provider adds is refused.
_FREE = re.compile(
    r"/(messages/count_tokens|responses/input_tokens|moderations|v1/files|openai/files"
    r"|uploads(/[^/]+/(parts|complete))?|conversations(/[^/]+(/items)?)?"
    r"|chat/completions/[^/]+|[^/]+/cancel)$"
)


def exchange_for(sdk: str, request: Any, meter: Meter) -> Exchange | None:
    """How to meter an httpx request, or None if it is free."""
    path = request.url.path
    if found := _TEXT.search(path) or _MEDIA.search(path):
        plan = text_exchange if found.re is _TEXT else media.exchange
        return plan(found[1], request.read(), meter.provider_for(sdk, request.url), meter)
    if _FREE.search(path):
        return None
    raise unmetered(f"{request.method} {path}")


def text_exchange(api: str, content: bytes, provider: str, meter: Meter) -> Exchange:
    body = json_body(content)
    plan, changes = plan_request(api, body, len(content), provider, meter)
    events = functools.partial(Events, hide_usage="stream_options" in changes)
    return Exchange(plan, amended(content, body, changes), events if body.get("stream") else None)
