"""The books: tenants, prices, usage, payments, the ledger, and the two functions that write it.

Amounts are billionths of the deployment's currency. Rates and unit prices are in whole units.
"""

from engine.admin.ddl import append_only, run, sealed_by_tenant

revision = "0001"
down_revision = None

DEPLOYMENT = """
CREATE FUNCTION refuse_rewrite() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION '% is append-only', TG_TABLE_NAME USING ERRCODE = 'insufficient_privilege';
END $$;

CREATE TABLE deployment (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    payments text NOT NULL CHECK (payments IN ('sandbox', 'stripe-test', 'stripe-live')),
    currency text NOT NULL CHECK (currency ~ '^[A-Z]{3}$'),
    secret text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE markups (
    pinned_at timestamptz PRIMARY KEY,
    markup numeric NOT NULL CHECK (markup > 0 AND markup <= 1000),
    minimum bigint NOT NULL CHECK (minimum > 0)
);

CREATE TABLE tenants (
    tenant int PRIMARY KEY CHECK (tenant > 0),
    id text COLLATE "C" NOT NULL UNIQUE,
    name text NOT NULL,
    timezone text NOT NULL,
    email text,
    low_balance bigint CHECK (low_balance >= 0),
    created_at timestamptz NOT NULL DEFAULT now()
);

-- last_id numbers a tenant's usage rows and ledger entries alike. It rises under the wallet
-- lock, so every row up to it is committed: rollups, invoices and exports cut off by it.
CREATE TABLE wallets (
    tenant int PRIMARY KEY,
    postpaid boolean NOT NULL,
    suspended boolean NOT NULL DEFAULT false,
    balance bigint NOT NULL DEFAULT 0,
    last_id bigint NOT NULL DEFAULT 0,
    last_seq bigint NOT NULL DEFAULT 0,
    refusals bigint NOT NULL DEFAULT 0,
    posted_at timestamptz,
    closed_until date,
    accrued numeric NOT NULL DEFAULT 0
) WITH (fillfactor = 50);
"""

PRICES = """
-- Every change to prices, meters, exchange rates or the markup raises this version. Each debit
-- reads it, so no process prices from a stale cache.
CREATE TABLE price_book (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    version bigint NOT NULL
);

CREATE TABLE prices (
    id serial PRIMARY KEY,
    provider text NOT NULL,
    model text NOT NULL,
    source text NOT NULL CHECK (source IN ('catalogue', 'operator')),
    names text[] NOT NULL,
    effective_from timestamptz NOT NULL
);
CREATE INDEX ON prices (provider, model);

-- One flat set of rates, per million, with the conditions under which it applies.
CREATE TABLE price_rates (
    id serial PRIMARY KEY,
    price_id int NOT NULL REFERENCES prices,
    usd boolean NOT NULL,
    tier text NOT NULL,
    above_tokens int NOT NULL,
    starts_on date,
    from_minute int,
    to_minute int,
    weekdays_only boolean NOT NULL,
    input numeric NOT NULL CHECK (input > 0),
    cache_read numeric NOT NULL CHECK (cache_read >= 0),
    cache_write numeric NOT NULL CHECK (cache_write >= 0),
    output numeric NOT NULL CHECK (output >= 0),
    others jsonb NOT NULL CHECK (NOT others @? '$.* ? (@.double() < 0)')
);
CREATE INDEX ON price_rates (price_id);

CREATE TABLE exchange_rates (
    id serial PRIMARY KEY,
    per_usd numeric NOT NULL CHECK (per_usd > 0),
    effective_from timestamptz NOT NULL
);

CREATE TABLE meters (
    id serial PRIMARY KEY,
    event_type text NOT NULL,
    unit_price numeric NOT NULL CHECK (unit_price > 0),
    effective_from timestamptz NOT NULL
);
"""

PAYMENTS = """
CREATE TABLE topups (
    tenant int NOT NULL REFERENCES wallets,
    id text COLLATE "C" NOT NULL,
    amount bigint NOT NULL CHECK (amount > 0),
    status text NOT NULL DEFAULT 'open'
        CHECK (status IN ('open', 'processing', 'paid', 'failed', 'expired', 'mismatch')),
    automatic boolean NOT NULL DEFAULT false,
    save_card boolean NOT NULL DEFAULT false,
    idempotency_key text,
    promotion_code text,
    promotion_id text,
    discount bigint NOT NULL DEFAULT 0,
    session text COLLATE "C",
    checkout_url text,
    payment_intent text COLLATE "C",
    charge text COLLATE "C",
    receipt_url text,
    problem text,
    refunded bigint NOT NULL DEFAULT 0,
    disputed bigint NOT NULL DEFAULT 0,
    attempt int NOT NULL DEFAULT 0,
    version int NOT NULL DEFAULT 0,
    created_at timestamptz NOT NULL DEFAULT now(),
    checked_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant, id),
    UNIQUE (tenant, idempotency_key),
    CONSTRAINT nets_within_face_value
        CHECK (refunded >= 0 AND disputed >= 0 AND refunded + disputed <= amount)
);
CREATE UNIQUE INDEX one_automatic_attempt ON topups (tenant)
    WHERE automatic AND status IN ('open', 'processing');
CREATE UNIQUE INDEX promotion_once ON topups (tenant, promotion_code)
    WHERE status NOT IN ('failed', 'expired');
CREATE INDEX ON topups (tenant, created_at);
CREATE INDEX ON topups (checked_at) WHERE status IN ('open', 'processing');
CREATE INDEX ON topups (payment_intent);
CREATE INDEX ON topups (session);
CREATE INDEX ON topups (charge);

-- What Stripe confirmed: paid = face value - discount + tax.
CREATE TABLE payments (
    tenant int NOT NULL,
    topup_id text COLLATE "C" NOT NULL,
    stripe_id text NOT NULL CHECK (stripe_id <> ''),
    paid bigint NOT NULL CHECK (paid >= 0),
    discount bigint NOT NULL CHECK (discount >= 0),
    tax bigint NOT NULL CHECK (tax >= 0),
    confirmed_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant, topup_id),
    UNIQUE (tenant, stripe_id),
    FOREIGN KEY (tenant, topup_id) REFERENCES topups
);
"""

LEDGER = """
CREATE TABLE ledger_entries (
    id bigint NOT NULL,
    seq bigint NOT NULL,
    usage_id bigint,
    amount bigint NOT NULL,
    balance_after bigint NOT NULL,
    posted_at timestamptz NOT NULL,
    tenant int NOT NULL,
    kind text NOT NULL,
    topup_id text COLLATE "C",
    PRIMARY KEY (tenant, id),
    FOREIGN KEY (tenant, topup_id) REFERENCES payments,
    CONSTRAINT entry_has_its_cause CHECK (CASE
        WHEN kind = 'usage' THEN usage_id = id AND topup_id IS NULL AND amount < 0
        WHEN kind IN ('topup', 'reinstatement') THEN topup_id IS NOT NULL AND amount > 0
        WHEN kind IN ('refund', 'dispute') THEN topup_id IS NOT NULL AND amount < 0
    END IS TRUE),
    CONSTRAINT usage_never_overdraws CHECK (kind <> 'usage' OR balance_after >= 0)
);
CREATE UNIQUE INDEX credited_once ON ledger_entries (tenant, topup_id) WHERE kind = 'topup';
CREATE INDEX payment_entries ON ledger_entries (tenant, id) WHERE topup_id IS NOT NULL;

-- A postpaid row's counterpart of a ledger entry: proof that post_usage accepted it.
CREATE TABLE accruals (
    id bigint NOT NULL,
    tenant int NOT NULL,
    PRIMARY KEY (tenant, id)
);

-- A row shares its number with its entry or accrual. The deferred keys therefore need no UPDATE,
-- and the unique numbers make each link one-to-one. Wide columns come first, to save padding.
CREATE TABLE usage_events (
    id bigint NOT NULL,
    entry_id bigint,
    accrual_id bigint,
    charge bigint NOT NULL,
    cost bigint,
    minimum bigint,
    cap bigint,
    occurred_at timestamptz NOT NULL,
    recorded_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    tenant int NOT NULL,
    day date NOT NULL,
    rate_id int,
    meter_id int,
    units int,
    input int,
    cache_read int,
    cache_write int,
    output int,
    prompt_bytes int,
    completion_bytes int,
    estimated boolean NOT NULL,
    late boolean NOT NULL,
    markup numeric,
    unit_price numeric,
    reported_usd numeric,
    per_usd numeric,
    event_id text COLLATE "C" NOT NULL,
    provider text,
    item text COLLATE "C" NOT NULL,
    end_user text COLLATE "C",
    tags text[],
    extras jsonb,
    CONSTRAINT charged_once PRIMARY KEY (event_id, tenant),
    CONSTRAINT usage_has_its_entry FOREIGN KEY (tenant, entry_id)
        REFERENCES ledger_entries DEFERRABLE INITIALLY DEFERRED,
    CONSTRAINT usage_has_its_accrual FOREIGN KEY (tenant, accrual_id)
        REFERENCES accruals DEFERRABLE INITIALLY DEFERRED,
    CONSTRAINT debited_or_accrued
        CHECK ((entry_id IS NULL) <> (accrual_id IS NULL) AND coalesce(entry_id, accrual_id) = id),
    CONSTRAINT charge_follows_its_row CHECK ((charge > 0 AND CASE
        WHEN meter_id IS NOT NULL
            THEN units > 0 AND charge = ceil(units * unit_price * 1000000000.0)
        WHEN markup IS NULL OR cost < 0 THEN false
        WHEN estimated THEN charge >= minimum
            AND charge = least(greatest(ceil(cost * markup), minimum), cap)
        WHEN cost = 0 THEN charge = minimum
        ELSE charge = ceil(cost * markup)
    END) IS TRUE)
);
-- These predicates are always true. They hide each index from queries that do not name its
-- column, so that no statistics can make a look-up by event id walk all of a tenant's rows.
CREATE UNIQUE INDEX usage_by_number ON usage_events (tenant, id) WHERE id IS NOT NULL;
CREATE INDEX usage_by_time ON usage_events (tenant, occurred_at) WHERE occurred_at IS NOT NULL;
CREATE INDEX usage_by_item ON usage_events (tenant, item, occurred_at) WHERE item IS NOT NULL;
CREATE INDEX usage_by_user ON usage_events (tenant, end_user, occurred_at)
    WHERE end_user IS NOT NULL;
CREATE INDEX usage_estimated ON usage_events (tenant, occurred_at) WHERE estimated;
CREATE INDEX usage_late ON usage_events (tenant, occurred_at) WHERE late;

-- Row security keeps array operators away from indexes, so tags have a table.
CREATE TABLE usage_tags (
    occurred_at timestamptz NOT NULL,
    id bigint NOT NULL,
    tenant int NOT NULL,
    tag text COLLATE "C" NOT NULL,
    PRIMARY KEY (tenant, tag, occurred_at, id)
);
"""

FUNCTIONS = """
-- Steps 5 to 7 of the debit, for the usage rows that this transaction inserted. It takes no
-- amounts: it reads them from those rows. `route` is null, or on Citus the one tenant.
CREATE FUNCTION post_usage(route int, tenant_keys int[]) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, public, pg_temp AS $$
DECLARE
    fresh record;
    tagged record;
BEGIN
    PERFORM FROM wallets WHERE tenant = ANY (tenant_keys) ORDER BY tenant FOR NO KEY UPDATE;

    -- A postpaid row has no seq, since it gets no entry.
    SELECT array_agg(w.tenant) AS tenants, array_agg(u.id) AS ids, array_agg(u.charge) AS charges,
           array_agg(CASE WHEN NOT w.postpaid THEN w.last_seq + u.n END) AS seqs,
           array_agg(w.balance - u.so_far) AS balances,
           array_agg(greatest(w.posted_at, statement_timestamp())) AS times,
           bool_or(w.postpaid) AS any_postpaid, bool_or(u.has_tags) AS any_tagged, count(*) AS count
    INTO fresh
    FROM wallets w, LATERAL (
        SELECT id, charge, tags IS NOT NULL AS has_tags,
               row_number() OVER in_order AS n, sum(charge) OVER in_order AS so_far
        FROM usage_events WHERE tenant = coalesce(route, w.tenant) AND id > w.last_id
        WINDOW in_order AS (ORDER BY id ROWS UNBOUNDED PRECEDING)) u
    WHERE w.tenant = ANY (tenant_keys);

    IF fresh.any_tagged THEN
        SELECT array_agg(w.tenant) AS tenants, array_agg(u.tag) AS tags, array_agg(u.id) AS ids,
               array_agg(u.occurred_at) AS times
        INTO tagged
        FROM wallets w, LATERAL (
            SELECT unnest(tags) AS tag, occurred_at, id FROM usage_events
            WHERE tenant = coalesce(route, w.tenant) AND id > w.last_id OFFSET 0) u
        WHERE w.tenant = ANY (tenant_keys);
        INSERT INTO usage_tags (tenant, tag, occurred_at, id)
        SELECT * FROM unnest(tagged.tenants, tagged.tags, tagged.times, tagged.ids);
    END IF;

    -- 5. Decrement the wallet or, for postpaid usage, accrue.
    UPDATE wallets w SET
        balance = w.balance - CASE WHEN w.postpaid THEN 0 ELSE f.total END,
        accrued = w.accrued + CASE WHEN w.postpaid THEN f.total ELSE 0 END,
        last_seq = coalesce(f.seq, w.last_seq), last_id = f.id, posted_at = f.at
    FROM (SELECT tenant, sum(charge) AS total, max(seq) AS seq, max(id) AS id, max(at) AS at
          FROM unnest(fresh.tenants, fresh.charges, fresh.seqs, fresh.ids, fresh.times)
              AS r (tenant, charge, seq, id, at)
          GROUP BY tenant) f
    WHERE w.tenant = coalesce(route, f.tenant);

    -- 6. Append the entries. 7. Each takes its row's number, which links the two both ways.
    INSERT INTO ledger_entries (tenant, id, seq, kind, usage_id, amount, balance_after, posted_at)
    SELECT tenant, id, seq, 'usage', id, -charge, balance, at
    FROM unnest(fresh.tenants, fresh.ids, fresh.seqs, fresh.charges, fresh.balances, fresh.times)
        AS r (tenant, id, seq, charge, balance, at)
    WHERE seq IS NOT NULL;

    IF fresh.any_postpaid THEN
        INSERT INTO accruals (tenant, id)
        SELECT tenant, id FROM unnest(fresh.tenants, fresh.ids, fresh.seqs) AS r (tenant, id, seq)
        WHERE seq IS NULL;
    END IF;
    RETURN fresh.count;
END $$;

-- The only way into a wallet. Credits a confirmed top-up's face value once, then posts the
-- difference between the reversals that the ledger holds and those that Stripe now shows.
CREATE FUNCTION post_payment(tenant_key int, topup text, now_refunded bigint, now_disputed bigint)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, public, pg_temp AS $$
DECLARE
    w wallets;
    t topups;
    p payments;
    credit bigint;
    step record;
BEGIN
    SELECT * INTO w FROM wallets WHERE tenant = tenant_key FOR NO KEY UPDATE;
    SELECT * INTO t FROM topups WHERE tenant = tenant_key AND id = topup;
    SELECT * INTO p FROM payments WHERE tenant = tenant_key AND topup_id = topup;
    IF (p.paid + p.discount - p.tax = t.amount) IS NOT TRUE THEN
        RAISE EXCEPTION 'top-up % has no payment of its face value', topup
            USING ERRCODE = 'check_violation';
    END IF;

    PERFORM FROM ledger_entries WHERE tenant = tenant_key AND topup_id = topup AND kind = 'topup';
    credit := CASE WHEN FOUND THEN 0 ELSE t.amount END;
    UPDATE topups SET refunded = now_refunded, disputed = now_disputed
    WHERE tenant = tenant_key AND id = topup;

    FOR step IN
        SELECT * FROM (VALUES
            (1, 'topup', credit),
            (2, 'reinstatement',
                greatest(t.refunded - now_refunded, 0) + greatest(t.disputed - now_disputed, 0)),
            (3, 'refund', least(t.refunded - now_refunded, 0)),
            (4, 'dispute', least(t.disputed - now_disputed, 0))) steps (n, kind, amount)
        WHERE amount <> 0 ORDER BY n
    LOOP
        w.posted_at := greatest(w.posted_at, statement_timestamp());
        w.balance := w.balance + step.amount;
        w.last_id := w.last_id + 1;
        w.last_seq := w.last_seq + 1;
        UPDATE wallets SET balance = w.balance, last_id = w.last_id, last_seq = w.last_seq,
                           posted_at = w.posted_at
        WHERE tenant = tenant_key;
        INSERT INTO ledger_entries
            (tenant, id, seq, kind, topup_id, amount, balance_after, posted_at)
        VALUES (tenant_key, w.last_id, w.last_seq, step.kind, topup, step.amount, w.balance,
                w.posted_at);
    END LOOP;
END $$;

-- Pins the latest row of `markups`. NOT VALID binds new rows and leaves old ones as they are.
CREATE FUNCTION enforce_markup() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    m markups;
BEGIN
    SELECT * INTO STRICT m FROM markups ORDER BY pinned_at DESC LIMIT 1;
    ALTER TABLE usage_events DROP CONSTRAINT IF EXISTS markup_is_pinned;
    EXECUTE format(
        'ALTER TABLE usage_events ADD CONSTRAINT markup_is_pinned
         CHECK (markup = %L::numeric AND minimum = %L::bigint) NOT VALID', m.markup, m.minimum);
END $$;
"""

GRANTS = """
REVOKE ALL ON FUNCTION post_usage, post_payment, enforce_markup, refuse_rewrite FROM PUBLIC;
GRANT EXECUTE ON FUNCTION post_usage TO {ingest}, {payments};
GRANT EXECUTE ON FUNCTION post_payment TO {payments};

GRANT SELECT ON alembic_version, markups, price_book, prices, price_rates, exchange_rates, meters,
    tenants, wallets, ledger_entries, accruals, usage_events TO {portal}, {ingest}, {payments};
GRANT SELECT ON deployment, topups, payments, usage_tags TO {portal}, {payments};
GRANT SELECT (payments, currency) ON deployment TO {ingest};

GRANT INSERT ON prices, price_rates, exchange_rates, meters, tenants, wallets TO {portal};
GRANT USAGE ON prices_id_seq, price_rates_id_seq, exchange_rates_id_seq, meters_id_seq TO {portal};
GRANT UPDATE (version) ON price_book TO {portal};
GRANT UPDATE (name, email, low_balance) ON tenants TO {portal};
GRANT UPDATE (postpaid, suspended) ON wallets TO {portal};
CREATE POLICY starts_empty ON wallets AS RESTRICTIVE FOR INSERT
    WITH CHECK (balance = 0 AND accrued = 0 AND last_id = 0 AND last_seq = 0);

-- An UPDATE grant on one column is also what lets a role lock the row.
GRANT UPDATE (refusals) ON wallets TO {ingest}, {payments};
GRANT UPDATE (closed_until) ON wallets TO {payments};
GRANT INSERT (id, entry_id, accrual_id, charge, cost, minimum, cap, occurred_at, tenant, day,
    rate_id, meter_id, units, input, cache_read, cache_write, output, prompt_bytes,
    completion_bytes, estimated, late, markup, unit_price, reported_usd, per_usd, event_id,
    provider, item, end_user, tags, extras) ON usage_events TO {ingest}, {payments};

GRANT INSERT ON topups, payments TO {payments};
GRANT UPDATE (status, session, checkout_url, payment_intent, charge, receipt_url, problem,
    attempt, version, checked_at) ON topups TO {payments};
CREATE POLICY starts_unreversed ON topups AS RESTRICTIVE FOR INSERT
    WITH CHECK (refunded = 0 AND disputed = 0);
"""


def upgrade() -> None:
    for script in (DEPLOYMENT, PRICES, PAYMENTS, LEDGER, FUNCTIONS, GRANTS):
        run(script)
    append_only("deployment", "markups", "prices", "price_rates", "exchange_rates", "meters")
    append_only("payments", "ledger_entries", "accruals", "usage_events", "usage_tags")
    sealed_by_tenant("tenants", "wallets", "topups", "payments")
    sealed_by_tenant("ledger_entries", "accruals", "usage_events", "usage_tags")
