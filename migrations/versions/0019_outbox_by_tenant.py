"""Waiting messages are indexed by tenant, so the next one's turn is found without ranking all."""

from engine.admin.ddl import run

revision = "0019"
down_revision = "0018"
older_nodes_can_stay = True


def upgrade() -> None:
    run("""
        DROP INDEX outbox_channel_next_attempt_at_idx, waiting_by_address;
        CREATE INDEX waiting_emails ON outbox (tenant NULLS FIRST, next_attempt_at, id)
            WHERE status = 'pending' AND channel = 'email';
        CREATE INDEX waiting_by_address ON outbox (address, tenant NULLS FIRST, next_attempt_at, id)
            WHERE status = 'pending'""")
