"""Bills LLM calls through a turnledger server, exactly once."""

from turnledger_client.errors import (
    AlreadyBilled,
    AlreadyHeld,
    BudgetExceeded,
    InsufficientBalance,
    NoTenant,
    Refused,
    RequestError,
    SpoolError,
    Suspended,
    Taken,
    TurnledgerError,
    Unavailable,
    Unmetered,
    UnpaidTurns,
)
from turnledger_client.ledger import Turnledger
from turnledger_client.outcomes import Outcome, Receipt, Rejected, Released, Spooled, Unpaid
from turnledger_client.runs import Run
from turnledger_client.spool import Entry, Spool
from turnledger_client.turn import Turn

__all__ = [
    "AlreadyBilled",
    "AlreadyHeld",
    "BudgetExceeded",
    "Entry",
    "InsufficientBalance",
    "NoTenant",
    "Outcome",
    "Receipt",
    "Refused",
    "Rejected",
    "Released",
    "RequestError",
    "Run",
    "Spool",
    "SpoolError",
    "Spooled",
    "Suspended",
    "Taken",
    "Turn",
    "Turnledger",
    "TurnledgerError",
    "Unavailable",
    "Unmetered",
    "Unpaid",
    "UnpaidTurns",
]
