"""The geometry of a stacked bar chart of spend. `templates/tenant/charts.html` draws it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date
from itertools import groupby

from engine.core.periods import DAY, next_month, previous_month
from engine.money import Nanos
from engine.reporting.revenue import Revenue
from engine.reporting.summary import Breakdown, Group

NAMED_SERIES = 5
_MOST_DAYS, _MOST_WEEKS = 100, 80
_STEPS = 5
_HEIGHT = 10_000
_MOST_LABELS = 6
# What the days of one bar have in common.
_BAR_OF: dict[str, Callable[[date], object]] = {
    "day": date.toordinal,
    "week": lambda day: day.isocalendar().week,
    "month": lambda day: day.month,
}


@dataclass(frozen=True, slots=True)
class Bar:
    """A day, a week or a month, with an amount for each series."""

    start: date
    end: date
    amounts: list[Nanos]
    labelled: bool


@dataclass(frozen=True, slots=True)
class Chart:
    """`series` has the groups' keys, and None for all the rest. `paths` draws each, in a box that
    is `height` high and as wide as there are bars."""

    unit: str
    series: list[str | None]
    bars: list[Bar]
    ticks: list[Nanos]
    paths: list[str]
    height: int = _HEIGHT


def of_breakdown(
    breakdown: Breakdown, top: list[Group], days: Mapping[date, Nanos], start: date, end: date
) -> Chart:
    """The first groups by name, and the rest together. `days` has each day's total."""
    if breakdown.by == "day":
        return stacked({None: days}, start, end)
    series: dict[str | None, Mapping[date, Nanos]] = {}
    series.update(breakdown.daily([group.key for group in top[:NAMED_SERIES]]))
    # A row may have several tags or none, so the other tags are not what these leave.
    if len(top) > NAMED_SERIES and breakdown.by != "tag":
        series[None] = {
            day: total - sum(named.get(day, 0) for named in series.values())
            for day, total in days.items()
        }
    return stacked(series, start, end)


def of_revenue(months: Mapping[date, Revenue], this_month: date) -> Chart:
    """From the first month with usage, but no more than a year and no less than half of one."""
    earlier = [this_month]
    while len(earlier) < 6 or (len(earlier) < 12 and earlier[-1] > min(months)):
        earlier.append(previous_month(earlier[-1]))
    # A bar is the month's revenue, even if that was below cost.
    series: dict[str | None, dict[date, Nanos]] = {
        "Provider cost": {month: min(row.cost, row.from_models) for month, row in months.items()},
        "Margin": {month: max(row.margin, 0) for month, row in months.items()},
    }
    if any(row.metered for row in months.values()):
        series["Meters"] = {month: row.metered for month, row in months.items()}
    return stacked(series, earlier[-1], next_month(this_month) - DAY, "month")


def stacked(
    series: Mapping[str | None, Mapping[date, Nanos]], start: date, end: date, unit: str = ""
) -> Chart:
    """Without a `unit`, the bars are as fine as will fit."""
    days = [start + n * DAY for n in range((end - start).days + 1)]
    if not unit:
        unit = (
            "day"
            if len(days) <= _MOST_DAYS
            else "week"
            if len(days) <= _MOST_WEEKS * 7
            else "month"
        )

    runs = [list(run) for _, run in groupby(days, _BAR_OF[unit])]
    every = -(-len(runs) // _MOST_LABELS)
    bar_of = {day: n for n, run in enumerate(runs) for day in run}
    sums = [[0] * len(series) for _ in runs]
    for index, amounts in enumerate(series.values()):
        for day, amount in amounts.items():
            if day in bar_of:
                sums[bar_of[day]][index] += amount
    bars = [Bar(run[0], run[-1], sums[n], n % every == every // 2) for n, run in enumerate(runs)]
    ticks = _ticks(max(sum(bar.amounts) for bar in bars))
    return Chart(unit, list(series), bars, ticks, _paths(bars, ticks[0]))


def _ticks(peak: Nanos) -> list[Nanos]:
    """Round amounts, from the first that reaches the peak down to zero."""
    least = max(-(-peak // _STEPS), 1)
    power = 10 ** (len(str(least)) - 1)
    step = next(size * power for size in (1, 2, 5, 10) if size * power >= least)
    return [step * n for n in range(max(-(-peak // step), 1), -1, -1)]


def _paths(bars: list[Bar], top: Nanos) -> list[str]:
    # A chart of a few days would otherwise be a few slabs.
    width = min(0.72, len(bars) / 14)
    across = f"{width:.2f}"
    paths: list[list[str]] = [[] for _ in bars[0].amounts]
    for n, bar in enumerate(bars):
        left, below, base = f"{n + (1 - width) / 2:.2f}", 0, _HEIGHT
        for path, amount in zip(paths, bar.amounts, strict=True):
            below += amount
            if height := base - (edge := _HEIGHT - _HEIGHT * below // top):
                path.append(f"M{left} {base}h{across}v{-height}h-{across}z")
            base = edge
    return ["".join(path) for path in paths]
