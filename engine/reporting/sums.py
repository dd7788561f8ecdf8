"""Sums of a tenant's usage under any filter, from the rollups. Read them in one snapshot."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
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

_FLAGS = ("metered", "estimated", "late", "postpaid")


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
    if wanted.event_id is not None or wanted.claim or (by == "tag" and wanted.user == NO_USER):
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
        for term in _terms(tx, tenant, wanted, by, users, tags, daily)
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
    """The tags, or the end users, that may have usage in the filter's days, in order."""
    facet, since = ("tag", wanted.since) if by == "tag" else ("user_month", month_of(wanted.since))
    return tx.plain.column(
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


_USER_MONTHS = (
    "usage_rollups WHERE tenant = %(tenant)s::int AND facet = 'user_month' AND value > ''"
)
_IN_MONTHS = "day >= %(since)s AND day < %(until)s"
# Row security keeps a cast out of an index condition, so each month is made a date beforehand.
_LEADING_USERS = f"""
    SELECT month, value, charge, at_most
    FROM (SELECT generate_series((SELECT min(day)::timestamp FROM {_USER_MONTHS} AND {_IN_MONTHS}),
                                 (SELECT max(day)::timestamp FROM {_USER_MONTHS} AND {_IN_MONTHS}),
                                 '1 month')::date) months (month),
         LATERAL (SELECT value, charge, at_most FROM {_USER_MONTHS} AND day = month
                  ORDER BY at_most DESC LIMIT {rollups.few("depth")}) leaders
    UNION ALL
    SELECT NULL, value, sum(charge), NULL FROM {rollups.unrolled("user_month")}
    WHERE value > '' AND {_IN_MONTHS} GROUP BY value"""


def user_ceilings(tx: Tx, tenant: Tenant, wanted: Filter, depth: int) -> tuple[Counter[str], Nanos]:
    """The most that the filter can match for each of the `depth` end users who lead a month that
    it touches, and the most for any other."""
    span = {"since": month_of(wanted.since), "until": wanted.until}
    rows = tx.plain.tuples(_LEADING_USERS, span | {"tenant": tenant.key, "depth": depth})
    bounds: dict[object, list[float]] = defaultdict(list)
    for month, _, _, at_most in rows:
        if month:
            bounds[month].append(at_most)
    # Whoever is missing from a month's full list spent no more in it than the last one listed.
    unlisted = Counter({m: int(min(each)) for m, each in bounds.items() if len(each) == depth})
    others = unlisted.total()
    ceilings = Counter({user: others for _, user, _, _ in rows})
    for month, user, charge, _ in rows:
        ceilings[user] += charge - unlisted[month]
    return ceilings, others


def _terms(
    tx: Tx,
    tenant: Tenant,
    wanted: Filter,
    by: By,
    users: Sequence[str] | None,
    tags: Sequence[str] | None,
    daily: bool,
) -> Iterator[_Term]:
    span = wanted.since, wanted.until

    def key(user: str, tag: str = "") -> str:
        return user if by == "user" else tag if by == "tag" else ""

    def of_users(named: Sequence[str]) -> _Term:
        if tags is None:
            return _Term("user", {user: key(user) for user in named}, *span)
        pairs = _pairs(tx, named, tags)
        return _Term("user_tag", {value: key(user, tag) for value, user, tag in pairs}, *span)

    everyone = _Term("all", {"": ""}, *span)
    if tags is not None:
        everyone = _Term("tag", {tag: key(NO_USER, tag) for tag in tags}, *span)
    detailed = [tags, wanted.items, *(getattr(wanted, flag) for flag in _FLAGS)]
    if users is None:
        yield everyone
    elif by != "model" and all(each is None for each in detailed):
        days = _Term("user_day", {user: key(user) for user in users}, *span)
        yield from [days] if daily else _by_months(days)
    else:
        yield of_users([user for user in users if user != NO_USER])
        dates = Filter(wanted.start, wanted.end)
        if NO_USER in users and any(s.events for s in sums(tx, tenant, dates, "user", [NO_USER])):
            # These rollups have no row for usage without an end user: it is what the users leave.
            named = of_users([u for u in names(tx, tenant, wanted, "user") if u != NO_USER])
            yield everyone
            yield replace(named, keys=dict.fromkeys(named.keys, NO_USER), sign=-1)


def _by_months(days: _Term) -> list[_Term]:
    """The fewest rollup rows that make up a span: the nearest whole months, with the days at
    each end added or taken away."""
    first, last = month_of(days.since + 14 * DAY), month_of(days.until + 14 * DAY)
    if abs(first - days.since) + abs(days.until - last) >= days.until - days.since:
        return [days]
    return [replace(days, facet="user_month", since=first, until=last)] + [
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
    flags = {flag: getattr(wanted, flag) for flag in _FLAGS if getattr(wanted, flag) is not None}
    where = "".join(f" AND {flag} = %({flag})s" for flag in flags)
    where += "" if wanted.items is None else " AND item = ANY (%(items)s::text[])"
    one_key = len(set(term.keys.values())) == 1
    column = "item" if by == "model" else "NULL::text" if one_key else "value"
    rows = tx.plain.tuples(
        f"""SELECT {column}, {"day" if daily else "NULL::date"}, sum(count)::bigint, sum(charge)
            FROM {rollups.facts(term.facet)}
            WHERE value = ANY (%(values)s::text[]) AND day >= %(since)s AND day < %(until)s {where}
            GROUP BY 1, 2""",
        flags
        | {
            "tenant": tenant.key,
            "values": list(term.keys),
            "since": term.since,
            "until": term.until,
            "items": list(wanted.items or ()),
        },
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
