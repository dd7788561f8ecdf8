"""Meters the OpenAI and Anthropic SDKs. A copy keeps its type, and shares the connection pool."""

import functools
import inspect
from typing import Any

from turnledger_client.metering.meter import Meter
from turnledger_client.metering.text_requests import unmetered
from turnledger_client.sdk.endpoints import exchange_for
from turnledger_client.sdk.http_client import AsyncMeteredHttp, SyncMeteredHttp


class _NoWebSockets:
    """WebSockets bypass the HTTP client, so a wrapped client has no address for them."""

    def __str__(self) -> str:
        raise unmetered("a WebSocket connection")

    def __repr__(self) -> str:
        return "<a wrapped client cannot bill a WebSocket connection>"


def wrap(original: Any, meter: Meter, /, **options: Any) -> Any:
    kind = type(original)
    client = kind.copy(original, **options)
    if "X509" in type(getattr(client, "_workload_identity_auth", None)).__name__:
        raise unmetered("X.509 workload identity, which sends through its own HTTP client")
    bases = {base.__name__ for base in kind.__mro__}
    is_openai = bool(bases & {"OpenAI", "AsyncOpenAI"})
    sdk = "azure" if "BaseAzureClient" in bases else "openai" if is_openai else "anthropic"
    is_async = inspect.iscoroutinefunction(client._client.send)
    http = AsyncMeteredHttp if is_async else SyncMeteredHttp
    client._client = http(client._client, meter, functools.partial(exchange_for, sdk))
    client.request = functools.partial(client._client.call, client.request)
    client.copy = client.with_options = functools.partial(wrap, client, meter)
    if is_openai:
        client.websocket_base_url = _NoWebSockets()
    return client
