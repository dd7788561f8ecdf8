"""Makes a metered copy of an SDK client. It keeps its type, and shares the connection pool."""

import functools
import inspect
from typing import Any, TypeVar, cast

from turnledger_client.sdk.calls import Scope
from turnledger_client.sdk.plans import unmetered
from turnledger_client.sdk.proxy import AsyncMetered, Metered, SyncMetered

Sdk = TypeVar("Sdk")


class _NoWebSockets:
    """WebSockets bypass the HTTP client, so a wrapped client has no address for them."""

    def __str__(self) -> str:
        raise unmetered("a WebSocket connection")

    def __repr__(self) -> str:
        return "<a wrapped client cannot bill a WebSocket connection>"


def wrap(client: Sdk, scope: Scope) -> Sdk:
    packages = [base.__module__.partition(".")[0] for base in type(client).__mro__]
    sdk = next((name for name in packages if name in ("openai", "anthropic")), None)
    if sdk is None or not all(hasattr(client, name) for name in ("copy", "request", "_client")):
        raise TypeError(f"expected an openai or anthropic client, got {type(client).__name__}")
    return cast(Sdk, _metered_copy(client, scope, sdk))


def _metered_copy(original: Any, scope: Scope, sdk: str, /, **options: Any) -> Any:
    kind = type(original)
    client = kind.copy(original, **options)
    if "X509" in type(getattr(client, "_workload_identity_auth", None)).__name__:
        raise unmetered("X.509 workload identity, which sends through its own HTTP client")
    http = client._client
    # Wrapping a wrapped client replaces its scope, so that nothing is billed twice.
    inner = http.inner if issubclass(type(http), Metered) else http
    is_async = inspect.iscoroutinefunction(inner.send)
    client._client = metered = (AsyncMetered if is_async else SyncMetered)(inner, scope, sdk)
    client.request = functools.partial(metered.call, client.request)
    client.copy = client.with_options = functools.partial(_metered_copy, client, scope, sdk)
    if sdk == "openai":
        client.websocket_base_url = _NoWebSockets()
    return client
