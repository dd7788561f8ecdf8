"""Moments in their common spellings. What could be two different moments is never guessed."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone
from functools import lru_cache
from zoneinfo import ZoneInfo

from dateutil.parser import parserinfo

from engine.errors import Invalid
from portal import form_values
from portal.importer.options import BadRow, Unclear, Unsettled, quote

_ORDERS = ("dmy", "mdy", "ymd")
_MAX_CHARACTERS = 80
_ISO = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:[0-5]\d)?", re.A)
_COMPACT = re.compile(r"\d{8}(T\d{4}(\d\d(\.\d+)?)?(Z|[+-]\d\d(:?\d\d)?)?)?", re.A)
_UNIX = re.compile(r"(\d{10})(?:[.,](\d+)|((?:\d{3}){0,3}))", re.A)
_SERIAL = re.compile(r"\d{5}([.,]\d+)?", re.A)
_CLOCK = re.compile(
    r"(?:T|\bat |\b)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<part>\d+))?)?"
    r"(?: ?(?P<half>[ap])\.?m\b\.?)?"
    r"(?: ?(?:UTC|GMT)?(?P<sign>[+-])(?P<hours>\d\d?)(?::?(?P<minutes>[0-5]\d))?"
    r"(?: UTC| \([a-z ]+\))?| ?(?P<name>[a-z]{1,5}))?(?P<year> \d{4})?$",
    re.A | re.I,
)
_NUMERIC = re.compile(r"(\d{1,4})(?:[-/.] ?| )(\d\d?)(?:[-/.] ?| )(\d{1,4})\.?", re.A)
_WORDS = parserinfo()
# Spreadsheets count days from here.
_DAY_ZERO = date(1899, 12, 30)


@lru_cache(maxsize=4096)
def _days(text: str, this_year: int) -> dict[str, date]:
    """The date under each order that allows one; under "" when the spelling fixes the order."""
    if not (match := _NUMERIC.fullmatch(text)):
        # The parser below drops what it takes for a time, so only a date may reach it.
        words = re.findall(r"[^\W\d]+", text)
        known = all(
            _WORDS.month(word) or _WORDS.weekday(word) is not None or _WORDS.jump(word)
            for word in words
        )
        numbers = len(re.findall(r"\d+", text))
        if known and numbers == 2 and any(map(_WORDS.month, words)) and ":" not in text:
            with suppress(Invalid):
                return {"": form_values.day(text, "occurred_at")}
        return {}
    found: dict[str, date] = {}
    for order in _ORDERS:
        parts = dict(zip(order, match.groups(), strict=True))
        if len(parts["y"]) in (2, 4) and len(parts["d"]) <= 2 and len(parts["m"]) <= 2:
            year = int(parts["y"]) + (2000 if len(parts["y"]) == 2 else 0)
            with suppress(ValueError):
                found[order] = date(year, int(parts["m"]), int(parts["d"]))
    if len(match[1]) == 4:
        return {"": found["ymd"]} if found else {}
    # A two-digit year may stand at either end, but only a recent one can be billed.
    return {o: day for o, day in found.items() if 0 <= this_year - day.year <= 2} or found


class Times:
    """Learns the file's order of day and month from the dates that allow only one."""

    def __init__(self, zone: ZoneInfo | None, order: str | None, now: datetime) -> None:
        self._zone, self._order, self._year = zone, order, now.year
        self._possible = set(_ORDERS)
        self._settled = False

    def settle(self) -> None:
        """Every value has been seen, so the evidence may now be used."""
        self._settled = True

    def read(self, text: str) -> datetime:
        try:
            if len(text) > _MAX_CHARACTERS:
                raise ValueError(text)
            if _ISO.fullmatch(text) or _COMPACT.fullmatch(text):
                moment, name = datetime.fromisoformat(text), None
            else:
                moment, name = self._spelled(" ".join(text.split()))
            return (moment if moment.tzinfo else self._place(moment, name, text)).astimezone(UTC)
        except ValueError, OverflowError:
            raise BadRow(
                f"occurred_at {quote(text)} is not a date and time; "
                "write it like 2026-11-30T14:05:00Z"
            ) from None

    def _spelled(self, text: str) -> tuple[datetime, str | None]:
        """The moment, with no zone unless it has an offset, and any abbreviation of a zone."""
        if match := _UNIX.fullmatch(text):
            part = timedelta(microseconds=_microseconds(match[2] or match[3]))
            return datetime.fromtimestamp(int(match[1]), UTC) + part, None
        if _SERIAL.fullmatch(text):
            seconds = round(float(text.replace(",", ".")) * 86_400)
            return datetime.combine(_DAY_ZERO, time()) + timedelta(seconds=seconds), None
        if not (clock := _CLOCK.search(text)):
            return datetime.combine(self._day(text), time()), None

        hour, name = int(clock["hour"]), clock["name"] and clock["name"].upper()
        if clock["half"]:
            if hour > 12:
                raise ValueError(text)
            hour = hour % 12 + (12 if clock["half"] in "pP" else 0)
        zone = UTC if name in ("Z", "UTC", "GMT", "UT") else None
        if clock["sign"]:
            offset = timedelta(hours=int(clock["hours"]), minutes=int(clock["minutes"] or 0))
            zone = timezone(-offset if clock["sign"] == "-" else offset)
        minute, second = int(clock["minute"]), int(clock["second"] or 0)
        of_day = time(hour, minute, second, _microseconds(clock["part"]), zone)
        day = self._day(text[: clock.start()].strip(" ,") + (clock["year"] or ""))
        return datetime.combine(day, of_day), name

    def _day(self, text: str) -> date:
        days = _days(text, self._year)
        if "" in days:
            return days[""]
        if not days:
            raise ValueError(text)
        if self._order:
            if self._order not in days:
                raise Unclear(f"occurred_at {quote(text)} does not fit --date-order {self._order}")
            return days[self._order]
        readings = set(days.values())
        if not self._settled:
            self._possible.intersection_update(days)
        elif len(readings) > 1:
            readings = {days[order] for order in self._possible & days.keys()}
        if len(readings) != 1:
            fixes = (f"--date-order {order} for {day:%d %B %Y}" for order, day in days.items())
            raise Unsettled(f"occurred_at {quote(text)} is ambiguous: give {' or '.join(fixes)}")
        return readings.pop()

    def _place(self, local: datetime, name: str | None, text: str) -> datetime:
        if (zone := self._zone) is None:
            lack = f"names its zone only as {name}" if name else "has no time zone"
            raise Unclear(
                f"occurred_at {quote(text)} {lack}: give --timezone, such as UTC or Europe/Berlin"
            )
        first, second = local.replace(tzinfo=zone), local.replace(tzinfo=zone, fold=1)
        if first.utcoffset() == second.utcoffset() and name is None:
            return first
        if first.timestamp() > second.timestamp():
            cause = f"never happened in {zone.key}, as the clocks went forward"
        else:
            fitting = [each for each in (first, second) if name in (None, each.tzname())]
            if len({each.utcoffset() for each in fitting}) == 1:
                return fitting[0]
            cause = f"happened twice in {zone.key}, as the clocks went back"
            if not fitting:
                cause = f"is in {name}, which {zone.key} did not keep then"
        raise Unclear(
            f"occurred_at {quote(text)} {cause}: correct --timezone, or write the time with its "
            f"offset, such as {first.isoformat()}"
        )


def _microseconds(digits: str | None) -> int:
    return int(digits[:6].ljust(6, "0")) if digits else 0
