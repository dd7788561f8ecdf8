"""Invoices and their collection, rollups, ledger digests and reconciliation reports."""

from engine.admin.ddl import append_only, run, sealed_by_tenant, staff_only

revision = "0003"
down_revision = "0002"

SCRIPT = """
-- An invoice claims the postpaid rows numbered up to `cutoff` that occurred before its month
-- ended and that no earlier invoice claimed. Lines are part of the row, so none can be added.
CREATE TABLE invoices (
    tenant int NOT NULL REFERENCES wallets,
    period date NOT NULL CHECK (extract(day FROM period) = 1),
    cutoff bigint NOT NULL,
    total numeric NOT NULL CHECK (total >= 0),
    carried_in numeric NOT NULL CHECK (carried_in >= 0),
    amount_due numeric NOT NULL CHECK (amount_due >= 0 AND amount_due <= total + carried_in),
    lines jsonb NOT NULL,
    closed_at timestamptz NOT NULL,
    PRIMARY KEY (tenant, period)
);

-- The outbox to Stripe for an invoice with an amount due, and the state that comes back.
CREATE TABLE invoice_collections (
    tenant int NOT NULL,
    period date NOT NULL,
    status text NOT NULL DEFAULT 'open' CHECK (status IN ('open', 'paid', 'failed')),
    stripe_id text COLLATE "C",
    hosted_url text,
    due_at timestamptz,
    attempt int NOT NULL DEFAULT 0,
    next_attempt_at timestamptz DEFAULT now(),
    problem text,
    PRIMARY KEY (tenant, period),
    FOREIGN KEY (tenant, period) REFERENCES invoices
);
CREATE INDEX ON invoice_collections (next_attempt_at) WHERE next_attempt_at IS NOT NULL;
CREATE INDEX ON invoice_collections (stripe_id);
CREATE INDEX unpaid_invoices ON invoice_collections (tenant, due_at) WHERE status <> 'paid';

-- Rollups hold a tenant's rows up to rolled_id. Readers add the rows above it.
CREATE TABLE rollup_marks (
    tenant int PRIMARY KEY,
    rolled_id bigint NOT NULL DEFAULT 0
) WITH (fillfactor = 50);
INSERT INTO rollup_marks (tenant) SELECT tenant FROM wallets;

CREATE TABLE usage_rollups (
    count bigint NOT NULL,
    tenant int NOT NULL,
    day date NOT NULL,
    metered boolean NOT NULL,
    estimated boolean NOT NULL,
    late boolean NOT NULL,
    postpaid boolean NOT NULL,
    facet text COLLATE "C" NOT NULL,
    value text COLLATE "C" NOT NULL,
    item text COLLATE "C" NOT NULL,
    charge numeric NOT NULL,
    PRIMARY KEY (tenant, facet, value, day, item, metered, estimated, late, postpaid)
) WITH (fillfactor = 85);
-- For the top end users. The predicate hides it from queries that look one value up.
CREATE INDEX users_by_month ON usage_rollups (tenant, day) WHERE facet = 'user_month' AND value > '';

CREATE TABLE revenue_rollups (
    grouping text COLLATE "C" NOT NULL CHECK (grouping IN ('model', 'tenant')),
    month date NOT NULL,
    key text COLLATE "C" NOT NULL,
    count bigint NOT NULL,
    estimates bigint NOT NULL,
    charge numeric NOT NULL,
    cost numeric NOT NULL,
    PRIMARY KEY (grouping, month, key)
) WITH (fillfactor = 70);

-- The running digest of a ledger after each full block of entries.
CREATE TABLE ledger_seals (
    tenant int NOT NULL,
    seq bigint NOT NULL,
    entry_id bigint NOT NULL,
    digest bytea NOT NULL,
    PRIMARY KEY (tenant, seq)
);

CREATE TABLE reconciliations (
    ran_at timestamptz PRIMARY KEY,
    report jsonb NOT NULL
);

GRANT SELECT ON invoices, ledger_seals, revenue_rollups, reconciliations TO {portal}, {payments};
GRANT SELECT ON invoice_collections, rollup_marks, usage_rollups TO {portal}, {ingest}, {payments};
GRANT INSERT ON invoices, ledger_seals, reconciliations TO {payments};
GRANT INSERT, UPDATE ON invoice_collections, rollup_marks TO {payments};
GRANT INSERT, UPDATE, DELETE ON usage_rollups, revenue_rollups TO {payments};
GRANT INSERT ON rollup_marks TO {portal};
"""


def upgrade() -> None:
    run(SCRIPT)
    append_only("invoices", "ledger_seals", "reconciliations")
    sealed_by_tenant(
        "invoices", "invoice_collections", "rollup_marks", "usage_rollups", "ledger_seals"
    )
    staff_only("revenue_rollups", "reconciliations")
