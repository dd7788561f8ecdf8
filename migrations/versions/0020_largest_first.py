"""The tenants that spent most in a month are read from an index."""

from engine.admin.ddl import run

revision = "0020"
down_revision = "0019"


def upgrade() -> None:
    run("""CREATE INDEX tenants_by_spend ON revenue_rollups (month, charge DESC)
           WHERE grouping = 'tenant'""")
