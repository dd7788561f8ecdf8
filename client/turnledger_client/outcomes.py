"""What became of a report. These are returned, not raised, as the call has been made."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any


@dataclass(frozen=True, slots=True)
class Receipt:
    """Billed, now or (`duplicate`) by an earlier report."""

    usage_id: str
    charge: Decimal
    balance: Decimal | None
    estimated: bool
    duplicate: bool


@dataclass(frozen=True, slots=True)
class Unpaid:
    """The server keeps the turn and collects it after the next top-up."""

    required: Decimal


@dataclass(frozen=True, slots=True)
class Rejected:
    """The server will not take it as it is. It stays in the spool until someone acts."""

    status: int
    code: str
    detail: str


@dataclass(frozen=True, slots=True)
class Spooled:
    """It is on disk, and is sent when the server answers again."""


@dataclass(frozen=True, slots=True)
class Released:
    """The hold was given up, and nothing is charged."""


Outcome = Receipt | Unpaid | Rejected | Spooled | Released


def read_outcome(status: int, body: dict[str, Any]) -> Outcome:
    if status in (200, 201) and "usage_id" in body:
        balance = None if body["balance"] is None else Decimal(body["balance"])
        charge = Decimal(body["charge"])
        return Receipt(body["usage_id"], charge, balance, body["estimated"], body["duplicate"])
    if status == 402 and body.get("unpaid"):
        return Unpaid(Decimal(body["required"]))
    if status in (402, 404, 409, 413, 422) and "code" in body:
        return Rejected(status, body["code"], body.get("detail", ""))
    # A wrong key or a server fault is not the report's doing, so it is sent again later.
    return Spooled()
