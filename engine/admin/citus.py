"""Sharding tenant data across a Citus cluster. The same code then runs on it."""

from psycopg import sql

from engine.admin import schema
from engine.core.database import Tx
from engine.errors import Misconfigured

# Read inside statements that run on a shard, so every node needs a copy.
_EVERYWHERE = ("tenants", "price_book", "markups", "prices", "price_rates", "meters")
# Each comes after the tables that it refers to.
_BY_TENANT = (
    *("wallets", "topups", "payments", "ledger_entries", "accruals", "usage_events", "usage_tags"),
    *("holds", "unpaid_turns", "budgets", "refusals", "alerts", "invoices", "invoice_collections"),
    *("rollup_marks", "usage_rollups", "ledger_seals", "stripe_customers", "auto_topups"),
    "uncharged_usage",
)
_FUNCTIONS = ("post_usage(int, int[])", "post_payment(int, text, bigint, bigint)")


def distribute(owner_url: str) -> bool:
    """False if it was done before. Run it on the coordinator, as a superuser, with `serve` stopped."""
    with schema.as_owner(owner_url) as owner:
        tx = owner.tx
        schema.check_current(tx)
        if not tx.plain.value("SELECT 1 FROM pg_extension WHERE extname = 'citus'"):
            raise Misconfigured("this database does not have the citus extension")
        if tx.plain.value(
            "SELECT 1 FROM pg_dist_partition WHERE logicalrelid = 'wallets'::regclass"
        ):
            return False
        tx.plain.run("SET LOCAL citus.multi_shard_modify_mode = 'sequential'")
        tx.plain.run("SET LOCAL citus.enable_unsafe_triggers = on")
        # Citus would check old rows against today's markup as it copies them.
        tx.plain.run("ALTER TABLE usage_events DROP CONSTRAINT markup_is_pinned")
        for table in _EVERYWHERE:
            tx.plain.run("SELECT create_reference_table(%s)", [table])
        for table in _BY_TENANT:
            tx.plain.run("SELECT create_distributed_table(%s, 'tenant')", [table])
        for function in _FUNCTIONS:
            # Delegated, it runs on the connection that holds the caller's lock and rows.
            tx.plain.run(
                """SELECT create_distributed_function(
                       %s::regprocedure, '$1', colocate_with => 'wallets', force_delegation => true)""",
                [function],
            )
        tx.plain.run("SELECT enforce_markup()")
        _configure(tx)
    return True


def _configure(tx: Tx) -> None:
    name = tx.plain.connection.info.dbname
    # The coordinator fills in defaults before it passes a row on.
    writers = (sql.Identifier(schema.role_name(name, role)) for role in ("ingest", "payments"))
    grant = sql.SQL("GRANT INSERT ON usage_events TO {}, {}").format(*writers)
    tx.plain.run(grant.as_string())
    for setting in (
        "turnledger.distributed = on",
        # Row security reads the tenant that each transaction sets.
        "citus.propagate_set_commands = 'local'",
        "citus.enable_unsafe_triggers = on",
    ):
        tx.plain.run(f"ALTER DATABASE {sql.Identifier(name).as_string()} SET {setting}")
