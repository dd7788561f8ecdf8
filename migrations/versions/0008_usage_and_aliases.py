"""Prices that follow another model's or are not by the token, and usage that was not charged."""

from engine.admin.ddl import run, staff_only

revision = "0008"
down_revision = "0007"

SCRIPT = """
ALTER TABLE prices ADD COLUMN same_as_provider text, ADD COLUMN same_as_model text;
ALTER TABLE prices ADD CONSTRAINT same_as_is_whole
    CHECK ((same_as_provider IS NULL) = (same_as_model IS NULL));

-- A model that is priced by the second, the character or the page has no input rate.
ALTER TABLE price_rates DROP CONSTRAINT price_rates_input_check;
ALTER TABLE price_rates ADD CONSTRAINT something_has_a_rate
    CHECK (input > 0 OR (input = 0 AND others @? '$.* ? (@.double() > 0)'));

-- `event_id` is that of the latest such turn.
CREATE TABLE uncharged_usage (
    turns bigint NOT NULL,
    last_seen timestamptz NOT NULL,
    tenant int NOT NULL,
    provider text NOT NULL,
    name text NOT NULL,
    event_id text COLLATE "C" NOT NULL,
    PRIMARY KEY (tenant, provider, name)
);
GRANT SELECT ON uncharged_usage TO {portal}, {ingest}, {payments};
GRANT INSERT, UPDATE (turns, last_seen, event_id) ON uncharged_usage TO {ingest}, {payments};

DO $$ BEGIN
    IF current_setting('turnledger.distributed', true) = 'on' THEN
        PERFORM create_distributed_table('uncharged_usage', 'tenant', colocate_with => 'wallets');
    END IF;
END $$;
"""


def upgrade() -> None:
    run(SCRIPT)
    staff_only("uncharged_usage")
