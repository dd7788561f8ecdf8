"""Month end: dated movements of receivables, the months that are stored, and revenue from meters."""

from engine.admin.ddl import append_only, refers_by_tenant, run, sealed_by_tenant, staff_only

revision = "0015"
down_revision = "0014"

SCRIPT = """
-- What an invoice's collection changed by, and when. An invoice is owed
-- invoiced + added - collected - credited - written_off.
CREATE TABLE receivable_entries (
    tenant int NOT NULL,
    period date NOT NULL,
    posted_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    invoiced numeric NOT NULL DEFAULT 0,
    added numeric NOT NULL DEFAULT 0,
    collected numeric NOT NULL DEFAULT 0,
    credited numeric NOT NULL DEFAULT 0,
    written_off numeric NOT NULL DEFAULT 0,
    returned numeric NOT NULL DEFAULT 0,
    PRIMARY KEY (tenant, period, posted_at)
);
CREATE INDEX ON receivable_entries (posted_at);

-- `usage_by_month` is all the usage posted up to the month's end, by the month that it happened in.
CREATE TABLE stored_months (
    month date PRIMARY KEY CHECK (extract(day FROM month) = 1),
    usage_by_month jsonb NOT NULL
);

-- Each tenant's running totals at the end of a UTC month, which cover its rows up to last_id.
CREATE TABLE month_ends (
    month date NOT NULL,
    tenant int NOT NULL,
    last_id bigint NOT NULL,
    totals jsonb NOT NULL,
    PRIMARY KEY (month, tenant)
);

ALTER TABLE revenue_rollups ADD metered numeric NOT NULL DEFAULT 0;

GRANT SELECT ON receivable_entries, stored_months, month_ends TO {portal}, {payments};
GRANT INSERT ON stored_months, month_ends TO {payments};
GRANT INSERT (tenant, period, invoiced, added, collected, credited, written_off, returned)
    ON receivable_entries TO {payments};
"""

# When an invoice was settled was not kept, so its due date stands in for that.
STORED = """
INSERT INTO receivable_entries (tenant, period, posted_at, invoiced)
SELECT tenant, period, closed_at, amount_due FROM invoices WHERE amount_due > 0;

INSERT INTO receivable_entries (tenant, period, posted_at, collected, credited)
SELECT tenant, period, greatest(least(due_at, now()), closed_at + interval '1 second'),
       CASE WHEN status = 'paid' THEN amount_due ELSE 0 END,
       CASE WHEN status = 'void' THEN amount_due ELSE 0 END
FROM invoices JOIN invoice_collections USING (tenant, period) WHERE status IN ('paid', 'void');

WITH meters AS MATERIALIZED (
    SELECT tenant, date_trunc('month', day::timestamp)::date AS month, item, sum(charge) AS charge
    FROM usage_rollups WHERE facet = 'all' AND metered GROUP BY 1, 2, 3)
UPDATE revenue_rollups r SET metered = m.charge FROM (
    SELECT 'model', month, item, sum(charge) FROM meters GROUP BY month, item UNION ALL
    SELECT 'tenant', month, tenant::text, sum(charge) FROM meters GROUP BY month, tenant
) m (grouping, month, key, charge)
WHERE (r.grouping, r.month, r.key) = (m.grouping, m.month, m.key);
"""


def upgrade() -> None:
    run(SCRIPT)
    refers_by_tenant("receivable_entries", "(tenant, period) REFERENCES invoices")
    run(STORED)
    append_only("receivable_entries", "stored_months", "month_ends")
    sealed_by_tenant("receivable_entries", "month_ends")
    staff_only("stored_months")
