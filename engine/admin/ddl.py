"""The few phrases that migrations repeat. Released migrations depend on their exact effect."""

from alembic import op
from psycopg import sql

from engine.core.roles import ROLES, role_name


def run(script: str) -> None:
    """Execute SQL in which `{portal}`, `{ingest}` and `{payments}` stand for the roles."""
    connection = op.get_bind().connection.driver_connection
    if connection is None:
        raise RuntimeError("migrations need a live connection")
    for role in ROLES:
        name = sql.Identifier(role_name(connection.info.dbname, role)).as_string()
        script = script.replace(f"{{{role}}}", name)
    connection.execute(script)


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
