"""Staff read these tables whole, so their row policy asks first whether the reader is staff.
It lets everyone see just what they saw before."""

from engine.admin.ddl import run

revision = "0018"
down_revision = "0017"
older_nodes_can_stay = True


def upgrade() -> None:
    for table in ("tenants", "wallets", "rollup_marks"):
        run(f"""
            DROP POLICY sealed ON {table};
            CREATE POLICY sealed ON {table} TO {{portal}} USING (
                current_setting('turnledger.staff', true) = 'on'
                OR tenant = nullif(current_setting('turnledger.tenant', true), '')::int)""")
