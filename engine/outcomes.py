"""What becomes of each turn, event, hold and release."""

from datetime import datetime

from msgspec import Struct

from engine.errors import Problem
from engine.money import Nanos


class Receipt(Struct, frozen=True, gc=False):
    """`ledger_entry_id` and `balance` are None for postpaid usage, and `tokens` for an event."""

    usage_id: str
    ledger_entry_id: str | None
    charge: Nanos
    balance: Nanos | None
    estimated: bool
    tokens: tuple[int, int, int, int] | None


class Billed(Struct, frozen=True, gc=False):
    receipt: Receipt


class Duplicate(Struct, frozen=True, gc=False):
    """The id was billed before. `differs_in` names a field if that was for other work."""

    receipt: Receipt
    differs_in: str | None = None


class Refused(Struct, frozen=True, gc=False):
    """Nothing was charged or held. `unpaid` says that the turn is kept for collection."""

    code: str
    detail: str
    field: str | None = None
    required: Nanos | None = None
    available: Nanos | None = None
    unpaid: bool = False

    @classmethod
    def because(cls, problem: Problem) -> Refused:
        return cls(problem.code, problem.detail, problem.field)


class Held(Struct, frozen=True, gc=False):
    """`available` is None for a postpaid tenant."""

    amount: Nanos
    available: Nanos | None
    expires_at: datetime


class Taken(Struct, frozen=True, gc=False):
    """Another attempt has the id: `state` is "held" or "billed". Do not call the provider."""

    state: str


class Released(Struct, frozen=True, gc=False):
    found: bool


class Locked(Struct, frozen=True, gc=False):
    """Another transaction has the wallet, and the caller chose not to wait."""


# Plain unions, so that a caller can give them to `isinstance`.
DebitOutcome = Billed | Duplicate | Refused
GuardOutcome = Held | Taken | Released | Refused
Outcome = DebitOutcome | GuardOutcome
