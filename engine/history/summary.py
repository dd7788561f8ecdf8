"""A tenant's usage grouped by day, model or end user, read from the rollups."""

from dataclasses import dataclass
from datetime import date

from engine import rollups
from engine.db import Tx
from engine.history.usage import Filter, totals
from engine.money import Nanos
from engine.periods import DAY, month_of, next_month
from engine.tenants import Tenant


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
    rows = tx.tuples(
        f"""SELECT day, item, metered, sum(count), sum(charge) FROM {rollups.facts("all")}
            WHERE value = '' AND day BETWEEN %(start)s AND %(end)s GROUP BY 1, 2, 3""",
        Filter(start, end).params(tenant),
    )
    return [DayOfItem(*row) for row in rows]


def _users(tenant: Tenant, span: Filter) -> tuple[str, dict[str, object]]:
    """Whole months come from the monthly rollup, and only the days around them from the daily."""
    params = span.params(tenant)
    first = next_month(month_of(params["start"] - DAY))
    after = max(month_of(params["end"] + DAY), first)
    sql = f"""(
        SELECT value, count, charge FROM {rollups.facts("user_month")}
        WHERE day >= %(first)s AND day < %(after_months)s
        UNION ALL
        SELECT value, count, charge FROM {rollups.facts("user")}
        WHERE day BETWEEN %(start)s AND %(end)s AND day < %(first)s
        UNION ALL
        SELECT value, count, charge FROM {rollups.facts("user")}
        WHERE day BETWEEN %(after_months)s AND %(end)s) users"""
    return sql, params | {"first": first, "after_months": after}


def top_users(tx: Tx, tenant: Tenant, span: Filter, limit: int) -> list[Group]:
    users, params = _users(tenant, span)
    rows = tx.tuples(
        f"""SELECT value, sum(count), sum(charge) FROM {users}
            GROUP BY value ORDER BY 3 DESC, 1 LIMIT {limit:d}""",
        params,
    )
    return [Group(*row) for row in rows]


def grouped(
    tx: Tx, tenant: Tenant, by: str, span: Filter, after: str | None, limit: int
) -> list[Group]:
    """Days newest first; models and users by name. `after` is the last key already seen, and
    '' for the group with no user."""
    if by != "user":
        key, beyond, order = ("day::text", "<", "DESC") if by == "day" else ("item", ">", "ASC")
        rest = f"AND {key} {beyond} %(last)s" if after is not None else ""
        rows = tx.tuples(
            f"""SELECT {key}, sum(count), sum(charge) FROM {rollups.facts("all")}
                WHERE value = '' AND day BETWEEN %(start)s AND %(end)s {rest}
                GROUP BY 1 ORDER BY 1 {order} LIMIT {limit:d}""",
            span.params(tenant) | {"last": after},
        )
        return [Group(*row) for row in rows]

    # OFFSET 0 keeps the planner on the index by day; by name, it would read every day there is.
    users, params = _users(tenant, span)
    rows = tx.tuples(
        f"""SELECT value, count, charge, sum(count) OVER (), sum(charge) OVER () FROM (
                SELECT value, sum(count) AS count, sum(charge) AS charge FROM {users}
                GROUP BY value OFFSET 0) summed
            WHERE value > %(last)s ORDER BY value LIMIT {limit:d}""",
        params | {"last": after or ""},
    )
    groups = [Group(*row[:3]) for row in rows]
    if after is None:
        everything, named = totals(tx, tenant, span), rows[0][3:] if rows else (0, 0)
        if everything.count > named[0]:
            groups.insert(0, Group(None, everything.count - named[0], everything.charge - named[1]))
    return groups[:limit]
