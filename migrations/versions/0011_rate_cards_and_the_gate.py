"""Rate cards, and a gate that leaves no role a way to insert usage or drop a debt by itself."""

from engine.admin.ddl import append_only, run, sealed_by_tenant

revision = "0011"
down_revision = "0010"

CARDS = """
-- Each pin adds a whole version of one card. `models` maps a price's "provider model" to its
-- markup, and `meters` a meter to its unit price. Both hold decimals as text.
CREATE TABLE rate_cards (
    id int PRIMARY KEY,
    name text COLLATE "C" NOT NULL,
    pinned_at timestamptz NOT NULL,
    markup numeric NOT NULL CHECK (markup > 0 AND markup <= 1000),
    minimum bigint NOT NULL CHECK (minimum > 0),
    models jsonb NOT NULL CHECK (NOT models @? '$.* ? (@.double() <= 0 || @.double() > 1000)'),
    meters jsonb NOT NULL CHECK (NOT meters @? '$.* ? (@.double() <= 0)')
);
CREATE INDEX ON rate_cards (name, id);
INSERT INTO rate_cards
SELECT row_number() OVER (ORDER BY pinned_at), 'default', pinned_at, markup, minimum, '{}', '{}'
FROM markups;
DROP TABLE markups;

CREATE TABLE rate_card_choices (
    tenant int NOT NULL,
    since timestamptz NOT NULL DEFAULT clock_timestamp(),
    rate_card text COLLATE "C" NOT NULL,
    PRIMARY KEY (tenant, since)
);
ALTER TABLE wallets ADD rate_card text COLLATE "C" NOT NULL DEFAULT 'default';

-- `price_id` names the model of a row that has no rates, because the provider reported its cost.
ALTER TABLE usage_events ADD reported_at timestamptz, ADD price_id int;

-- `priced` says that the turn must be collected at just this charge.
ALTER TABLE unpaid_turns ADD card_id int NOT NULL DEFAULT 1, ADD priced boolean NOT NULL DEFAULT false;
CREATE INDEX unpaid_in_order ON unpaid_turns (tenant, place) WHERE place IS NOT NULL;
DO $$ DECLARE card rate_cards; BEGIN
    FOR card IN SELECT * FROM rate_cards ORDER BY id LOOP
        UPDATE unpaid_turns SET card_id = card.id WHERE reported_at >= card.pinned_at;
    END LOOP;
END $$;

CREATE TABLE verifications (
    tenant int PRIMARY KEY,
    checked_id bigint NOT NULL,
    seq bigint NOT NULL,
    balance bigint NOT NULL,
    accrued numeric NOT NULL,
    pass_began_at timestamptz NOT NULL,
    sound_at timestamptz,
    fault text
) WITH (fillfactor = 50);
CREATE INDEX faulty_books ON verifications (tenant) WHERE fault IS NOT NULL;

CREATE INDEX budgets_by_user ON budgets (tenant, end_user);

-- The oldest program that can run on this schema, by the last migration that it knows.
CREATE TABLE schema_support (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    oldest text NOT NULL
);

-- Pins every markup that is on a card now. A turn that was left unpaid may have an earlier one.
-- NOT VALID binds new rows and leaves old ones as they are.
CREATE OR REPLACE FUNCTION enforce_markup() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    pinned record;
BEGIN
    SELECT array_agg(DISTINCT m) FILTER (WHERE in_force) AS markups, array_agg(DISTINCT m) AS ever,
           array_agg(DISTINCT minimum) FILTER (WHERE in_force) AS minimums
    INTO pinned
    FROM (SELECT *, id = max(id) OVER (PARTITION BY name) AS in_force FROM rate_cards) c,
        unnest(c.markup || ARRAY(SELECT value::numeric FROM jsonb_each_text(c.models))) m;
    ALTER TABLE usage_events DROP CONSTRAINT IF EXISTS markup_is_pinned;
    EXECUTE format(
        'ALTER TABLE usage_events ADD CONSTRAINT markup_is_pinned CHECK (CASE
             WHEN reported_at IS NULL
             THEN markup = ANY (%L::numeric[]) AND minimum = ANY (%L::bigint[])
             ELSE markup = ANY (%L::numeric[]) END) NOT VALID',
        pinned.markups, pinned.minimums, pinned.ever);
END $$;
SELECT enforce_markup();
"""

GATE = """
-- Step 2 of the debit. Under the wallet's lock, a new row must be numbered just above all that is
-- posted. The only entry that can then satisfy its foreign key is the one post_usage makes for it.
-- Returns the tenant and number of each row that was new, as JSON.
CREATE FUNCTION insert_usage(route int, tenant_keys int[], new_rows json) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, public, pg_temp AS $$
DECLARE
    keys int[];
    last_ids bigint[];
    stamped usage_events;
    inserted record;
BEGIN
    SELECT array_agg(tenant), array_agg(last_id) INTO keys, last_ids
    FROM (SELECT tenant, last_id FROM wallets WHERE tenant = ANY (tenant_keys)
          ORDER BY tenant FOR NO KEY UPDATE) locked;
    stamped.recorded_at := clock_timestamp();
    -- width_bucket is a binary search: it gives the place of a tenant among the sorted keys.
    WITH fresh AS (
        INSERT INTO usage_events SELECT * FROM json_populate_recordset(stamped, new_rows)
        ON CONFLICT (tenant, event_id) DO NOTHING RETURNING tenant, id, recorded_at)
    SELECT coalesce(array_to_json(array_agg(ARRAY[tenant, id]))::text, '[]') AS numbers,
           bool_or((tenant = keys[width_bucket(tenant, keys)]
                    AND id - last_ids[width_bucket(tenant, keys)] BETWEEN 1 AND 10000
                    AND recorded_at = stamped.recorded_at) IS NOT TRUE) AS out_of_turn
    INTO inserted FROM fresh;
    IF inserted.out_of_turn THEN
        RAISE EXCEPTION 'a usage row must take one of its wallet''s next numbers, and no time'
            USING ERRCODE = 'check_violation', CONSTRAINT = 'numbered_in_turn';
    END IF;
    RETURN inserted.numbers;
END $$;

-- The caller cannot choose the card or the time, since they decide the terms of collection.
CREATE FUNCTION keep_unpaid(tenant_key int, event text, owed bigint, queued bigint, turn text)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, public, pg_temp AS $$
DECLARE
    card text;
    version int;
BEGIN
    SELECT rate_card INTO STRICT card FROM wallets WHERE tenant = tenant_key FOR NO KEY UPDATE;
    SELECT max(id) INTO version FROM rate_cards WHERE name = card;
    INSERT INTO unpaid_turns (tenant, event_id, charge, place, reported_at, report, card_id, priced)
    VALUES (tenant_key, event, owed, queued, clock_timestamp(), turn, version, true);
END $$;
"""

POSTING = """
DROP FUNCTION post_usage;
-- Steps 5 to 7 of the debit, for the usage rows that this transaction inserted. It takes no
-- amounts: it reads them from those rows. `route` is null, or on Citus the one tenant.
CREATE FUNCTION post_usage(route int, tenant_keys int[], expected int DEFAULT NULL)
RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, public, pg_temp AS $$
DECLARE
    fresh record;
    tagged record;
    cards record;
    owing boolean;
    claims jsonb;
BEGIN
    -- There is no lock to take: a row that is not posted yet is this transaction's own, and
    -- insert_usage has locked its wallet. A postpaid row has no seq, since it gets no entry.
    SELECT array_agg(w.tenant) AS tenants, array_agg(u.id) AS ids, array_agg(u.charge) AS charges,
           array_agg(CASE WHEN NOT w.postpaid THEN w.last_seq + u.n END) AS seqs,
           array_agg(w.balance - u.so_far) AS balances,
           array_agg(greatest(w.posted_at, statement_timestamp())) AS times,
           array_agg(w.rate_card) AS cards, array_agg(u.markup) AS markups,
           array_agg(u.minimum) AS minimums,
           bool_or(w.postpaid) AS any_postpaid, bool_or(u.has_tags) AS any_tagged,
           bool_or(u.was_unpaid) AS any_unpaid, count(*) AS count
    INTO fresh
    FROM wallets w, LATERAL (
        SELECT id, charge, markup, minimum, tags IS NOT NULL AS has_tags,
               reported_at IS NOT NULL AS was_unpaid,
               row_number() OVER in_order AS n, sum(charge) OVER in_order AS so_far
        FROM usage_events WHERE tenant = coalesce(route, w.tenant) AND id > w.last_id
        WINDOW in_order AS (ORDER BY id ROWS UNBOUNDED PRECEDING)) u
    WHERE w.tenant = ANY (tenant_keys);

    IF fresh.count <> expected THEN
        RAISE EXCEPTION '% usage rows were accepted, but % would be posted', expected, fresh.count;
    END IF;

    -- Most rows have just their card's own markup. This is a statement of its own because on Citus
    -- none may name both a tenant's table and one of the price book's.
    SELECT jsonb_object_agg(u.card, c.id) AS ids,
           bool_or((c.models = '{}' AND c.meters = '{}' AND coalesce(u.markup, c.markup) = c.markup
                    AND coalesce(u.minimum, c.minimum) = c.minimum) IS NOT TRUE) AS any_special
    INTO cards
    FROM (SELECT DISTINCT unnest(fresh.cards), unnest(fresh.markups), unnest(fresh.minimums))
        AS u (card, markup, minimum)
    LEFT JOIN LATERAL (
        SELECT * FROM rate_cards WHERE name = u.card COLLATE "C" ORDER BY id DESC LIMIT 1) c ON true;
    PERFORM FROM unpaid_turns WHERE tenant = ANY (tenant_keys) LIMIT 1;
    owing := FOUND;

    -- For the rest: a row is on the card in force or, if it was left unpaid, on the card and at the
    -- charge of that time.
    IF cards.any_special OR fresh.any_unpaid OR owing THEN
        SELECT jsonb_agg(claim) INTO claims FROM (
            SELECT DISTINCT coalesce(t.card_id, (cards.ids ->> w.rate_card)::int) AS card_id,
                   u.markup, u.minimum, u.rate_id, u.price_id, u.unit_price,
                   CASE WHEN u.meter_id IS NOT NULL THEN u.item END AS meter,
                   u.reported_at IS NOT DISTINCT FROM t.reported_at
                       AND (t.priced IS NOT TRUE OR u.charge = t.charge) AS as_kept
            FROM wallets w CROSS JOIN LATERAL (
                SELECT * FROM usage_events
                WHERE tenant = coalesce(route, w.tenant) AND id > w.last_id OFFSET 0) u
            LEFT JOIN LATERAL (
                SELECT * FROM unpaid_turns
                WHERE tenant = coalesce(route, w.tenant) AND event_id = u.event_id OFFSET 0) t ON true
            WHERE w.tenant = ANY (tenant_keys)) claim;
        PERFORM FROM jsonb_to_recordset(claims) AS u (
            card_id int, markup numeric, minimum bigint, rate_id int, price_id int,
            unit_price numeric, meter text, as_kept boolean)
        LEFT JOIN rate_cards c ON c.id = u.card_id
        WHERE (u.as_kept AND coalesce(u.minimum, c.minimum) = c.minimum
            AND CASE WHEN u.meter IS NOT NULL
                THEN u.unit_price = coalesce((c.meters ->> u.meter)::numeric, u.unit_price)
                ELSE u.markup = coalesce((c.models ->> (
                    SELECT provider || ' ' || model FROM prices WHERE id = coalesce(
                        (SELECT price_id FROM price_rates WHERE id = u.rate_id), u.price_id)
                ))::numeric, c.markup) END) IS NOT TRUE;
        IF FOUND THEN
            RAISE EXCEPTION 'a usage row is not on the terms that are pinned for its tenant'
                USING ERRCODE = 'check_violation', CONSTRAINT = 'terms_are_pinned';
        END IF;
    END IF;

    -- This is the only way in which a debt goes.
    IF owing THEN
        DELETE FROM unpaid_turns t USING usage_events u
        WHERE t.tenant = ANY (tenant_keys) AND u.tenant = coalesce(route, t.tenant)
          AND u.event_id = t.event_id;
    END IF;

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

-- The only way into a wallet: a confirmed top-up's face value once, and then its reversals.
CREATE OR REPLACE FUNCTION post_payment(tenant_key int, topup text, now_refunded bigint, now_disputed bigint)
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
    IF EXISTS (SELECT FROM usage_events WHERE tenant = tenant_key AND id > w.last_id) THEN
        RAISE EXCEPTION 'a usage row is not posted yet, and would share an entry with this payment'
            USING ERRCODE = 'check_violation';
    END IF;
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
"""

GRANTS = """
REVOKE ALL ON FUNCTION insert_usage, keep_unpaid, post_usage FROM PUBLIC;
GRANT EXECUTE ON FUNCTION insert_usage, keep_unpaid, post_usage TO {ingest}, {payments};
REVOKE INSERT ON usage_events FROM {ingest}, {payments};
REVOKE INSERT, DELETE ON unpaid_turns FROM {ingest}, {payments};

GRANT SELECT ON rate_cards, schema_support TO {portal}, {ingest}, {payments};
GRANT SELECT ON rate_card_choices, verifications TO {portal}, {payments};
GRANT INSERT, UPDATE ON verifications TO {payments};
GRANT INSERT (tenant, rate_card) ON rate_card_choices TO {portal};
GRANT UPDATE (rate_card) ON wallets TO {portal};

-- Other services are given the `ingest` role's URL, so it reads only what a debit needs.
REVOKE SELECT ON tenants, invoice_collections, accruals, ledger_entries FROM {ingest};
GRANT SELECT (tenant, id, timezone) ON tenants TO {ingest};
GRANT SELECT (tenant, overdue_from) ON invoice_collections TO {ingest};
GRANT SELECT (tenant, id, balance_after) ON ledger_entries TO {ingest};
"""


def upgrade() -> None:
    for script in (CARDS, GATE, POSTING, GRANTS):
        run(script)
    append_only("rate_cards", "rate_card_choices")
    sealed_by_tenant("rate_card_choices", "verifications")
