"""The guard: holds, unpaid turns, budgets, recent refusals and alerts."""

from engine.admin.ddl import run, sealed_by_tenant

revision = "0002"
down_revision = "0001"

SCRIPT = """
CREATE TABLE holds (
    amount bigint NOT NULL CHECK (amount > 0),
    placed_at timestamptz NOT NULL,
    expires_at timestamptz NOT NULL,
    tenant int NOT NULL,
    max_input_tokens int NOT NULL,
    max_output_tokens int NOT NULL,
    event_id text COLLATE "C" NOT NULL,
    provider text NOT NULL,
    model text NOT NULL,
    tier text NOT NULL,
    end_user text COLLATE "C",
    attempt text,
    PRIMARY KEY (event_id, tenant)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);
-- The predicate hides this index from look-ups by event id.
CREATE INDEX holds_by_expiry ON holds (tenant, expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE unpaid_turns (
    tenant int NOT NULL,
    event_id text COLLATE "C" NOT NULL,
    charge bigint NOT NULL CHECK (charge > 0),
    place bigint NOT NULL,
    reported_at timestamptz NOT NULL,
    report text NOT NULL,
    PRIMARY KEY (tenant, event_id)
);

-- end_user is '' for the whole tenant and '*' for each end user.
CREATE TABLE budgets (
    tenant int NOT NULL REFERENCES wallets,
    set_by text NOT NULL CHECK (set_by IN ('operator', 'owner')),
    period text NOT NULL CHECK (period IN ('day', 'month')),
    end_user text COLLATE "C" NOT NULL,
    amount bigint NOT NULL CHECK (amount >= 0),
    PRIMARY KEY (tenant, set_by, period, end_user)
);

-- A ring of a fixed number of slots for each tenant.
CREATE TABLE refusals (
    tenant int NOT NULL,
    slot int NOT NULL,
    n bigint NOT NULL,
    refused_at timestamptz NOT NULL,
    event_id text COLLATE "C" NOT NULL,
    request text NOT NULL,
    code text NOT NULL,
    detail text NOT NULL,
    PRIMARY KEY (tenant, slot)
);
CREATE INDEX ON refusals (event_id);

-- `crossing` names the occasion, so the key allows one alert for each.
CREATE TABLE alerts (
    tenant int NOT NULL,
    kind text NOT NULL,
    crossing text NOT NULL,
    message text NOT NULL,
    data jsonb NOT NULL,
    raised_at timestamptz NOT NULL DEFAULT now(),
    queued boolean NOT NULL DEFAULT false,
    PRIMARY KEY (tenant, kind, crossing)
);
CREATE INDEX ON alerts (raised_at) WHERE NOT queued;

GRANT SELECT ON holds, unpaid_turns, budgets, refusals, alerts TO {portal}, {ingest}, {payments};
GRANT INSERT, UPDATE, DELETE ON holds TO {ingest}, {payments};
GRANT INSERT, DELETE ON unpaid_turns TO {ingest}, {payments};
GRANT INSERT, UPDATE ON refusals TO {ingest}, {payments};
GRANT INSERT ON alerts TO {ingest}, {payments};
GRANT UPDATE (queued) ON alerts TO {payments};
GRANT INSERT, UPDATE, DELETE ON budgets TO {portal};
"""


def upgrade() -> None:
    run(SCRIPT)
    sealed_by_tenant("holds", "unpaid_turns", "budgets", "refusals", "alerts")
