"""The end users and the tenants that spent most in a month are read from an index.

An index on `usage_rollups.charge` would turn every update of that large table into a new entry in
each of its indexes. `at_most` is the next power of two, which seldom changes.
"""

from engine.admin.ddl import run

revision = "0020"
down_revision = "0019"


def upgrade() -> None:
    run("""
        DROP INDEX users_by_month;
        ALTER TABLE usage_rollups ADD at_most float8 GENERATED ALWAYS AS (
            CASE WHEN facet = 'user_month'
                THEN 2 ^ ceil(ln(greatest(charge, 1)::float8) / ln(2) + 1e-9) END) STORED;
        CREATE INDEX users_by_month ON usage_rollups (tenant, day, at_most DESC)
            WHERE facet = 'user_month' AND value > '';
        CREATE INDEX tenants_by_spend ON revenue_rollups (month, charge DESC)
            WHERE grouping = 'tenant'""")
