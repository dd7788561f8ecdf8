"""More tables that pages read by the thousand test the reader once, and not for each row. It lets
everyone see just what they saw before."""

from engine.admin.ddl import run

revision = "0022"
down_revision = "0021"
older_nodes_can_stay = True

SCRIPT = """
-- A subquery is worked out once, but Citus allows none in a policy. `distribute` calls this again.
CREATE OR REPLACE FUNCTION seal_tables_read_whole(sharded boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    name text;
    once text := CASE WHEN sharded THEN '' ELSE 'SELECT' END;
BEGIN
    FOREACH name IN ARRAY ARRAY['tenants', 'wallets', 'rollup_marks', 'usage_rollups',
                                'verifications', 'topups', 'payments'] LOOP
        EXECUTE format(
            'ALTER POLICY sealed ON %I USING ((%s current_setting(%L, true) = %L)
                 OR tenant = (%s nullif(current_setting(%L, true), %L)::int))',
            name, once, 'turnledger.staff', 'on', once, 'turnledger.tenant', '');
    END LOOP;
END $$;
SELECT seal_tables_read_whole(false)
WHERE current_setting('turnledger.distributed', true) IS DISTINCT FROM 'on';

-- Only these can have left a wallet below zero. An index on the balance would slow every debit.
CREATE INDEX reversed_topups ON topups (tenant) WHERE refunded > 0 OR disputed > 0
"""


def upgrade() -> None:
    run(SCRIPT)
