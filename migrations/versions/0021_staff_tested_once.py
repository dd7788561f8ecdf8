"""Staff read these tables whole, and asking for each row whether the reader is staff was half of
that work. It lets everyone see just what they saw before."""

from engine.admin.ddl import run

revision = "0021"
down_revision = "0020"
older_nodes_can_stay = True

SCRIPT = """
-- A subquery is worked out once, but Citus allows none in a policy. `distribute` calls this again.
CREATE FUNCTION seal_tables_read_whole(sharded boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY['tenants', 'wallets', 'rollup_marks'] LOOP
        EXECUTE format(
            'ALTER POLICY sealed ON %I USING ((%s current_setting(%L, true) = %L)
                 OR tenant = nullif(current_setting(%L, true), %L)::int)',
            name, CASE WHEN sharded THEN '' ELSE 'SELECT' END,
            'turnledger.staff', 'on', 'turnledger.tenant', '');
    END LOOP;
END $$;
REVOKE ALL ON FUNCTION seal_tables_read_whole FROM PUBLIC;
SELECT seal_tables_read_whole(false)
WHERE current_setting('turnledger.distributed', true) IS DISTINCT FROM 'on';

DROP INDEX tenants_by_spend;
CREATE INDEX tenants_by_spend ON revenue_rollups (month, charge DESC) INCLUDE (key)
    WHERE grouping = 'tenant'
"""


def upgrade() -> None:
    run(SCRIPT)
