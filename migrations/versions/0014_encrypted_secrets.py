"""Room for secrets to be encrypted. `migrate` then encrypts them, since only it has the key."""

from engine.admin.ddl import run

revision = "0014"
down_revision = "0013"

SCRIPT = """
DROP TRIGGER append_only ON deployment;
CREATE TRIGGER append_only
    BEFORE UPDATE OF only_row, payments, currency, created_at OR DELETE OR TRUNCATE ON deployment
    FOR EACH STATEMENT EXECUTE FUNCTION refuse_rewrite();

ALTER TABLE outbox ADD confidential boolean NOT NULL DEFAULT false;
UPDATE outbox SET confidential = true WHERE channel = 'email' AND body ~ '/(invitation|reset)/';
"""


def upgrade() -> None:
    run(SCRIPT)
