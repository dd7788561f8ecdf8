"""A tenant's usage grouped by day, model or end user, read from the rollups."""

from dataclasses import dataclass
from datetime import date

from engine.core.database import Tx
from engine.core.models.tenants import Tenant
from engine.core.periods import DAY, month_of
from engine.money import Nanos
from engine.reporting import rollups
from engine.reporting.usage import Filter


@dataclass(frozen=True, slots=True)
class Group:
    """`key` is None for the usage that names no end user."""

    key: str | None
    count: int
    charge: Nanos


@dataclass(frozen=True, slots=True)
class DayOfItem:
    day: date
    item: str
    metered: bool
    count: int
    charge: Nanos


def by_day_and_item(tx: Tx, tenant: Tenant, start: date, end: date) -> list[DayOfItem]:
    rows = tx.plain.tuples(
        f"""SELECT day, item, metered, sum(count), sum(charge) FROM {rollups.facts("all")}
            WHERE value = '' AND day BETWEEN %(start)s AND %(end)s GROUP BY 1, 2, 3""",
        Filter(start, end).params(tenant),
    )
    return [DayOfItem(*row) for row in rows]


def top_users(tx: Tx, tenant: Tenant, since_month: date, limit: int) -> list[Group]:
    rows = tx.plain.tuples(
        f"""SELECT value, sum(count), sum(charge) FROM {rollups.facts("user_month")}
            WHERE value > '' AND day >= %(month)s GROUP BY value ORDER BY 3 DESC, 1 LIMIT {limit:d}""",
        {"tenant": tenant.key, "month": since_month},
    )
    return [Group(*row) for row in rows]


def grouped(
    tx: Tx, tenant: Tenant, by: str, span: Filter, after: str | None, limit: int
) -> list[Group]:
    """Days newest first; models and users by name. `after` is the last key already seen, and
    '' for the group with no user."""
    params = span.params(tenant)
    if by == "user":
        sql = _by_user(params["start"], params["end"], after is not None, limit)
    else:
        key, beyond, order = ("day::text", "<", "DESC") if by == "day" else ("item", ">", "ASC")
        rest = f"AND {key} {beyond} %(last)s" if after is not None else ""
        sql = f"""SELECT {key}, sum(count), sum(charge) FROM {rollups.facts("all")}
                  WHERE value = '' AND day BETWEEN %(start)s AND %(end)s {rest}
                  GROUP BY 1 ORDER BY 1 {order} LIMIT {limit:d}"""
    return [Group(*row) for row in tx.plain.tuples(sql, params | {"last": after})]


def _by_user(start: date, end: date, continued: bool, limit: int) -> str:
    """Names are walked in order and summed one by one, so a page costs the same among any number."""
    rest = "AND value > %(last)s" if continued else ""
    parts = " UNION ALL ".join(
        f"""SELECT {sign}count AS count, {sign}charge AS charge FROM {rollups.rolled(facet)}
            WHERE value = names.value AND day >= '{since}' AND day < '{until}'"""
        for facet, sign, since, until in _cover(start, end + DAY)
    )
    return f"""
        SELECT nullif(value, ''), sum(count), sum(charge) FROM ((
            SELECT value, count, charge FROM (
                SELECT DISTINCT value FROM {rollups.rolled("user_month")}
                WHERE day BETWEEN '{month_of(start)}' AND %(end)s {rest} ORDER BY value
            ) names, LATERAL (
                SELECT sum(count) AS count, sum(charge) AS charge FROM ({parts}) parts
            ) sums WHERE count > 0 ORDER BY value LIMIT {limit:d})
            UNION ALL
            SELECT value, count, charge FROM {rollups.unrolled("user_day")}
            WHERE day BETWEEN %(start)s AND %(end)s {rest}
        ) page GROUP BY value ORDER BY value LIMIT {limit:d}"""


def _cover(since: date, until: date) -> list[tuple[str, str, date, date]]:
    """The fewest rollup rows that make up a span: the nearest whole months, with the days at
    each end added or taken away."""
    first, last = month_of(since + 14 * DAY), month_of(until + 14 * DAY)
    if abs(first - since) + abs(until - last) >= until - since:
        return [("user_day", "+", since, until)]
    return [("user_month", "+", first, last)] + [
        ("user_day", "+" if a < b else "-", min(a, b), max(a, b))
        for a, b in [(since, first), (last, until)]
        if a != b
    ]
