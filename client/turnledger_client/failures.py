"""Tells a call that certainly cost nothing from one that may have."""

import socket

# A gateway that gives up waiting says nothing about the model behind it.
_GATEWAY_TIMEOUTS = (504, 524)
# By name, since httpx, requests, aiohttp and botocore are none of them dependencies.
_NEVER_SENT = frozenset(
    {"ConnectError", "ConnectTimeout", "PoolTimeout", "UnsupportedProtocol", "ProxyError"}
    | {"NewConnectionError", "ClientConnectorError", "EndpointConnectionError"}
)
_MAX_CAUSES = 10


def is_rejection(status: object) -> bool:
    return isinstance(status, int) and 300 <= status < 600 and status not in _GATEWAY_TIMEOUTS


def cost_nothing(error: BaseException) -> bool:
    """Whether the provider refused the call, or was never reached."""
    cause: BaseException | None = error
    for _ in range(_MAX_CAUSES):
        if cause is None:
            break
        if isinstance(cause, ConnectionRefusedError | socket.gaierror):
            return True
        if type(cause).__name__ in _NEVER_SENT:
            return True
        if status := _status(cause):
            return is_rejection(status)
        # urllib and requests carry the cause as a reason or an argument.
        wrapped = (cause.__cause__, getattr(cause, "reason", None), *cause.args[:1])
        cause = next((each for each in wrapped if isinstance(each, BaseException)), None)
    return False


def _status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        found = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
    else:
        found = [getattr(response, "status_code", None)]
    found += [getattr(error, name, None) for name in ("status_code", "status", "code")]
    return next((each for each in found if isinstance(each, int) and 100 <= each < 600), None)
