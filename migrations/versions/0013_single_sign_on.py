"""Single sign-on for staff: who each is at the provider, and whether it is required."""

from engine.admin.ddl import run, staff_only

revision = "0013"
down_revision = "0012"

SCRIPT = """
CREATE TABLE sso_identities (
    issuer text NOT NULL,
    subject text NOT NULL,
    user_id int NOT NULL REFERENCES users ON DELETE CASCADE,
    PRIMARY KEY (issuer, subject),
    UNIQUE (user_id, issuer)
);

-- It has its one row while single sign-on is required.
CREATE TABLE sso_requirement (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    since timestamptz NOT NULL DEFAULT now()
);

ALTER TABLE users ALTER password_hash DROP NOT NULL;
ALTER TABLE sessions
    ADD method text NOT NULL DEFAULT 'password' CHECK (method IN ('password', 'sso', 'rescue'));
ALTER TABLE one_time_links DROP CONSTRAINT one_time_links_purpose_check,
    ADD CHECK (purpose IN ('invitation', 'reset', 'portal', 'rescue'));

GRANT SELECT, INSERT, DELETE ON sso_identities, sso_requirement TO {portal};
"""


def upgrade() -> None:
    run(SCRIPT)
    staff_only("sso_identities", "sso_requirement")
