"""Ids as the outside sees them: a prefix, the tenant's key, and a number within the tenant.

Carrying the key makes every id unique in the deployment and findable without a global index.
"""

import re
import secrets
from datetime import date

USAGE, ENTRY, TOPUP, INVOICE, CORRECTION = "use", "led", "top", "inv", "cor"

_ID = re.compile(r"(use|led|top|inv|cor)_([0-7][0-9a-f]{7})([1-9a-f][0-9a-f]{0,14})")


def public(prefix: str, tenant: int, number: int) -> str:
    return f"{prefix}_{tenant:08x}{number:x}"


def split(text: str) -> tuple[str, int, int] | None:
    """The prefix, tenant key and number, or None if the text is not one of our ids."""
    match = _ID.fullmatch(text)
    return (match[1], int(match[2], 16), int(match[3], 16)) if match else None


def number(text: str, prefix: str, tenant: int) -> int | None:
    """The number in an id of this kind and tenant."""
    parts = split(text)
    return parts[2] if parts and parts[:2] == (prefix, tenant) else None


def new(prefix: str, tenant: int) -> str:
    return public(prefix, tenant, 2**56 + secrets.randbits(59))


def new_topup(tenant: int) -> str:
    return new(TOPUP, tenant)


def invoice(tenant: int, period: date) -> str:
    return f"{INVOICE}_{tenant:08x}{period:%Y%m}"
