"""Everything that each database role may do. A new grant must be added here, and be justified."""

import pytest

# One line for each table: what may be done to all of it, or to the columns in brackets.
ALLOWED = {
    "ingest": """
        alembic_version: select;
        budgets: select;
        deployment: select (currency payments);
        exchange_rates: select;
        holds: select, insert, update, delete;
        insert_usage: execute;
        invoice_collections: select (overdue_from tenant);
        keep_unpaid: execute;
        ledger_entries: select (balance_after id tenant);
        meters: select;
        post_usage: execute;
        price_book: select;
        price_rates: select;
        price_withdrawals: select;
        prices: select;
        rate_cards: select;
        refusals: select, insert, update;
        rollup_marks: select;
        schema_support: select;
        tenants: select (id tenant timezone);
        uncharged_usage: select, insert, update (event_id last_seen turns);
        unpaid_turns: select;
        usage_events: select;
        usage_rollups: select;
        wallets: select, update (refusals);
    """,
    "payments": """
        accruals: select;
        alembic_version: select;
        alerts: select, insert;
        auto_topups: select, update (capped_until paused);
        budgets: select;
        corrected_rows: select;
        correction_sums: select;
        corrections: select;
        deployment: select (created_at currency payments);
        exchange_rates: select;
        holds: select, insert, update, delete;
        insert_usage: execute;
        invoice_collections: select, insert, update;
        invoices: select, insert;
        keep_unpaid: execute;
        ledger_entries: select;
        ledger_seals: select, insert;
        meters: select;
        month_ends: select, insert;
        payments: select, insert;
        post_payment: execute;
        post_usage: execute;
        price_book: select;
        price_rates: select;
        price_withdrawals: select;
        prices: select;
        rate_card_choices: select;
        rate_cards: select;
        receivable_entries: select, insert (added collected credited invoiced period returned
            tenant written_off);
        reconciliations: select, insert;
        refusals: select, insert, update;
        revenue_rollups: select, insert, update, delete;
        rollup_marks: select, insert, update;
        sandbox_objects: select, insert, update, delete;
        schedules: select, insert, update;
        schema_support: select;
        set_aside: select, insert, update, delete;
        stored_months: select, insert;
        stripe_customers: select, insert, update;
        stripe_reads: select, insert, update, delete;
        tenants: select;
        topups: select, insert, update (attempt charge checked_at checkout_url dispute_open
            next_attempt_at payment_intent problem receipt_url session status stripe_invoice
            unconfirmed version);
        uncharged_usage: select, insert, update (event_id last_seen turns);
        unpaid_turns: select;
        usage_events: select;
        usage_rollups: select, insert, update, delete;
        usage_tags: select;
        verifications: select, insert, update;
        wallets: select, update (closed_until refusals);
    """,
    "portal": """
        accruals: select;
        alembic_version: select;
        alerts: select, update (queued);
        api_keys: select, insert, update (revoked_at);
        audit_log: select, insert;
        auto_topups: select, insert, update, delete;
        branding: select, insert, update, delete;
        budgets: select, insert, update, delete;
        corrected_rows: select;
        correction_sums: select;
        corrections: select;
        deployment: select;
        exchange_rates: select, insert;
        holds: select;
        invoice_collections: select;
        invoices: select;
        ledger_entries: select;
        ledger_seals: select;
        memberships: select, insert, update, delete;
        meters: select, insert;
        month_ends: select;
        one_time_links: select, insert, update, delete;
        outbox: select, insert, update, delete;
        payments: select;
        price_book: select, update (version);
        price_rates: select, insert;
        price_withdrawals: select, insert;
        prices: select, insert;
        rate_card_choices: select, insert (rate_card tenant);
        rate_cards: select;
        receivable_entries: select;
        reconciliations: select;
        refusals: select;
        revenue_rollups: select;
        rollup_marks: select, insert;
        schedules: select;
        schema_support: select;
        sent_forms: select, insert, update, delete;
        sessions: select, insert, update, delete;
        set_aside: select, insert, update, delete;
        sso_identities: select, insert, delete;
        sso_requirement: select, insert, delete;
        stored_months: select;
        stripe_customers: select;
        stripe_reads: select;
        tenants: select, insert, update (email low_balance name);
        throttles: select, insert, update, delete;
        topups: select;
        uncharged_usage: select;
        unpaid_turns: select;
        usage_events: select;
        usage_rollups: select;
        usage_tags: select;
        users: select, insert, update, delete;
        verifications: select;
        wallets: select, insert, update (postpaid postpaid_since rate_card suspended);
        webhook_endpoints: select, insert, update (gone_at not_before), delete;
    """,
}

HELD = """
    SELECT c.relname || ': ' || string_agg(rights, ', ' ORDER BY n)
    FROM pg_class c,
        unnest('{SELECT,INSERT,UPDATE,DELETE,TRUNCATE,REFERENCES,TRIGGER}'::text[])
            WITH ORDINALITY p (name, n),
        LATERAL (SELECT lower(p.name) || CASE WHEN has_table_privilege(%(role)s, c.oid, p.name) THEN ''
            WHEN p.name IN ('SELECT', 'INSERT', 'UPDATE', 'REFERENCES') THEN (
                SELECT ' (' || string_agg(attname, ' ' ORDER BY attname) || ')' FROM pg_attribute
                WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
                  AND has_column_privilege(%(role)s, c.oid, attnum, p.name)) END AS rights) r
    WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'v') AND rights IS NOT NULL
    GROUP BY c.relname
    UNION ALL
    SELECT proname || ': execute' FROM pg_proc
    WHERE pronamespace = 'public'::regnamespace AND has_function_privilege(%(role)s, oid, 'EXECUTE')"""


@pytest.mark.parametrize("role", ALLOWED)
def test_a_role_holds_just_these_grants(site, role):
    [(name,)] = site.sql("SELECT current_user", role=role)
    held = {line for (line,) in site.sql(HELD, {"role": name})}
    assert held == {" ".join(line.split()) for line in ALLOWED[role].split(";") if line.strip()}


def test_no_rule_rests_on_a_restrictive_policy(site):
    """Citus would copy it to the shards as a permissive one, which refuses nothing."""
    assert site.sql("SELECT policyname FROM pg_policies WHERE permissive <> 'PERMISSIVE'") == []
