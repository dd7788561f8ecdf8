"""Failures that a caller can act on. Each has a stable code and a message that names the cause."""


class Problem(Exception):
    code = "invalid_request"

    def __init__(self, detail: str, field: str | None = None) -> None:
        super().__init__(detail)
        self.detail = detail
        self.field = field


class Invalid(Problem):
    """The input is malformed or past a limit."""


class UnknownModel(Problem):
    code = "unknown_model"


class UnknownMeter(Problem):
    code = "unknown_meter"


class NotFound(Problem):
    code = "not_found"


class Conflict(Problem):
    code = "conflict"


class Unavailable(Problem):
    """PostgreSQL or Stripe did not answer. Trying again is safe."""

    code = "unavailable"


class Misconfigured(Problem):
    """The deployment needs the operator; the message says what to do."""

    code = "misconfigured"
