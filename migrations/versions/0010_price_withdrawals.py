"""Withdrawing a scheduled price, and the indexes behind the staff's pages."""

from engine.admin.ddl import append_only, run

revision = "0010"
down_revision = "0009"

SCRIPT = """
-- The price book is append-only, so a withdrawal is a row of its own.
CREATE TABLE price_withdrawals (
    withdrawn_from text NOT NULL CHECK (withdrawn_from IN ('prices', 'meters', 'exchange_rates')),
    id int NOT NULL,
    withdrawn_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (withdrawn_from, id)
);
GRANT SELECT ON price_withdrawals TO {portal}, {ingest}, {payments};
GRANT INSERT ON price_withdrawals TO {portal};

CREATE INDEX audit_by_action ON audit_log (action, id);
-- The last condition is always true. It hides this index from one tenant's queries.
CREATE INDEX users_by_name ON usage_rollups (value)
    WHERE facet = 'user_month' AND value > '' AND item = '';
CREATE INDEX unpriced_refusals ON refusals (refused_at) WHERE code IN ('unknown_model', 'unknown_meter');
CREATE INDEX mismatched_topups ON topups (created_at) WHERE status = 'mismatch';
CREATE INDEX failed_messages ON outbox (created_at) WHERE status = 'failed';
CREATE INDEX alerts_for_staff ON alerts (raised_at) WHERE kind IN ('verify.fault', 'stripe.refused');
"""


def upgrade() -> None:
    run(SCRIPT)
    append_only("price_withdrawals")
