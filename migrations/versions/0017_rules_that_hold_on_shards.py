"""Replaces the restrictive row policies, which Citus copies to its shards as permissive ones."""

from engine.admin.ddl import run

revision = "0017"
down_revision = "0016"
older_nodes_can_stay = True

SCRIPT = """
-- Row security binds every service role, and not the schema owner, who restores backups and
-- starts corrections and opening balances.
CREATE FUNCTION refuse_service_roles() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF row_security_active(TG_RELID) THEN
        RAISE EXCEPTION '%', TG_ARGV[0] USING ERRCODE = 'insufficient_privilege';
    END IF;
    RETURN NEW;
END $$;
REVOKE ALL ON FUNCTION refuse_service_roles FROM PUBLIC;

DROP POLICY starts_empty ON wallets;
CREATE TRIGGER starts_empty BEFORE INSERT ON wallets FOR EACH ROW
WHEN (NEW.balance <> 0 OR NEW.accrued <> 0 OR NEW.last_id <> 0 OR NEW.last_seq <> 0)
EXECUTE FUNCTION refuse_service_roles('a wallet starts empty');

DROP POLICY starts_unreversed ON topups;
CREATE TRIGGER starts_unreversed BEFORE INSERT ON topups FOR EACH ROW
WHEN (NEW.refunded <> 0 OR NEW.disputed <> 0)
EXECUTE FUNCTION refuse_service_roles('a top-up starts with nothing refunded or disputed');

DROP POLICY bought_or_subscribed ON topups;
CREATE TRIGGER bought_or_subscribed BEFORE INSERT ON topups FOR EACH ROW
WHEN (NEW.purpose NOT IN ('purchase', 'plan'))
EXECUTE FUNCTION refuse_service_roles('only the schema owner starts a top-up with this purpose');

DROP POLICY never_resumes ON auto_topups;
DROP POLICY spanning ON auto_topups;
CREATE POLICY spanning ON auto_topups FOR SELECT TO {ingest}, {payments} USING (true);
CREATE POLICY never_resumes ON auto_topups FOR UPDATE TO {payments}
    USING (paused IS NULL) WITH CHECK (true);
"""


def upgrade() -> None:
    run(SCRIPT)
