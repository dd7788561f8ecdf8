"""People and programs: keys, users, sessions, one-time links, the audit log and branding."""

from engine.admin.ddl import append_only, run, sealed_by_tenant, staff_only

revision = "0005"
down_revision = "0004"

SCRIPT = """
CREATE TABLE api_keys (
    id text PRIMARY KEY,
    digest bytea NOT NULL UNIQUE,
    name text NOT NULL,
    scopes text[] NOT NULL CHECK (scopes <@ ARRAY['ingest', 'read', 'manage']),
    tenant int,
    by_customer boolean NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    revoked_at timestamptz,
    CONSTRAINT customers_only_read
        CHECK (NOT by_customer OR (scopes = ARRAY['read'] AND tenant IS NOT NULL))
);
CREATE INDEX ON api_keys (tenant);

CREATE TABLE users (
    id serial PRIMARY KEY,
    email text NOT NULL UNIQUE CHECK (email = btrim(email)),
    password_hash text NOT NULL,
    staff_role text CHECK (staff_role IN ('support', 'operator')),
    totp_secret text,
    totp_step bigint NOT NULL DEFAULT 0,
    recovery_digests bytea[] NOT NULL DEFAULT '{}',
    created_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE memberships (
    tenant int NOT NULL,
    user_id int NOT NULL REFERENCES users ON DELETE CASCADE,
    role text NOT NULL CHECK (role IN ('owner', 'viewer')),
    PRIMARY KEY (tenant, user_id)
);
CREATE INDEX ON memberships (user_id);

-- A session belongs to a user or, when it came from a portal link, to one tenant and role.
CREATE TABLE sessions (
    digest bytea PRIMARY KEY,
    user_id int REFERENCES users ON DELETE CASCADE,
    tenant int,
    role text,
    awaits_code boolean NOT NULL,
    offered_secret text,
    expires_at timestamptz NOT NULL,
    CHECK ((user_id IS NULL) = (tenant IS NOT NULL AND role IN ('owner', 'viewer')))
);
CREATE INDEX ON sessions (user_id);

CREATE TABLE one_time_links (
    digest bytea PRIMARY KEY,
    purpose text NOT NULL CHECK (purpose IN ('invitation', 'reset', 'portal')),
    email text,
    tenant int,
    role text,
    expires_at timestamptz NOT NULL
);
CREATE INDEX ON one_time_links (tenant);

CREATE TABLE throttles (
    subject text PRIMARY KEY,
    attempts int NOT NULL,
    expires_at timestamptz NOT NULL
);

CREATE TABLE audit_log (
    id bigserial PRIMARY KEY,
    at timestamptz NOT NULL DEFAULT now(),
    actor text NOT NULL,
    action text NOT NULL,
    tenant int,
    detail text NOT NULL,
    address text
);
CREATE INDEX ON audit_log (tenant, id);
CREATE INDEX ON audit_log (actor, id);

CREATE TABLE branding (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    name text NOT NULL,
    colour text NOT NULL CHECK (colour ~ '^#[0-9a-f]{6}$'),
    logo bytea
);

GRANT SELECT, INSERT ON api_keys, audit_log TO {portal};
GRANT UPDATE (revoked_at) ON api_keys TO {portal};
GRANT SELECT, INSERT, UPDATE, DELETE
    ON users, memberships, sessions, one_time_links, throttles, branding TO {portal};
GRANT USAGE ON users_id_seq, audit_log_id_seq TO {portal};
GRANT SELECT ON memberships, branding TO {payments};
GRANT SELECT (id, email, staff_role) ON users TO {payments};
"""


def upgrade() -> None:
    run(SCRIPT)
    append_only("audit_log")
    sealed_by_tenant("api_keys", "memberships", "one_time_links", "audit_log")
    staff_only("users", "sessions", "throttles")
