"""Tells a call that certainly cost nothing from one that may have."""

import socket
from collections.abc import Iterator

from turnledger_client.errors import TurnledgerError

# A gateway that gives up waiting does not know whether the model behind it did the work.
_GATEWAY_TIMEOUTS = (504, 524)
# These go by name, since httpx, requests, aiohttp and botocore are not dependencies.
_NEVER_SENT = frozenset(
    {"ConnectError", "ConnectTimeout", "PoolTimeout", "UnsupportedProtocol", "ProxyError"}
    | {"NewConnectionError", "ClientConnectorError", "EndpointConnectionError"}
)
_NO_ANSWER = ("Timeout", "TimeoutError", "ReadError", "RemoteProtocolError", "DisconnectedError")
_BAD_ARGUMENTS = frozenset(
    {"TypeError", "ValueError", "NotImplementedError", "ImportError", "ModuleNotFoundError"}
    | {"UserError", "OpenAIError", "NoCredentialsError", "ParamValidationError"}
)
_MAX_CAUSES = 10


def is_rejection(status: object) -> bool:
    return isinstance(status, int) and 300 <= status < 600 and status not in _GATEWAY_TIMEOUTS


def cost_nothing(error: BaseException) -> bool:
    """Whether the provider refused the call, or was never reached."""
    rejected = False
    for cause in _causes(error):
        name = type(cause).__name__
        if isinstance(cause, ConnectionRefusedError | socket.gaierror) or name in _NEVER_SENT:
            return True
        status = _status(cause)
        if name.endswith(_NO_ANSWER):
            rejected = False
        elif status and _is_litellm(cause):
            # LiteLLM also gives a status to failures that had none, so their cause decides.
            rejected = is_rejection(status) and status != 408
        elif status:
            return is_rejection(status)
    return rejected


def is_bad_call(error: BaseException) -> bool:
    """Whether a framework turned the call down itself, before it made a request."""
    is_plain = type(error).__name__ in _BAD_ARGUMENTS and error.__cause__ is None
    return isinstance(error, TurnledgerError) or (is_plain and not _status(error))


def _is_litellm(error: BaseException) -> bool:
    return type(error).__module__.startswith("litellm")


def _causes(error: BaseException) -> Iterator[BaseException]:
    cause: BaseException | None = error
    for _ in range(_MAX_CAUSES):
        if cause is None:
            return
        yield cause
        # urllib and requests carry the cause as a reason or an argument, and LiteLLM as context.
        context = cause.__context__ if _is_litellm(cause) else None
        wrapped = (cause.__cause__, getattr(cause, "reason", None), *cause.args[:1], context)
        cause = next((each for each in wrapped if isinstance(each, BaseException)), None)


def _status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        found = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
    else:
        found = [getattr(response, "status_code", None)]
    found = [getattr(error, "status_code", None), *found]
    found += [getattr(error, name, None) for name in ("status", "code")]
    return next((each for each in found if isinstance(each, int) and 100 <= each < 600), None)
