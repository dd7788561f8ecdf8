"""The few phrases that migrations repeat. Released migrations depend on their exact effect."""

import re

from alembic import op
from psycopg import sql

from engine.core.roles import ROLES, role_name

# Up to a semicolon that is not in a function's body, a string or a comment.
_STATEMENT = re.compile(r"(?:\$\$.*?\$\$|'[^']*'|--[^\n]*|[^;])+", re.DOTALL)


def run(script: str) -> None:
    """Execute SQL in which `{portal}`, `{ingest}` and `{payments}` stand for the roles."""
    connection = op.get_bind().connection.driver_connection
    if connection is None:
        raise RuntimeError("migrations need a live connection")
    for role in ROLES:
        name = sql.Identifier(role_name(connection.info.dbname, role)).as_string()
        script = script.replace(f"{{{role}}}", name)
    # One at a time, since Citus repeats to its workers the whole text that holds a statement.
    for statement in _STATEMENT.findall(script):
        connection.execute(statement)


def refers_by_tenant(table: str, *keys: str) -> None:
    """Foreign keys from a new table of tenants' rows. On Citus it must be sharded before it can
    refer to one that is."""
    run(f"""
        DO $$ BEGIN
            IF current_setting('turnledger.distributed', true) = 'on' THEN
                PERFORM create_distributed_table('{table}', 'tenant');
            END IF;
        END $$""")
    for key in keys:
        run(f"ALTER TABLE {table} ADD FOREIGN KEY {key}")


def append_only(*tables: str) -> None:
    """No service role is granted a rewrite; the trigger also stops the owner's slip."""
    for table in tables:
        run(f"""
            CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON {table}
            FOR EACH STATEMENT EXECUTE FUNCTION refuse_rewrite()""")


_STAFF = "current_setting('turnledger.staff', true) = 'on'"
_OWN = "tenant = nullif(current_setting('turnledger.tenant', true), '')::int"


def sealed_by_tenant(*tables: str) -> None:
    """`portal` sees one tenant's rows, all in a staff transaction, and otherwise none."""
    _seal(tables, f"{_OWN} OR {_STAFF}")


def staff_only(*tables: str) -> None:
    _seal(tables, _STAFF)


def _seal(tables: tuple[str, ...], visible: str) -> None:
    for table in tables:
        run(f"""
            ALTER TABLE {table} ENABLE ROW LEVEL SECURITY;
            CREATE POLICY sealed ON {table} TO {{portal}} USING ({visible});
            CREATE POLICY spanning ON {table} TO {{ingest}}, {{payments}} USING (true)""")
