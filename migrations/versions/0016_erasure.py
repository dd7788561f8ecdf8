"""Lets the schema owner's `erase` rewrite names in append-only tables, without locking them."""

from engine.admin.ddl import run, staff_only

revision = "0016"
down_revision = "0015"
older_nodes_can_stay = True

SCRIPT = """
-- An erasure under way. Its pseudonyms come from `salt`, and the row goes when it is done.
CREATE TABLE erasures (
    tenant int PRIMARY KEY,
    salt bytea NOT NULL
);

-- No service role is granted a rewrite of these tables, so the setting gives it nothing.
CREATE FUNCTION refuse_unless_erasing() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('turnledger.erasing', true) = 'on' AND TG_OP = 'UPDATE'
       AND to_jsonb(NEW) - TG_ARGV = to_jsonb(OLD) - TG_ARGV THEN
        RETURN NEW;
    END IF;
    RAISE EXCEPTION '% is append-only', TG_TABLE_NAME USING ERRCODE = 'insufficient_privilege';
END $$;
REVOKE ALL ON FUNCTION refuse_unless_erasing FROM PUBLIC;

-- PostgreSQL checks a row again when it is updated, and a row from before the latest pin may have
-- another markup. Only the database sets recorded_at, so a new row cannot pass as an old one.
CREATE OR REPLACE FUNCTION enforce_markup() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    pinned record;
BEGIN
    SELECT array_agg(DISTINCT m) FILTER (WHERE in_force) AS markups, array_agg(DISTINCT m) AS ever,
           array_agg(DISTINCT minimum) FILTER (WHERE in_force) AS minimums
    INTO pinned
    FROM (SELECT *, id = max(id) OVER (PARTITION BY name) AS in_force FROM rate_cards) c,
        unnest(c.markup || ARRAY(SELECT value::numeric FROM jsonb_each_text(c.models))) m;
    ALTER TABLE usage_events DROP CONSTRAINT IF EXISTS markup_is_pinned;
    EXECUTE format(
        'ALTER TABLE usage_events ADD CONSTRAINT markup_is_pinned CHECK (CASE
             WHEN recorded_at < %L::timestamptz THEN true
             WHEN reported_at IS NULL
             THEN markup = ANY (%L::numeric[]) AND minimum = ANY (%L::bigint[])
             ELSE markup = ANY (%L::numeric[]) END) NOT VALID',
        clock_timestamp(), pinned.markups, pinned.minimums, pinned.ever);
END $$;
SELECT enforce_markup();
"""

ERASABLE = {
    "usage_events": "'end_user', 'tags'",
    "usage_tags": "'tag'",
    "audit_log": "'actor', 'detail', 'address'",
    "corrections": "'terms'",
}


def upgrade() -> None:
    run(SCRIPT)
    staff_only("erasures")
    for table, columns in ERASABLE.items():
        run(f"""
            DROP TRIGGER append_only ON {table};
            CREATE TRIGGER append_only BEFORE DELETE OR TRUNCATE ON {table}
            FOR EACH STATEMENT EXECUTE FUNCTION refuse_rewrite();
            CREATE TRIGGER only_names_change BEFORE UPDATE ON {table}
            FOR EACH ROW EXECUTE FUNCTION refuse_unless_erasing({columns})""")
