"""The reference's own words: an example of each request, and what each error code means."""

from typing import Any

_CALL = {"tenant": "acme", "event_id": "chat-42:8", "provider": "openai", "model": "gpt-4o"}
_TURN = _CALL | {
    "usage": {"prompt_tokens": 1200, "completion_tokens": 300},
    "user": "user-1001",
    "tags": ["chat"],
}
_EVENT = {"tenant": "acme", "event_id": "scan-7", "event_type": "page_scanned", "units": 12}

# The body, or else the query, of a request. One that needs neither is left out.
EXAMPLES: dict[str, dict[str, Any]] = {
    "POST /v1/turns": _TURN,
    "POST /v1/turns/batch": {"items": [_TURN | {"event_id": "chat-42:9"}]},
    "POST /v1/events": _EVENT,
    "POST /v1/events/batch": {"items": [_EVENT | {"event_id": "scan-8"}]},
    "POST /v1/holds": _CALL | {"max_input_tokens": 2000, "max_output_tokens": 500},
    "POST /v1/holds/release": {"tenant": "acme", "event_id": "chat-42:8"},
    "POST /v1/tenants": {"id": "globex", "name": "Globex", "timezone": "Europe/Paris"},
    "GET /v1/reports/month-end": {"month": "2025-12"},
    "PATCH /v1/tenants/{tenant}": {"email": "billing@acme.example"},
    "POST /v1/prices": {
        "provider": "own",
        "model": "summariser",
        "per_million": {"input": "0.20", "output": "0.80"},
    },
    "POST /v1/meters": {"event_type": "page_scanned", "unit_price": "0.012"},
    "POST /v1/exchange-rates": {"per_usd": "0.92"},
    "POST /v1/tenants/{tenant}/topups": {"amount": "50"},
    "POST /v1/tenants/{tenant}/portal-links": {"role": "owner"},
    "POST /v1/tenants/{tenant}/budgets": {"period": "day", "user": "*", "amount": "5"},
    "DELETE /v1/tenants/{tenant}/budgets": {"period": "day", "user": "*"},
    "GET /v1/tenants/{tenant}/usage": {"model": "gpt-4o", "limit": 10},
    "GET /v1/tenants/{tenant}/usage/summary": {"by": "user", "tag": "chat"},
}

ERRORS = {
    "unauthorized": "The key is missing, wrong or revoked.",
    "insufficient_balance": "The wallet cannot cover this. Send a turn again after a top-up, "
    "unless the answer has unpaid: true, which means that the server has kept it.",
    "unpaid_turns": "Earlier turns wait for a top-up, and holds are refused until then.",
    "budget_exceeded": "The call could cost more than a budget has left.",
    "suspended": "The tenant is suspended, or has an overdue invoice.",
    "forbidden": "The key lacks the scope, or is tied to one tenant.",
    "not_found": "There is no such tenant or object, or the key may not see it.",
    "method_not_allowed": "The path does not take this method.",
    "timeout": "The request's body did not arrive in time. Send it again.",
    "conflict": "The request contradicts what is stored.",
    "event_conflict": "This event id was billed for another provider, model, meter or count.",
    "too_large": "The request is over 4 MiB.",
    "invalid_request": "Something in the request is wrong. Its field and detail say what.",
    "unknown_model": "The model has no price. Add one, and send the turn again.",
    "unknown_meter": "There is no such meter. Add it, and send the event again.",
    "too_many_attempts": "Wait, and try again later.",
    "internal_error": "A fault on the server. Sending a turn again is safe.",
    "misconfigured": "The deployment needs its operator. The detail says what to do.",
    "unavailable": "The outcome is unknown. Send it again after Retry-After; nothing is billed twice.",
}
