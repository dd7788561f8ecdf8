"""What the operator says about a file, and the two ways in which reading it can fail."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from zoneinfo import ZoneInfo

from engine.errors import Invalid


@dataclass(frozen=True, slots=True)
class Options:
    encoding: str = "utf-8-sig"
    timezone: ZoneInfo | None = None
    date_order: str | None = None
    decimal_mark: str | None = None
    mapped: Mapping[str, str] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    tenant: str | None = None
    provider: str | None = None
    model: str | None = None
    meter: str | None = None


class BadRow(Invalid):
    """This row cannot be charged. The others can."""


class Unclear(Invalid):
    """The file may not mean what it seems to, so none of it is charged."""


class Unsettled(Unclear):
    """A value has two readings, and other rows may yet show which is meant."""


def quote(value: object) -> str:
    """Text from a file, short and safe to print on a terminal."""
    text = str(value)
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:60])
    return f"“{shown}{'…' if len(text) > 60 else ''}”"
