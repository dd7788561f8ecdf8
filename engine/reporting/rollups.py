"""Rollups of usage, folded in by the worker and never on the path of a debit.

Each tenant has a mark. Rows numbered up to it are in the rollups, and readers add the rows above
it in the same statement, so totals are exact however far the worker lags.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date
from typing import Any, NamedTuple

from engine.core import sharding
from engine.core.database import Tx
from engine.core.plain_sql import as_array, as_json

MONTH = "date_trunc('month', day::timestamp)::date"


def user_and_tag(user: str, tag: str) -> str:
    """SQL for one value that stands for both. Joined as they are, they could outgrow an index."""
    return f"left(encode(sha256(textsend({user} || chr(10) || {tag})), 'base64'), 16)"


FLAGS = ("metered", "estimated", "late", "postpaid")
BY_FLAGS, NO_FLAGS = ", ".join(FLAGS), ", ".join("false" for _ in FLAGS)
_TAGGED, _NAMED = "tags IS NOT NULL", "end_user <> ''"
# For each facet: its value, day, item and flags in a usage row, and which rows it covers.
FACETS = {
    "all": (f"''::text, day, item, {BY_FLAGS}", "true"),
    "tag": (f"unnest(tags), day, item, {BY_FLAGS}", _TAGGED),
    "user": (f"end_user, day, item, {BY_FLAGS}", "true"),
    "user_tag": (f"{user_and_tag('end_user', 'unnest(tags)')}, day, item, {BY_FLAGS}", _TAGGED),
    # The rest are coarser, for reading many end users at once, and `ceilings` ranks by them. Usage
    # that names none is only one group, and would pay for them in every fold.
    "user_day": (f"end_user, day, ''::text, {NO_FLAGS}", _NAMED),
    "user_month": (f"end_user, {MONTH}, ''::text, {NO_FLAGS}", _NAMED),
    "user_item_month": (f"end_user, {MONTH}, item, {BY_FLAGS}", _NAMED),
    # Here the tag takes the item's place.
    "user_tag_month": (f"end_user, {MONTH}, unnest(tags), {NO_FLAGS}", f"{_NAMED} AND {_TAGGED}"),
}
GRAIN = f"value, day, item, {BY_FLAGS}"
# What the rollups take from a usage row. Usage that names no end user has the empty name.
USED = """day, item, meter_id IS NOT NULL AS metered, estimated, late,
    accrual_id IS NOT NULL AS postpaid, coalesce(end_user, '') AS end_user, tags,
    1::bigint AS count, charge, cost"""

# OFFSET 0 keeps the reader's conditions out, so these few rows are found by number alone.
ABOVE_MARK = f"""(
    SELECT {USED} FROM usage_events WHERE tenant = %(tenant)s::int
      AND id > (SELECT rolled_id FROM rollup_marks WHERE tenant = %(tenant)s::int)
    ORDER BY id OFFSET 0) above_mark"""

# The rows in the spans given as the parameter `spans`.
SPANNED = f"""
    SELECT s.tenant, u.*
    FROM json_to_recordset(%(spans)s::json) AS s (tenant int, after bigint, upto bigint), LATERAL (
        SELECT {USED} FROM usage_events
        WHERE tenant = {sharding.of("s.tenant")} AND id > s.after AND id <= s.upto
        ORDER BY id OFFSET 0) u"""

# Every row that is rolled up, for a job that reads the whole table.
ALL_ROLLED = f"""
    SELECT tenant, {USED} FROM usage_events JOIN rollup_marks USING (tenant) WHERE id <= rolled_id"""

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
        SELECT {grain}, count, charge::numeric FROM {ABOVE_MARK} WHERE {covered}
        ) unrolled ({GRAIN}, count, charge)"""


def facts(facet: str) -> str:
    """Both together: the exact figures."""
    return f"(SELECT * FROM {rolled(facet)} UNION ALL SELECT * FROM {unrolled(facet)}) facts"


def within(
    since: date, until: date, items: Sequence[str] | None, flags: Mapping[str, bool]
) -> tuple[str, dict[str, object]]:
    """SQL for a condition on any of these, and its parameters."""
    where = ["day >= %(since)s", "day < %(until)s", *(f"{flag} = %({flag})s" for flag in flags)]
    where += [] if items is None else ["item = ANY (%(items)s::text[])"]
    params = {"since": since, "until": until, "items": list(items or ()), **flags}
    return " AND ".join(where), params


def users_in(tx: Tx, spans: list[Span]) -> dict[int, list[str]]:
    """The end users that each tenant's rows name."""
    named = f"""SELECT tenant, array_agg(DISTINCT end_user) FROM ({SPANNED}) spanned
                WHERE {_NAMED} GROUP BY tenant"""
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


def _merged(rows: str) -> str:
    """SQL that names these usage rows `used`. Those that no facet tells apart become one first,
    so that each facet has few to group."""
    alike = f"tenant, day, item, {BY_FLAGS}, end_user, tags"
    return f"""used AS MATERIALIZED (
        SELECT {alike}, count(*) AS count, sum(charge) AS charge, sum(cost) AS cost
        FROM ({rows}) rows GROUP BY {alike})"""


_EACH_FACET = " UNION ALL ".join(
    f"SELECT tenant, '{facet}', {grain}, count, charge FROM used WHERE {covered}"
    for facet, (grain, covered) in FACETS.items()
)
_ROLLUP_ROWS = f"""
    SELECT tenant, facet, {GRAIN}, sum(count)::bigint AS count, sum(charge) AS charge
    FROM ({_EACH_FACET}) each (tenant, facet, {GRAIN}, count, charge)
    GROUP BY tenant, facet, {GRAIN}"""
_REVENUE = f"""
    SELECT tenant, {MONTH}, item, sum(count), coalesce(sum(count) FILTER (WHERE estimated), 0),
           sum(charge), coalesce(sum(cost), 0), coalesce(sum(charge) FILTER (WHERE metered), 0)
    FROM used GROUP BY 1, 2, 3"""


def summed(rows: str = SPANNED) -> str:
    """SQL for the rollup rows that these usage rows make: by default, those in `spans`."""
    return f"WITH {_merged(rows)} {_ROLLUP_ROWS}"


def adding(rollup_rows: str) -> str:
    """SQL that adds these rows to the rollups."""
    return f"""
        INSERT INTO usage_rollups AS r (tenant, facet, {GRAIN}, count, charge) {rollup_rows}
        ON CONFLICT (tenant, facet, {GRAIN})
        DO UPDATE SET count = r.count + excluded.count, charge = r.charge + excluded.charge"""


RevenueKey = tuple[str, object, str]


def revenue(tx: Tx, spans: list[Span] | None) -> dict[RevenueKey, list[int]]:
    """Count, estimates, charge, cost and meters' charge, by grouping, month and key: in these
    spans, or without any in all that is rolled up."""
    query = f"WITH used AS ({ALL_ROLLED if spans is None else SPANNED}) {_REVENUE}"
    asked = [None] if spans is None else map(span_params, by_shard(tx, spans))
    return _by_model_and_tenant(row for params in asked for row in tx.plain.tuples(query, params))


def _by_model_and_tenant(rows: Iterable[Any]) -> dict[RevenueKey, list[int]]:
    totals: dict[RevenueKey, list[int]] = {}
    for tenant, month, item, *figures in rows:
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
    earned = []
    for group in by_shard(tx, spans):
        earned += add_usage(tx, group)
        tx.plain.run(
            f"""UPDATE rollup_marks m SET rolled_id = s.upto
               FROM json_to_recordset(%(spans)s::json) AS s (tenant int, upto bigint)
               WHERE m.tenant = {sharding.of("s.tenant")}""",
            span_params(group),
        )
    add_revenue(tx, _by_model_and_tenant(earned))


def lock(tx: Tx) -> None:
    """One writer at a time: every tenant's usage meets in the revenue rows."""
    tx.plain.run("SELECT pg_advisory_xact_lock(hashtext('turnledger rollups'))")


def add_usage(tx: Tx, spans: list[Span]) -> list[Any]:
    """Returns the revenue in the same rows, which then need not be read twice."""
    return tx.plain.tuples(
        f"WITH {_merged(SPANNED)}, added AS ({adding(_ROLLUP_ROWS)}) {_REVENUE}", span_params(spans)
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
