"""Forms that have been sent, so that a double click or a reload does nothing twice."""

from engine.admin.ddl import run, staff_only

revision = "0006"
down_revision = "0005"

SCRIPT = """
CREATE TABLE sent_forms (
    digest bytea PRIMARY KEY,
    reply bytea,
    expires_at timestamptz NOT NULL
);
CREATE INDEX ON sent_forms (expires_at);

GRANT SELECT, INSERT, UPDATE, DELETE ON sent_forms TO {portal};
"""


def upgrade() -> None:
    run(SCRIPT)
    staff_only("sent_forms")
