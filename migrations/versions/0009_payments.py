"""Top-ups by invoice and from plans, an invoice's later life, and who may write an auto top-up."""

from engine.admin.ddl import run, staff_only

revision = "0009"
down_revision = "0008"

TOPUPS = """
ALTER TABLE topups
    ADD purpose text NOT NULL DEFAULT 'purchase',
    ADD by_invoice boolean NOT NULL DEFAULT false,
    ADD stripe_invoice text COLLATE "C",
    ADD return_url text,
    ADD plan text,
    ADD plan_until timestamptz,
    ADD dispute_open boolean NOT NULL DEFAULT false,
    ADD unconfirmed boolean NOT NULL DEFAULT false,
    ADD next_attempt_at timestamptz;
ALTER TABLE topups ADD CONSTRAINT topups_purpose_check
    CHECK (purpose IN ('purchase', 'plan', 'opening', 'correction'));
ALTER TABLE topups ADD CONSTRAINT paid_as_its_purpose_needs CHECK (CASE purpose
    WHEN 'purchase' THEN NOT (automatic AND by_invoice)
    WHEN 'plan' THEN by_invoice AND stripe_invoice IS NOT NULL
    ELSE by_invoice AND discount = amount END);
CREATE UNIQUE INDEX once_for_each_invoice ON topups (stripe_invoice, tenant);
CREATE INDEX ON topups (next_attempt_at) WHERE next_attempt_at IS NOT NULL;
CREATE INDEX plan_topups ON topups (tenant, created_at) WHERE purpose = 'plan';
-- Row security does not bind the schema owner, who alone can start the other two.
CREATE POLICY bought_or_subscribed ON topups AS RESTRICTIVE FOR INSERT
    WITH CHECK (purpose IN ('purchase', 'plan'));
GRANT UPDATE (stripe_invoice, dispute_open, unconfirmed, next_attempt_at) ON topups TO {payments};

ALTER TABLE payments ADD fee bigint NOT NULL DEFAULT 0;
ALTER TABLE payments ADD CONSTRAINT payments_fee_check CHECK (fee >= 0);
ALTER TABLE stripe_customers ADD plans_from timestamptz NOT NULL DEFAULT now();

-- The role that charges a card can stop a rule, but neither make one nor change its amounts.
ALTER TABLE auto_topups ADD capped_until timestamptz;
REVOKE INSERT, UPDATE, DELETE ON auto_topups FROM {payments};
GRANT UPDATE (paused, capped_until) ON auto_topups TO {payments};
CREATE POLICY never_resumes ON auto_topups AS RESTRICTIVE FOR UPDATE TO {payments}
    USING (paused IS NULL) WITH CHECK (true);
GRANT INSERT, UPDATE, DELETE ON auto_topups TO {portal};

CREATE TABLE stripe_reads (
    subject text COLLATE "C" PRIMARY KEY,
    attempt int NOT NULL DEFAULT 0,
    next_attempt_at timestamptz,
    problem text
);
CREATE INDEX ON stripe_reads (next_attempt_at);
GRANT SELECT, INSERT, UPDATE, DELETE ON stripe_reads TO {payments};
GRANT SELECT ON stripe_reads TO {portal};
"""

INVOICES = """
ALTER TABLE wallets ADD postpaid_since timestamptz;
GRANT UPDATE (postpaid_since) ON wallets TO {portal};

ALTER TABLE invoice_collections DROP CONSTRAINT invoice_collections_status_check;
ALTER TABLE invoice_collections ADD CONSTRAINT status_is_known
    CHECK (status IN ('open', 'failed', 'paid', 'void', 'uncollectible'));
ALTER TABLE invoice_collections
    ADD overdue_from timestamptz GENERATED ALWAYS AS
        (CASE WHEN status IN ('open', 'failed', 'uncollectible') THEN due_at END) STORED,
    ADD waits_for text,
    ADD reminded text,
    ADD subtotal numeric,
    ADD total numeric,
    ADD remaining numeric,
    ADD deferred numeric NOT NULL DEFAULT 0,
    ADD credited numeric NOT NULL DEFAULT 0,
    ADD refunded numeric NOT NULL DEFAULT 0,
    ADD disputed numeric NOT NULL DEFAULT 0,
    ADD dispute_open boolean NOT NULL DEFAULT false,
    ADD version int NOT NULL DEFAULT 0;
ALTER TABLE invoice_collections ADD CONSTRAINT invoice_collections_waits_for_check
    CHECK (waits_for IN ('email', 'address'));
ALTER TABLE invoice_collections ADD CONSTRAINT invoice_collections_reminded_check
    CHECK (reminded IN ('soon', 'overdue'));
DROP INDEX unpaid_invoices;
CREATE INDEX unpaid_by_tenant ON invoice_collections (tenant, overdue_from)
    WHERE overdue_from IS NOT NULL;
CREATE INDEX unpaid_by_date ON invoice_collections (overdue_from) WHERE overdue_from IS NOT NULL;
"""

# What the new columns need is read from Stripe once the worker runs.
STORED = """
UPDATE topups SET next_attempt_at = now()
WHERE status = 'open' AND (automatic OR session IS NULL);
UPDATE topups SET dispute_open = true WHERE disputed > 0;
UPDATE invoice_collections SET status = 'void' WHERE status = 'failed' AND due_at IS NULL;
INSERT INTO stripe_reads (subject, next_attempt_at)
SELECT id, now() FROM topups WHERE disputed > 0
UNION SELECT stripe_id, now() FROM invoice_collections WHERE stripe_id IS NOT NULL;
"""


def upgrade() -> None:
    for script in (TOPUPS, INVOICES, STORED):
        run(script)
    staff_only("stripe_reads")
