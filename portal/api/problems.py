"""Errors as problem documents, and the check of a bearer key."""

from http import HTTPStatus

from engine import errors
from portal.accounts.keys import Key
from portal.api.schemas import Problem

MAX_BODY_BYTES = 4 * 1024 * 1024
CONTENT_TYPE = "application/problem+json"

STATUSES = {
    "unauthorized": 401,
    "insufficient_balance": 402,
    "unpaid_turns": 402,
    "budget_exceeded": 402,
    "suspended": 402,
    "forbidden": 403,
    "not_found": 404,
    "method_not_allowed": 405,
    "timeout": 408,
    "conflict": 409,
    "event_conflict": 409,
    "too_large": 413,
    "invalid_request": 422,
    "unknown_model": 422,
    "unknown_meter": 422,
    "too_many_attempts": 429,
    "internal_error": 500,
    "misconfigured": 503,
    "unavailable": 503,
}


class Unauthorized(errors.Problem):
    code = "unauthorized"


class Forbidden(errors.Problem):
    code = "forbidden"


class OnlyPost(errors.Problem):
    code = "method_not_allowed"

    def __init__(self) -> None:
        super().__init__("this path takes POST only")


class TooLarge(errors.Problem):
    code = "too_large"

    def __init__(self) -> None:
        super().__init__("a request may be at most 4 MiB")


def document(
    code: str, detail: str, field: str | None = None, status: int | None = None
) -> Problem:
    status = status or STATUSES[code]
    problem = Problem("about:blank", HTTPStatus(status).phrase, status, code, detail)
    if field:
        problem.field = field
    return problem


def of(error: errors.Problem) -> Problem:
    if isinstance(error, errors.Unavailable):
        # Its own words may name hosts, and are for the log.
        return document(error.code, "the service cannot answer just now; sending again is safe")
    return document(error.code, error.detail, error.field)


def headers(status: int) -> dict[str, str]:
    if status == 401:
        return {"www-authenticate": "Bearer"}
    if status == 405:
        return {"allow": "POST"}
    return {"retry-after": "1"} if status in (429, 503) else {}


def bearer(authorization: str) -> str:
    scheme, _, secret = authorization.strip().partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


def authorise(key: Key | None, scope: str | None) -> Key:
    if key is None:
        raise Unauthorized("send a live API key as `Authorization: Bearer KEY`")
    if scope is not None and scope not in key.scopes:
        raise Forbidden(f"this needs a key with the {scope} scope")
    return key
