"""Sums of a tenant's usage under any filter, from the rollups. Read them in one snapshot."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Literal, NamedTuple

from sqlalchemy import func, literal, select

from engine.core.database import Tx
from engine.core.models.books import Usage
from engine.core.models.tenants import Tenant
from engine.core.periods import DAY, month_of
from engine.money import Nanos
from engine.reporting import rollups
from engine.reporting.filters import FIRST_DAY, NO_USER, Filter

type By = Literal["day", "model", "user", "tag"]


class Sum(NamedTuple):
    """`key` is an item as rows spell it, an end user or a tag; by day it is empty."""

    key: str
    day: date
    events: int
    charge: Nanos


@dataclass(frozen=True, slots=True)
class _Term:
    """Rollup rows to add or take away. `keys` has the key that each of their values counts for."""

    facet: str
    keys: dict[str, str]
    since: date
    until: date
    items: Sequence[str] | None
    sign: int = 1


def sums(
    tx: Tx,
    tenant: Tenant,
    wanted: Filter,
    by: By,
    only: Sequence[str] | None = None,
    *,
    daily: bool = False,
) -> list[Sum]:
    """The sum for each key or, if `daily`, for each key and day. A key may come several times.

    By user or by tag, `only` names the ones to sum. A row counts under each of its tags.
    """
    if wanted.event_id is not None or wanted.claim:
        found = _from_rows(tx, tenant, wanted, by)
        return [each for each in found if only is None or each.key in only]

    def chosen(dimension: By, filtered: str | None) -> Sequence[str] | None:
        if by != dimension:
            return None if filtered is None else [filtered]
        if filtered is not None:
            return [filtered] if only is None or filtered in only else []
        return names(tx, tenant, wanted, dimension) if only is None else only

    users, tags = chosen("user", wanted.user), chosen("tag", wanted.tag)
    return [
        each
        for term in _terms(tx, wanted, by, users, tags, daily)
        for each in _read(tx, tenant, wanted, term, by, daily)
    ]


def names(
    tx: Tx,
    tenant: Tenant,
    wanted: Filter,
    by: By,
    after: str | None = None,
    limit: int | None = None,
) -> list[str]:
    """The tags, or the end users, that may have usage in the filter's days, in order. `NO_USER`
    comes first, and does not count against the limit."""
    facet, since = ("tag", wanted.since) if by == "tag" else ("user_month", month_of(wanted.since))
    found = tx.plain.column(
        f"""SELECT DISTINCT value FROM {rollups.facts(facet)}
            WHERE day >= %(since)s AND day < %(until)s {"" if after is None else "AND value > %(after)s"}
            ORDER BY value LIMIT %(limit)s""",
        {
            "tenant": tenant.key,
            "since": since,
            "until": wanted.until,
            "after": after,
            "limit": limit,
        },
    )
    return [NO_USER, *found] if by == "user" and after is None else found


def _terms(
    tx: Tx,
    wanted: Filter,
    by: By,
    users: Sequence[str] | None,
    tags: Sequence[str] | None,
    daily: bool,
) -> list[_Term]:
    def key(user: str, tag: str = "") -> str:
        return user if by == "user" else tag if by == "tag" else ""

    def term(facet: str, keys: dict[str, str]) -> _Term:
        return _Term(facet, keys, wanted.since, wanted.until, wanted.items)

    if users is None:
        if tags is None:
            return [term("all", {"": ""})]
        return [term("tag", {tag: key("", tag) for tag in tags})]

    def in_detail(whose: Sequence[str]) -> _Term:
        if tags is None:
            return term("user", {user: key(user) for user in whose})
        pairs = _pairs(tx, whose, tags) if whose else []
        return term("user_tag", {value: key(user, tag) for value, user, tag in pairs})

    by_item = by == "model" or wanted.items is not None or wanted.flags
    if tags is not None and (by_item or by == "tag"):
        return [in_detail(users)]
    # The coarser facets have only the usage that names an end user.
    named = {user: key(user) for user in users if user != NO_USER}
    if tags is not None:
        days, months = in_detail([*named]), replace(term("user_tag_month", named), items=tags)
    elif by_item:
        days, months = term("user", named), term("user_item_month", named)
    else:
        days, months = term("user_day", named), term("user_month", named)
    nobody = in_detail([NO_USER] if NO_USER in users else [])
    return [nobody, *([days] if daily else _by_months(days, months))]


def _by_months(days: _Term, months: _Term) -> list[_Term]:
    """The fewest rollup rows that make up a span: the nearest whole months, with the days at
    each end added or taken away."""
    first, last = month_of(days.since + 14 * DAY), month_of(days.until + 14 * DAY)
    if abs(first - days.since) + abs(days.until - last) >= days.until - days.since:
        return [days]
    return [replace(months, since=first, until=last)] + [
        replace(days, since=min(a, b), until=max(a, b), sign=1 if a < b else -1)
        for a, b in [(days.since, first), (last, days.until)]
        if a != b
    ]


def _pairs(tx: Tx, users: Sequence[str], tags: Sequence[str]) -> list[tuple[str, str, str]]:
    return tx.plain.tuples(
        f"""SELECT {rollups.user_and_tag("u", "t")}, u, t
            FROM unnest(%s::text[]) u, unnest(%s::text[]) t""",
        [list(users), list(tags)],
    )


def _read(tx: Tx, tenant: Tenant, wanted: Filter, term: _Term, by: By, daily: bool) -> list[Sum]:
    if not term.keys:
        return []
    where, params = rollups.within(term.since, term.until, term.items, wanted.flags)
    one_key = len(set(term.keys.values())) == 1
    column = "item" if by == "model" else "NULL::text" if one_key else "value"
    rows = tx.plain.tuples(
        f"""SELECT {column}, {"day" if daily else "NULL::date"}, sum(count)::bigint, sum(charge)
            FROM {rollups.facts(term.facet)}
            WHERE value = ANY (%(values)s::text[]) AND {where} GROUP BY 1, 2""",
        params | {"tenant": tenant.key, "values": list(term.keys)},
    )
    the_key = next(iter(term.keys.values()))
    return [
        Sum(
            value if by == "model" else term.keys.get(value, the_key),
            day or FIRST_DAY,
            term.sign * count,
            term.sign * charge,
        )
        for value, day, count, charge in rows
    ]


def _from_rows(tx: Tx, tenant: Tenant, wanted: Filter, by: By) -> list[Sum]:
    """For the few questions that the rollups cannot answer."""
    keys = {
        "day": literal(""),
        "model": Usage.item,
        "user": func.coalesce(Usage.end_user, NO_USER),
        "tag": func.unnest(Usage.tags) if wanted.tag is None else literal(wanted.tag),
    }
    columns = keys[by].label("key"), Usage.day, Usage.charge
    rows = (
        wanted.matching(tenant).with_only_columns(*columns, maintain_column_froms=True).subquery()
    )
    summed = select(rows.c.key, rows.c.day, func.count(), func.sum(rows.c.charge))
    return [Sum(*row) for row in tx.execute(summed.group_by(rows.c.key, rows.c.day))]


def tenants_of_user(tx: Tx, user: str) -> list[int]:
    """The keys of the tenants that have an end user of this name."""
    keys = set(
        tx.plain.column(
            """SELECT tenant FROM usage_rollups
               WHERE facet = 'user_month' AND value > '' AND item = '' AND value = %s""",
            [user],
        )
    )
    for spans in rollups.by_shard(tx, rollups.pending(tx)):
        keys.update(
            tx.plain.column(
                f"SELECT DISTINCT tenant FROM ({rollups.SPANNED}) s WHERE end_user = %(user)s",
                rollups.span_params(spans) | {"user": user},
            )
        )
    return sorted(keys)
