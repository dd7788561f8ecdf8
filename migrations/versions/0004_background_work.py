"""Background work: Stripe customers, auto top-up, schedules, the outbox, the stand-in's state."""

from engine.admin.ddl import run, sealed_by_tenant, staff_only

revision = "0004"
down_revision = "0003"

SCRIPT = """
CREATE TABLE stripe_customers (
    tenant int PRIMARY KEY REFERENCES wallets,
    stripe_id text COLLATE "C",
    payment_method text,
    card_label text,
    attempt int NOT NULL DEFAULT 0,
    requested_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON stripe_customers (stripe_id);

CREATE TABLE auto_topups (
    tenant int PRIMARY KEY REFERENCES wallets,
    threshold bigint NOT NULL CHECK (threshold > 0),
    amount bigint NOT NULL CHECK (amount > 0),
    monthly_cap bigint NOT NULL CHECK (monthly_cap >= amount),
    paused text
);

CREATE TABLE schedules (
    job text PRIMARY KEY,
    due_at timestamptz NOT NULL,
    holder text,
    memo jsonb
);

CREATE TABLE webhook_endpoints (
    id text PRIMARY KEY,
    url text NOT NULL,
    secret text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);

-- `address` is an email address or the id of a webhook endpoint.
CREATE TABLE outbox (
    id bigserial PRIMARY KEY,
    message_id text NOT NULL,
    channel text NOT NULL CHECK (channel IN ('email', 'webhook')),
    address text NOT NULL,
    subject text NOT NULL,
    body text NOT NULL,
    status text NOT NULL DEFAULT 'pending' CHECK (status IN ('pending', 'sent', 'failed')),
    attempts int NOT NULL DEFAULT 0,
    next_attempt_at timestamptz NOT NULL DEFAULT now(),
    log jsonb NOT NULL DEFAULT '[]',
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON outbox (channel, next_attempt_at) WHERE status = 'pending';

-- Empty outside a sandbox.
CREATE TABLE sandbox_objects (
    n bigserial UNIQUE,
    id text PRIMARY KEY,
    kind text NOT NULL,
    body jsonb NOT NULL
);
CREATE INDEX ON sandbox_objects (kind, n);
CREATE INDEX ON sandbox_objects USING gin (body jsonb_path_ops) WITH (fastupdate = off)
    WHERE kind <> 'event' AND kind <> 'idempotency_key';

GRANT SELECT ON stripe_customers TO {portal};
GRANT SELECT, INSERT, UPDATE ON stripe_customers, schedules TO {payments};
GRANT SELECT, INSERT, UPDATE, DELETE ON auto_topups, sandbox_objects, outbox TO {payments};
GRANT SELECT ON auto_topups, schedules TO {portal};
GRANT SELECT, INSERT, DELETE ON webhook_endpoints TO {portal};
GRANT SELECT ON webhook_endpoints TO {payments};
GRANT SELECT, INSERT ON outbox TO {portal};
GRANT USAGE ON outbox_id_seq TO {portal}, {payments};
GRANT USAGE ON sandbox_objects_n_seq TO {payments};
"""


def upgrade() -> None:
    run(SCRIPT)
    sealed_by_tenant("stripe_customers", "auto_topups")
    staff_only("webhook_endpoints", "outbox")
