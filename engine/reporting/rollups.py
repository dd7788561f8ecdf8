"""Rollups of usage, folded in by the worker and never on the path of a debit.

Each tenant has a mark. Rows numbered up to it are in the rollups, and readers add the rows above
it in the same statement, so totals are exact however far the worker lags.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from engine.core import sharding
from engine.core.database import Tx
from engine.core.plain_sql import as_array, as_json

MONTH = "date_trunc('month', day::timestamp)::date"


def user_and_tag(user: str, tag: str) -> str:
    """SQL for one value that stands for both. Joined as they are, they could outgrow an index."""
    return f"left(encode(sha256(textsend({user} || chr(10) || {tag})), 'base64'), 16)"


# For each facet: its value, day, item and flags in a usage row, and which rows it covers.
_FLAGS = "meter_id IS NOT NULL, estimated, late, accrual_id IS NOT NULL"
_BOTH = "end_user IS NOT NULL AND tags IS NOT NULL"
_USER = "coalesce(end_user, '')"
_ANY_ITEM = "''::text, false, false, false, false"
FACETS = {
    "all": (f"''::text, day, item, {_FLAGS}", "true"),
    "user": (f"end_user, day, item, {_FLAGS}", "end_user IS NOT NULL"),
    "tag": (f"unnest(tags), day, item, {_FLAGS}", "tags IS NOT NULL"),
    "user_tag": (f"{user_and_tag('end_user', 'unnest(tags)')}, day, item, {_FLAGS}", _BOTH),
    "user_day": (f"{_USER}, day, {_ANY_ITEM}", "true"),
    "user_month": (f"{_USER}, {MONTH}, {_ANY_ITEM}", "true"),
}
GRAIN = "value, day, item, metered, estimated, late, postpaid"
_USED = "day, item, meter_id, estimated, late, accrual_id, end_user, tags, charge, cost"

# OFFSET 0 keeps the reader's conditions out, so these few rows are found by number alone.
_ABOVE_MARK = f"""(
    SELECT {_USED} FROM usage_events WHERE tenant = %(tenant)s::int
      AND id > (SELECT rolled_id FROM rollup_marks WHERE tenant = %(tenant)s::int)
    ORDER BY id OFFSET 0) above_mark"""

# The rows in the spans given as the parameter `spans`.
SPANNED = f"""
    SELECT s.tenant, u.*
    FROM json_to_recordset(%(spans)s::json) AS s (tenant int, after bigint, upto bigint), LATERAL (
        SELECT {_USED} FROM usage_events
        WHERE tenant = {sharding.of("s.tenant")} AND id > s.after AND id <= s.upto
        ORDER BY id OFFSET 0) u"""

# Every row that is rolled up, for a job that reads the whole table.
ALL_ROLLED = f"""
    SELECT tenant, {_USED} FROM usage_events JOIN rollup_marks USING (tenant) WHERE id <= rolled_id"""

MAX_ROWS_PER_FOLD = 50_000


class Span(NamedTuple):
    """A tenant's rows numbered above `after`, up to and including `upto`."""

    tenant: int
    after: int
    upto: int


def span_params(spans: list[Span]) -> dict[str, object]:
    return {"spans": as_json([span._asdict() for span in spans])}


def few(parameter: str) -> str:
    """SQL for a limit that the planner cannot read. Under row security it expects a two-hundredth
    of the rows, and would sort them all if that seemed within the limit."""
    return f"(SELECT %({parameter})s::bigint)"


def rolled(facet: str) -> str:
    """SQL for a facet's figures up to the mark, for the tenant in the parameter `tenant`."""
    return f"""(
        SELECT {GRAIN}, count, charge FROM usage_rollups
        WHERE tenant = %(tenant)s::int AND facet = '{facet}') rolled"""


def unrolled(facet: str) -> str:
    """The same, for the rows above the mark."""
    grain, covered = FACETS[facet]
    return f"""(
        SELECT {grain}, 1::bigint, charge::numeric FROM {_ABOVE_MARK} WHERE {covered}
        ) unrolled ({GRAIN}, count, charge)"""


def facts(facet: str) -> str:
    """Both together: the exact figures."""
    return f"(SELECT * FROM {rolled(facet)} UNION ALL SELECT * FROM {unrolled(facet)}) facts"


def users_in(tx: Tx, spans: list[Span]) -> dict[int, list[str]]:
    """The end users that each tenant's rows name."""
    named = f"""SELECT tenant, array_agg(DISTINCT end_user) FROM ({SPANNED}) spanned
                WHERE end_user IS NOT NULL GROUP BY tenant"""
    return dict(tx.plain.tuples(named, span_params(spans)))


def pending(tx: Tx, tenant_keys: Iterable[int] | None = None) -> list[Span]:
    """What is committed and not yet rolled up, of these tenants or of all."""
    theirs = "" if tenant_keys is None else "WHERE tenant = ANY (%(keys)s::int[])"
    # Under row security the planner expects few rows, and would go through the indexes. A full
    # join of subqueries that it cannot see into reads each table once, from end to end.
    rows = tx.plain.tuples(
        f"""SELECT tenant, rolled_id, last_id
            FROM (SELECT tenant, last_id FROM wallets {theirs} OFFSET 0) w
            FULL JOIN (SELECT tenant, rolled_id FROM rollup_marks {theirs} OFFSET 0) m USING (tenant)
            WHERE coalesce(last_id > rolled_id, false)""",
        {"keys": as_array(tenant_keys or ())},
    )
    return [Span(*row) for row in sorted(rows)]


def by_shard(tx: Tx, spans: list[Span]) -> Iterator[list[Span]]:
    return sharding.each(tx, spans, lambda span: span.tenant)


def summed(rows: str = SPANNED) -> str:
    """SQL for the rollup rows that these usage rows make: by default, those in `spans`."""
    facets = " UNION ALL ".join(
        f"SELECT tenant, '{facet}', {grain}, charge FROM spanned WHERE {covered}"
        for facet, (grain, covered) in FACETS.items()
    )
    return f"""
        WITH spanned AS MATERIALIZED ({rows})
        SELECT tenant, facet, {GRAIN}, count(*) AS count, sum(charge) AS charge
        FROM ({facets}) each (tenant, facet, {GRAIN}, charge) GROUP BY tenant, facet, {GRAIN}"""


RevenueKey = tuple[str, object, str]


def revenue(tx: Tx, spans: list[Span] | None) -> dict[RevenueKey, list[int]]:
    """Count, estimates, charge, cost and meters' charge, by grouping, month and key: in these
    spans, or without any in all that is rolled up."""
    query = f"""SELECT tenant, {MONTH}, item, count(*), count(*) FILTER (WHERE estimated),
                       sum(charge), coalesce(sum(cost), 0),
                       coalesce(sum(charge) FILTER (WHERE meter_id IS NOT NULL), 0)
                FROM ({ALL_ROLLED if spans is None else SPANNED}) rows GROUP BY 1, 2, 3"""
    totals: dict[RevenueKey, list[int]] = {}
    for params in [None] if spans is None else map(span_params, by_shard(tx, spans)):
        for tenant, month, item, *figures in tx.plain.tuples(query, params):
            for key in (("model", month, item), ("tenant", month, str(tenant))):
                so_far = totals.get(key, (0, 0, 0, 0, 0))
                totals[key] = [a + b for a, b in zip(so_far, figures, strict=True)]
    return totals


def fold(tx: Tx, spans: list[Span]) -> None:
    """Add the spans to the rollups, except any that another worker has taken."""
    lock(tx)
    marks = dict(
        tx.plain.tuples(
            "SELECT tenant, rolled_id FROM rollup_marks WHERE tenant = ANY (%s::int[])",
            [as_array(span.tenant for span in spans)],
        )
    )
    spans = [span for span in spans if marks[span.tenant] == span.after]
    for group in by_shard(tx, spans):
        add_usage(tx, group)
        tx.plain.run(
            f"""UPDATE rollup_marks m SET rolled_id = s.upto
               FROM json_to_recordset(%(spans)s::json) AS s (tenant int, upto bigint)
               WHERE m.tenant = {sharding.of("s.tenant")}""",
            span_params(group),
        )
    add_revenue(tx, revenue(tx, spans))


def lock(tx: Tx) -> None:
    """One writer at a time: every tenant's usage meets in the revenue rows."""
    tx.plain.run("SELECT pg_advisory_xact_lock(hashtext('turnledger rollups'))")


def add_usage(tx: Tx, spans: list[Span]) -> None:
    tx.plain.run(
        f"""INSERT INTO usage_rollups AS r (tenant, facet, {GRAIN}, count, charge) {summed()}
            ON CONFLICT (tenant, facet, {GRAIN})
            DO UPDATE SET count = r.count + excluded.count, charge = r.charge + excluded.charge""",
        span_params(spans),
    )


def revenue_rows(totals: dict[RevenueKey, list[int]]) -> list[dict[str, object]]:
    names = ("grouping", "month", "key", "count", "estimates", "charge", "cost", "metered")
    return [dict(zip(names, (*key, *figures), strict=True)) for key, figures in totals.items()]


def add_revenue(tx: Tx, totals: dict[RevenueKey, list[int]]) -> None:
    tx.plain.run(
        """INSERT INTO revenue_rollups AS r
           SELECT * FROM json_populate_recordset(NULL::revenue_rollups, %s)
           ON CONFLICT (grouping, month, key) DO UPDATE SET
               count = r.count + excluded.count, estimates = r.estimates + excluded.estimates,
               charge = r.charge + excluded.charge, cost = r.cost + excluded.cost,
               metered = r.metered + excluded.metered""",
        [as_json(revenue_rows(totals))],
    )


def within_one_fold(spans: list[Span]) -> list[Span]:
    """The spans, cut so that a backlog is folded in transactions of bounded size."""
    room, taken = MAX_ROWS_PER_FOLD, []
    for span in sorted(spans, key=lambda span: span.upto - span.after):
        if room > 0:
            taken.append(span._replace(upto=min(span.upto, span.after + room)))
            room -= span.upto - span.after
    return taken
