"""Why a call may not go ahead. None of these is raised once the provider has answered."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any


class TurnledgerError(Exception):
    pass


class Unavailable(TurnledgerError):
    """The server gave no usable answer, so the guard fails closed."""

    def __init__(self, message: str, retry_after: float = 0, maybe_received: bool = True) -> None:
        super().__init__(message)
        self.retry_after, self.maybe_received = retry_after, maybe_received


class SpoolError(TurnledgerError):
    """The spool cannot be written, so a completed turn could be lost."""


class Unmetered(TurnledgerError):
    """A call may cost money, and cannot be billed."""


class NoTenant(TurnledgerError):
    """A metered call was made with nobody to pay for it."""


class Taken(TurnledgerError):
    """The event id belongs to another attempt."""


class AlreadyHeld(Taken):
    pass


class AlreadyBilled(Taken):
    pass


class _Problem(TurnledgerError):
    def __init__(self, status: int, problem: Mapping[str, Any]) -> None:
        super().__init__(status, problem)
        self.status = status
        self.code: str = problem.get("code", "")
        self.detail: str = problem.get("detail", "")
        self.field: str | None = problem.get("field")

    def __str__(self) -> str:
        return f"{self.code}: {self.detail}"


class RequestError(_Problem):
    """A wrong key, an unknown tenant or model, or an invalid field."""


class Refused(_Problem):
    """The tenant may not spend this much now."""

    def __init__(self, status: int, problem: Mapping[str, Any]) -> None:
        super().__init__(status, problem)
        required, available = problem.get("required"), problem.get("available")
        self.required = None if required is None else Decimal(required)
        self.available = None if available is None else Decimal(available)


class InsufficientBalance(Refused):
    pass


class UnpaidTurns(Refused):
    pass


class BudgetExceeded(Refused):
    pass


class Suspended(Refused):
    pass


_REFUSALS = {
    "insufficient_balance": InsufficientBalance,
    "unpaid_turns": UnpaidTurns,
    "budget_exceeded": BudgetExceeded,
    "suspended": Suspended,
}


def from_problem(status: int, problem: Mapping[str, Any]) -> TurnledgerError:
    if status == 402:
        return _REFUSALS.get(problem.get("code", ""), Refused)(status, problem)
    return RequestError(status, problem)
