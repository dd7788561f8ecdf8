"""Meters a google-genai client. Each request of automatic function calling is its own turn."""

import copy
from typing import Any, NoReturn

from google import genai

from turnledger_client.metering.meter import Meter
from turnledger_client.metering.text_requests import unmetered
from turnledger_client.sdk.gemini import exchange_for
from turnledger_client.sdk.http_client import AsyncMeteredHttp, SyncMeteredHttp


def _no_websockets(*_: object, **__: object) -> NoReturn:
    raise unmetered("the Live API, which uses a WebSocket")


def wrap(original: genai.Client, meter: Meter) -> genai.Client:
    """The SDK has no way to copy a client, so this builds one around a copy of its transport."""
    api: Any = copy.copy(original._api_client)
    if api._async_httpx_client is None:
        raise unmetered("a client that uses mutual TLS; give it httpx clients in its HttpOptions")
    # The original closes the shared connections when it is collected, so it is kept alive.
    api._httpx_client = SyncMeteredHttp(api._httpx_client, meter, exchange_for, original)
    api._async_httpx_client = AsyncMeteredHttp(
        api._async_httpx_client, meter, exchange_for, original
    )
    # With these options set, the SDK leaves aiohttp aside, and does not close what it shares.
    api._http_options = api._http_options.model_copy(
        update={"httpx_client": api._httpx_client, "httpx_async_client": api._async_httpx_client}
    )
    api._aiohttp_sessions, api._authorized_session = {}, None
    api._websocket_base_url = _no_websockets

    client: Any = object.__new__(type(original))
    client._get_api_client = lambda **_: api
    genai.Client.__init__(client)
    wrapped: genai.Client = client
    return wrapped
