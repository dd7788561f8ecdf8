"""The revenue rollups test their reader once, and not for each tenant's row. They are never
sharded, so their policy may have a subquery. Everyone sees just what they saw before."""

from engine.admin.ddl import run

revision = "0023"
down_revision = "0022"
older_nodes_can_stay = True


def upgrade() -> None:
    run("""ALTER POLICY sealed ON revenue_rollups
           USING ((SELECT current_setting('turnledger.staff', true) = 'on'))""")
