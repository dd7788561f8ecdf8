"""Sharding tenant data across a Citus cluster. The same code then runs on it."""

from psycopg import sql

from engine.core.database import Tx
from engine.core.roles import role_name
from engine.errors import Misconfigured

# Read inside statements that run on a shard, so every node needs a copy.
_EVERYWHERE = ("tenants", "price_book", "rate_cards", "prices", "price_rates", "meters")
# Each comes after the tables that it refers to.
_BY_TENANT = (
    *("wallets", "topups", "payments", "ledger_entries", "accruals", "usage_events", "usage_tags"),
    *("holds", "unpaid_turns", "budgets", "refusals", "alerts", "invoices", "invoice_collections"),
    *("rollup_marks", "usage_rollups", "ledger_seals", "stripe_customers", "auto_topups"),
    "uncharged_usage",
    "rate_card_choices",
    "verifications",
    *("receivable_entries", "month_ends"),
    *("corrections", "corrected_rows", "correction_sums"),
)
_FUNCTIONS = ("insert_usage", "post_usage", "keep_unpaid", "post_payment")
# On one server these roles cannot supply a row's time, which is left to its default.
_INSERTS_SOME_COLUMNS = {"rate_card_choices": "portal", "receivable_entries": "payments"}


def distribute(tx: Tx) -> bool:
    """False if it was done before. Run it on the coordinator, as a superuser, with `serve` stopped."""
    if not tx.plain.value("SELECT 1 FROM pg_extension WHERE extname = 'citus'"):
        raise Misconfigured("this database does not have the citus extension")
    if "wallets" in _sharded(tx):
        return False
    tx.plain.run("SET LOCAL citus.multi_shard_modify_mode = 'sequential'")
    tx.plain.run("SET LOCAL citus.enable_unsafe_triggers = on")
    # Citus would check old rows against today's markup as it copies them.
    tx.plain.run("ALTER TABLE usage_events DROP CONSTRAINT markup_is_pinned")
    tx.plain.run("SELECT seal_tables_read_whole(sharded => true)")
    _spread(tx)
    tx.plain.run("SELECT enforce_markup()")
    name = sql.Identifier(tx.plain.connection.info.dbname).as_string()
    for setting in (
        "turnledger.distributed = on",
        # Row security reads the tenant that each transaction sets.
        "citus.propagate_set_commands = 'local'",
        "citus.enable_unsafe_triggers = on",
    ):
        tx.plain.run(f"ALTER DATABASE {name} SET {setting}")
    return True


def keep_up(tx: Tx) -> None:
    """After a migration, spread its new tables and functions, if the database is sharded."""
    if tx.plain.value("SELECT current_setting('turnledger.distributed', true) = 'on'"):
        _spread(tx)


def _sharded(tx: Tx) -> set[str]:
    """By tenant, or copied to every node. The view `citus_tables` would say so too, but it measures
    them from another connection, and so waits for ever for a table that this one has changed."""
    listed = (
        "SELECT logicalrelid::text FROM pg_dist_partition WHERE partmethod = 'h' OR repmodel = 't'"
    )
    return set(tx.plain.column(listed))


def _spread(tx: Tx) -> None:
    done = _sharded(tx)
    # The rows are only moving, so the triggers that guard them stay quiet, on the workers too.
    tx.plain.run("SET LOCAL citus.propagate_set_commands = 'local'")
    tx.plain.run("SET LOCAL session_replication_role = replica")
    for table in _EVERYWHERE:
        if table not in done:
            tx.plain.run("SELECT create_reference_table(%s)", [table])
    for table in _BY_TENANT:
        if table not in done:
            tx.plain.run("SELECT create_distributed_table(%s, 'tenant')", [table])
    # Citus leaves the coordinator's copy behind, where `erase` would never reach it.
    for table in (*_EVERYWHERE, *_BY_TENANT):
        tx.plain.run("SELECT truncate_local_data_after_distributing_table(%s)", [table])
    tx.plain.run("SET LOCAL session_replication_role = origin")
    for function in _FUNCTIONS:
        # Delegated, it runs on the connection that holds the caller's lock and rows.
        tx.plain.run(
            """SELECT create_distributed_function(
                   %s::regproc::oid, '$1', colocate_with => 'wallets', force_delegation => true)""",
            [function],
        )
    # The coordinator fills in defaults before it passes a row on, which takes the right to.
    for table, role in _INSERTS_SOME_COLUMNS.items():
        name = sql.Identifier(role_name(tx.plain.connection.info.dbname, role)).as_string()
        tx.plain.run(f"GRANT INSERT ON {table} TO {name}")
