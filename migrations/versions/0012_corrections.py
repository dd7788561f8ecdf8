"""Corrections and opening balances: the two top-ups that only the schema owner can start."""

from engine.admin.ddl import append_only, refers_by_tenant, run, sealed_by_tenant

revision = "0012"
down_revision = "0011"

CORRECTIONS = """
-- What one run of `correct` gave back to one tenant, for its prepaid or for its postpaid rows.
-- Prepaid rows come back as a top-up. Postpaid rows come off the invoice that is issued next,
-- which is the one that finds the wallet's closed_until as it is here.
CREATE TABLE corrections (
    tenant int NOT NULL,
    id text COLLATE "C" NOT NULL,
    name text NOT NULL,
    reason text NOT NULL,
    terms text NOT NULL,
    count bigint NOT NULL CHECK (count > 0),
    amount numeric NOT NULL CHECK (amount > 0),
    postpaid boolean NOT NULL,
    topup_id text COLLATE "C",
    closed_until date,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant, id),
    UNIQUE (tenant, name, postpaid),
    UNIQUE (tenant, topup_id),
    CONSTRAINT credited_or_invoiced CHECK (postpaid = (topup_id IS NULL))
);
CREATE INDEX ON corrections (name);

CREATE TABLE corrected_rows (
    usage_id bigint NOT NULL,
    amount bigint NOT NULL CHECK (amount > 0),
    tenant int NOT NULL,
    correction_id text COLLATE "C" NOT NULL,
    CONSTRAINT corrected_once PRIMARY KEY (tenant, usage_id)
);
CREATE INDEX ON corrected_rows (tenant, correction_id, usage_id);

-- For the revenue report. `cost` is how much lower a repriced row's cost turned out to be.
CREATE TABLE correction_sums (
    tenant int NOT NULL,
    correction_id text COLLATE "C" NOT NULL,
    month date NOT NULL,
    item text COLLATE "C" NOT NULL,
    amount numeric NOT NULL CHECK (amount > 0),
    cost numeric NOT NULL,
    PRIMARY KEY (tenant, correction_id, month, item)
);
CREATE INDEX ON correction_sums (month);

GRANT SELECT ON corrections, corrected_rows, correction_sums TO {portal}, {payments};

ALTER TABLE invoices DROP CONSTRAINT invoices_total_check;
ALTER TABLE invoices DROP CONSTRAINT invoices_carried_in_check;
ALTER TABLE invoices DROP CONSTRAINT invoices_check;
ALTER TABLE invoices ADD CONSTRAINT due_within_what_is_owed
    CHECK (amount_due >= 0 AND amount_due <= greatest(total + carried_in, 0));
"""

BOUNDS = """
-- A correction is inserted after its rows, and must be their sum. No row gives back more than it
-- was charged, or in another way than it was paid.
CREATE FUNCTION check_correction() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, public, pg_temp AS $$
BEGIN
    IF (SELECT count(*) = NEW.count AND sum(c.amount) = NEW.amount
               AND bool_and((c.amount <= u.charge AND NEW.postpaid = (u.entry_id IS NULL)) IS TRUE)
        FROM corrected_rows c LEFT JOIN usage_events u ON u.tenant = c.tenant AND u.id = c.usage_id
        WHERE c.tenant = NEW.tenant AND c.correction_id = NEW.id) IS NOT TRUE THEN
        RAISE EXCEPTION 'correction % is not what its rows give back', NEW.id
            USING ERRCODE = 'check_violation';
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER sum_of_its_rows AFTER INSERT ON corrections
    FOR EACH ROW EXECUTE FUNCTION check_correction();

-- An opening balance is a tenant's first entry. A correction credits what its rows give back,
-- rounded up to the smallest amount that Stripe counts: a cent, or one unit where there are none.
CREATE FUNCTION check_purpose() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, public, pg_temp AS $$
DECLARE
    why text := (SELECT purpose FROM topups WHERE tenant = NEW.tenant AND id = NEW.topup_id);
BEGIN
    IF why = 'opening' AND NEW.seq > 1 THEN
        RAISE EXCEPTION 'an opening balance must be the first entry'
            USING ERRCODE = 'check_violation';
    ELSIF why = 'correction' AND NOT EXISTS (
        SELECT FROM corrections WHERE tenant = NEW.tenant AND topup_id = NEW.topup_id
            AND NEW.amount IN (ceil(amount * 1e-7) * 1e7, ceil(amount * 1e-9) * 1e9)
    ) THEN
        RAISE EXCEPTION 'top-up % is not what a correction gives back', NEW.topup_id
            USING ERRCODE = 'check_violation';
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER within_its_purpose AFTER INSERT ON ledger_entries
    FOR EACH ROW WHEN (NEW.kind = 'topup') EXECUTE FUNCTION check_purpose();

REVOKE ALL ON FUNCTION check_correction, check_purpose FROM PUBLIC;
CREATE UNIQUE INDEX one_opening ON topups (tenant) WHERE purpose = 'opening';
"""


def upgrade() -> None:
    run(CORRECTIONS)
    refers_by_tenant(
        "corrections", "(tenant) REFERENCES wallets", "(tenant, topup_id) REFERENCES topups"
    )
    refers_by_tenant("correction_sums", "(tenant, correction_id) REFERENCES corrections")
    run(BOUNDS)
    append_only("corrections", "corrected_rows", "correction_sums")
    sealed_by_tenant("corrections", "corrected_rows", "correction_sums")
