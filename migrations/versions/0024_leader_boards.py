"""End users are rolled up by month for each item and each tag, and ranked by an index. Usage that
names no end user moves, under its empty name, from the coarse facets to the detailed ones.

An index on `usage_rollups.charge` would turn every update of that large table into a new entry in
each of its indexes. `at_most` is the next power of two, which seldom changes.
"""

from engine.admin.ddl import run

revision = "0024"
down_revision = "0023"

_MONTH = "date_trunc('month', day::timestamp)::date"
_ITEM = "item, meter_id IS NOT NULL, estimated, late, accrual_id IS NOT NULL"
_NO_USER_AND_TAG = "left(encode(sha256(textsend(chr(10) || unnest(tags))), 'base64'), 16)"
# For each facet that gains rows: their value, day, item and flags, and the usage that they cover.
_NEW_ROWS = {
    "user": (f"''::text, day, {_ITEM}", "end_user IS NULL"),
    "user_tag": (f"{_NO_USER_AND_TAG}, day, {_ITEM}", "end_user IS NULL AND tags IS NOT NULL"),
    "user_item_month": (f"end_user, {_MONTH}, {_ITEM}", "end_user IS NOT NULL"),
    "user_tag_month": (
        f"end_user, {_MONTH}, unnest(tags), false, false, false, false",
        "end_user IS NOT NULL AND tags IS NOT NULL",
    ),
}
_GRAIN = "value, day, item, metered, estimated, late, postpaid"


def upgrade() -> None:
    run("""
        DROP INDEX users_by_month;
        DELETE FROM usage_rollups WHERE facet IN ('user_day', 'user_month') AND value = '';
        ALTER TABLE usage_rollups DROP IF EXISTS at_most;
        ALTER TABLE usage_rollups ADD at_most float8 GENERATED ALWAYS AS (
            CASE WHEN facet IN ('user_day', 'user_month', 'user_item_month', 'user_tag_month')
                THEN 2 ^ ceil(ln(greatest(charge, 1)::float8) / ln(2) + 1e-9) END) STORED""")
    for facet, (grain, covered) in _NEW_ROWS.items():
        run(f"""
            INSERT INTO usage_rollups (tenant, facet, {_GRAIN}, count, charge)
            SELECT tenant, '{facet}', {_GRAIN}, count(*), sum(charge) FROM (
                SELECT tenant, {grain}, charge FROM usage_events JOIN rollup_marks USING (tenant)
                WHERE id <= rolled_id AND {covered}) rolled (tenant, {_GRAIN}, charge)
            GROUP BY tenant, {_GRAIN}""")
    run("""
        CREATE INDEX leader_boards ON usage_rollups
            (tenant, facet, item, day, metered, estimated, late, postpaid, at_most DESC)
            WHERE at_most IS NOT NULL""")
