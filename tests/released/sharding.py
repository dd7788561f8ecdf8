"""Shards a database on the first release's schema, as that release's `distribute` did."""

from engine.admin.owner import as_owner
from engine.core.roles import role_name

EVERYWHERE = "tenants price_book markups prices price_rates meters"
BY_TENANT = """wallets topups payments ledger_entries accruals usage_events usage_tags holds
    unpaid_turns budgets refusals alerts invoices invoice_collections rollup_marks usage_rollups
    ledger_seals stripe_customers auto_topups"""
SETTINGS = (
    "turnledger.distributed = on",
    "citus.propagate_set_commands = 'local'",
    "citus.enable_unsafe_triggers = on",
)


def distribute(url):
    """That release could shard only an empty database. Two steps give the same for a full one."""
    for step in (_spread, _finish):
        with as_owner(url) as tx:
            step(tx.plain.run, tx.plain.connection.info.dbname)


def _spread(run, name):
    run("SET LOCAL citus.multi_shard_modify_mode = 'sequential'")
    run("SET LOCAL citus.enable_unsafe_triggers = on")
    run("ALTER TABLE usage_events DROP CONSTRAINT markup_is_pinned")
    for table in EVERYWHERE.split():
        run("SELECT create_reference_table(%s)", [table])
    for table in BY_TENANT.split():
        run("SELECT create_distributed_table(%s, 'tenant')", [table])
    for function in ("post_usage", "post_payment"):
        run(
            """SELECT create_distributed_function(
                   %s::regproc::oid, '$1', colocate_with => 'wallets', force_delegation => true)""",
            [function],
        )


def _finish(run, name):
    run("SET LOCAL citus.multi_shard_modify_mode = 'sequential'")
    run("SELECT enforce_markup()")
    for role in ("ingest", "payments"):
        run(f"GRANT INSERT ON usage_events TO {role_name(name, role)}")
    for setting in SETTINGS:
        run(f"ALTER DATABASE {name} SET {setting}")
