"""Bills the callers of a LiteLLM proxy. Its configuration needs one line:

    litellm_settings:
      callbacks: turnledger_client.integrations.litellm_proxy.billing

It reads TURNLEDGER_URL and TURNLEDGER_API_KEY, and optionally TURNLEDGER_DEFAULT_OUTPUT_TOKENS.
"""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

import litellm
from fastapi import HTTPException
from litellm.integrations.custom_logger import CustomLogger

from turnledger_client import Refused, RequestError, Turnledger, TurnledgerError, Unmetered
from turnledger_client.integrations import litellm as litellm_sdk
from turnledger_client.names import is_name
from turnledger_client.runs import current_block
from turnledger_client.transport import Json
from turnledger_client.usage import field

log = logging.getLogger("turnledger")

TENANT_FIELD = "turnledger_tenant"

_HEALTH_CHECK_TAG = "litellm-internal-health-check"
# These routes forward a request as it is, past the functions that are metered.
_UNMETERED_ROUTES = ("pass_through", "passthrough", "realtime", "websocket")


def tenant_of(key: Any) -> str | None:
    """The team decides for its keys, since its members can write their own keys' metadata."""
    if key.team_id:
        return str(field(key.team_metadata, TENANT_FIELD) or key.team_id)
    tenant = field(key.metadata, TENANT_FIELD)
    return None if tenant is None else str(tenant)


def _http_error(status: int, code: str, message: str) -> HTTPException:
    error = HTTPException(status, {"error": message})
    # The proxy copies these into the body of its answer.
    vars(error).update(message=message, type=code, param=None)
    return error


class ProxyBilling(CustomLogger):
    def __init__(self, ledger: Turnledger, **options: Any) -> None:
        """`options` are those of `Turnledger.wrap`."""
        super().__init__()
        self._ledger = ledger
        ledger.wrap(litellm, **options)
        litellm_sdk.around_calls(self._answer_in_http)

    async def async_pre_call_hook(
        self, user_api_key_dict: Any, cache: Any, data: Json, call_type: Any
    ) -> None:
        if any(word in str(call_type) for word in _UNMETERED_ROUTES):
            raise _http_error(400, "unmetered", "This route cannot be billed, so it is closed.")
        if not is_name(tenant := tenant_of(user_api_key_dict)):
            message = f"This key has no tenant to bill: it needs a team, or {TENANT_FIELD}."
            raise _http_error(403, "no_tenant", message)
        user = user_api_key_dict.end_user_id
        # These blocks end with the task that serves the request. The first hides any that the
        # task inherited from an earlier request on its connection.
        self._ledger.unbilled().__enter__()
        self._ledger.paying(str(tenant), user=user if is_name(user) else None).__enter__()

    @contextlib.contextmanager
    def _answer_in_http(self, options: Json) -> Iterator[None]:
        tags = field(options.get("litellm_metadata") or options.get("metadata"), "tags") or ()
        is_health_check = current_block() is None and _HEALTH_CHECK_TAG in tags
        try:
            with self._ledger.unbilled() if is_health_check else contextlib.nullcontext():
                yield
        except Refused as refusal:
            raise _http_error(402, refusal.code, refusal.detail) from refusal
        except Unmetered as error:
            log.warning("a request was refused: %s", error)
            raise _http_error(400, "unmetered", "This kind of request cannot be billed.") from error
        except TurnledgerError as error:
            # The cause names the operator's servers and prices, so only the log gets it.
            log.error("a request was refused: %s", error)
            if isinstance(error, RequestError) and error.field == "max_output_tokens":
                raise _http_error(400, error.code, "The output limit is out of range.") from error
            if isinstance(error, RequestError) and error.status in (404, 422):
                message = "Billing is not set up for this key or this model."
                raise _http_error(403, error.code, message) from error
            raise _http_error(503, "billing_unavailable", "Billing is unavailable.") from error


def __getattr__(name: str) -> ProxyBilling:
    """`billing` is made when the proxy asks for it, so that importing changes nothing."""
    if name != "billing":
        raise AttributeError(name)
    limit = os.environ.get("TURNLEDGER_DEFAULT_OUTPUT_TOKENS")
    billing = ProxyBilling(Turnledger(), default_output_tokens=int(limit) if limit else None)
    globals()[name] = billing
    return billing
