"""Who made each key and invitation, fair delivery of messages, and work that was set aside.

Only the `portal` role now reads accounts and sends messages, and only `payments` raises alerts.
"""

from engine.admin.ddl import run, staff_only

revision = "0007"
down_revision = "0006"

ACCESS = """
ALTER TABLE api_keys ADD created_by text;
ALTER TABLE one_time_links ADD created_by text, ADD used_at timestamptz;
CREATE INDEX live_keys ON api_keys (created_at, id) WHERE revoked_at IS NULL;

-- The audit log knows who made the keys and invitations that exist already.
UPDATE api_keys k SET created_by = a.actor FROM audit_log a
WHERE a.action = 'key created' AND left(a.detail, 15) = k.id;
UPDATE one_time_links l SET created_by = (
    SELECT actor FROM audit_log a
    WHERE action = 'invited' AND a.tenant IS NOT DISTINCT FROM l.tenant
      AND detail = l.email || ' as ' || l.role ORDER BY id DESC LIMIT 1)
WHERE purpose = 'invitation';
"""

DELIVERY = """
ALTER TABLE alerts ADD digest text;
DROP INDEX alerts_raised_at_idx;
CREATE INDEX alerts_to_queue ON alerts (tenant, raised_at) WHERE NOT queued;
CREATE INDEX recent_alerts ON alerts (tenant, raised_at);

ALTER TABLE webhook_endpoints ADD gone_at timestamptz, ADD not_before timestamptz;

ALTER TABLE outbox ADD tenant int, ADD problem text, DROP CONSTRAINT outbox_status_check,
    ADD CHECK (status IN ('pending', 'sent', 'failed', 'cancelled'));
UPDATE outbox SET status = 'cancelled'
WHERE channel = 'webhook' AND (log -> -1 ->> 'result' = 'not sent: the endpoint was removed'
    OR status = 'pending' AND address NOT IN (SELECT id FROM webhook_endpoints));
CREATE UNIQUE INDEX sent_once ON outbox (message_id, address);
CREATE INDEX waiting_by_address ON outbox (address, next_attempt_at) WHERE status = 'pending';

ALTER TABLE schedules ADD problem text, ADD failing_since timestamptz;

CREATE TABLE set_aside (
    job text NOT NULL,
    tenant int NOT NULL,
    subject text NOT NULL,
    problem text NOT NULL,
    first_failed_at timestamptz NOT NULL DEFAULT now(),
    tried_at timestamptz NOT NULL,
    PRIMARY KEY (job, tenant, subject)
);
"""

GRANTS = """
GRANT SELECT, INSERT, UPDATE, DELETE ON set_aside TO {portal}, {payments};
GRANT UPDATE, DELETE ON outbox TO {portal};
GRANT UPDATE (gone_at, not_before) ON webhook_endpoints TO {portal};
GRANT UPDATE (queued) ON alerts TO {portal};

REVOKE ALL ON alerts FROM {ingest};
REVOKE UPDATE ON alerts FROM {payments};
REVOKE ALL ON outbox, webhook_endpoints, users, memberships, branding, deployment FROM {payments};
REVOKE ALL ON SEQUENCE outbox_id_seq FROM {payments};
GRANT SELECT (payments, currency, created_at) ON deployment TO {payments};
"""


def upgrade() -> None:
    for script in (ACCESS, DELIVERY, GRANTS):
        run(script)
    staff_only("set_aside")
