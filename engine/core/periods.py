"""Days and months in a tenant's time zone. A month is named by its first day."""

import re
from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from engine.errors import Invalid

DAY = timedelta(days=1)


def utcnow() -> datetime:
    return datetime.now(UTC)


def day_of(moment: datetime, zone: ZoneInfo) -> date:
    return moment.astimezone(zone).date()


def start_of(day: date, zone: ZoneInfo) -> datetime:
    return datetime.combine(day, time(), zone).astimezone(UTC)


def month_of(day: date) -> date:
    return day.replace(day=1)


def next_month(month: date) -> date:
    return month_of(month + timedelta(days=32))


def previous_month(month: date) -> date:
    return month_of(month - DAY)


def parse_month(text: str, field: str = "period") -> date:
    match = re.fullmatch(r"(2[0-9]{3})[-/.]?(0?[1-9]|1[0-2])", text.strip())
    if not match:
        raise Invalid(f"{field} must be a month such as 2026-11", field)
    return date(int(match[1]), int(match[2]), 1)
