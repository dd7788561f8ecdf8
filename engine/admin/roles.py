"""Creating the service's three roles."""

import re
import secrets
from collections.abc import Mapping
from urllib.parse import quote, urlencode

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict

from engine.core.database import Tx
from engine.core.roles import ROLES, role_name
from engine.errors import Misconfigured


def create(tx: Tx, passwords: Mapping[str, str]) -> None:
    """Roles that exist already, from an earlier database of this name, get new passwords."""
    plain = tx.plain
    database = plain.connection.info.dbname
    if len(role_name(database, "payments").encode()) > 63:
        raise Misconfigured("the database's name must be at most 54 bytes")
    quoted = sql.Identifier(database).as_string()
    plain.run(f"REVOKE ALL ON DATABASE {quoted} FROM PUBLIC")
    plain.run("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    # A REVOKE by someone who is not the owner only warns.
    if plain.value("SELECT has_schema_privilege('public', 'public', 'CREATE')"):
        raise Misconfigured(
            "every role may create tables in the schema public, and this one does not own that "
            "schema: have its owner run `REVOKE CREATE ON SCHEMA public FROM PUBLIC`"
        )
    if plain.value("SELECT has_database_privilege('public', current_database(), 'TEMP')"):
        raise Misconfigured(f"the role must own the database {database}")
    for role in ROLES:
        name = role_name(database, role)
        _set_password(tx, name, passwords[role])
        plain.run(f"GRANT CONNECT ON DATABASE {quoted} TO {sql.Identifier(name).as_string()}")


def _set_password(tx: Tx, name: str, password: str) -> None:
    # The server is sent only a verifier, since it may log this statement.
    pgconn = tx.plain.connection.pgconn
    verifier = pgconn.encrypt_password(password.encode(), name.encode(), b"scram-sha-256").decode()
    exists = tx.plain.value("SELECT 1 FROM pg_roles WHERE rolname = %s", [name])
    verb = sql.SQL("ALTER" if exists else "CREATE")
    statement = sql.SQL("{} ROLE {} LOGIN PASSWORD {}").format(verb, sql.Identifier(name), verifier)
    try:
        tx.plain.run(statement.as_string())
    except psycopg.errors.InsufficientPrivilege:
        if not exists:
            raise
        raise Misconfigured(
            f"the role {name} exists and belongs to another owner: have that owner drop it, or "
            "use a database with another name"
        ) from None


def new_passwords() -> dict[str, str]:
    return {role: secrets.token_urlsafe(24) for role in ROLES}


def role_url(owner_url: str, role: str, password: str) -> str:
    """The owner's URL, as one of the three roles."""
    options = {key: str(value) for key, value in conninfo_to_dict(owner_url).items()}
    user = options.pop("user", "")
    database = options.pop("dbname", user)
    options.pop("password", None)
    address = ""
    if re.fullmatch(r"[\w.-]+", options.get("host", "")):
        address = options.pop("host") + (f":{options.pop('port')}" if "port" in options else "")
    query = f"?{urlencode(options, quote_via=quote, safe='/')}" if options else ""
    login = f"{quote(role_name(database, role), safe='')}:{password}"
    return f"postgresql://{login}@{address}/{quote(database, safe='')}{query}"
