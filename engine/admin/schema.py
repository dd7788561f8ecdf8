"""Creating and migrating the schema, as its owner."""

import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from urllib.parse import quote, urlencode

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import Connection, NullPool, exc

from engine.core import deployment
from engine.core.database import Tx, new_engine, unavailable
from engine.errors import Conflict, Invalid, Misconfigured
from engine.money import Nanos

ROLES = ("portal", "ingest", "payments")

# A wheel carries the migrations inside the package; a checkout has them beside it.
_PACKAGE = Path(__file__).parents[1]
MIGRATIONS = next(
    p for p in (_PACKAGE / "migrations", _PACKAGE.parent / "migrations") if p.is_dir()
)


def role_name(database: str, role: str) -> str:
    """Roles belong to the whole server, so each database has its own three."""
    return f"{database}_{role}"


def known_revisions() -> list[str]:
    return sorted(path.name[:4] for path in (MIGRATIONS / "versions").glob("[0-9]*.py"))


def revision(tx: Tx) -> str | None:
    if tx.plain.value("SELECT to_regclass('public.alembic_version')") is None:
        return None
    found: str | None = tx.plain.value("SELECT version_num FROM alembic_version")
    return found


def check_current(tx: Tx) -> None:
    found, known = revision(tx), known_revisions()
    if found is None:
        raise Misconfigured("this database is empty: run `turnledger init`")
    if found not in known:
        raise Misconfigured(
            f"the schema ({found}) is newer than this program ({known[-1]}): upgrade turnledger"
        )
    if found != known[-1]:
        raise Misconfigured(
            f"the schema ({found}) is behind this program ({known[-1]}): run `turnledger migrate`"
        )


class Owner:
    """A transaction as the schema owner. Whatever it does commits whole, or not at all."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.tx = Tx(connection)

    def migrate(self, target: str = "head") -> None:
        # Alembic is slow to import, and only these commands need it.
        from alembic import command
        from alembic.config import Config

        if (found := revision(self.tx)) and found not in known_revisions():
            check_current(self.tx)
        config = Config(attributes={"connection": self._connection})
        config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        command.upgrade(config, target)

    def create_roles(self, passwords: Mapping[str, str]) -> None:
        database = self.tx.plain.connection.info.dbname
        if len(role_name(database, "payments").encode()) > 63:
            raise Misconfigured("the database's name must be at most 54 bytes")
        quoted = sql.Identifier(database).as_string()
        self.tx.plain.run(f"REVOKE ALL ON DATABASE {quoted} FROM PUBLIC")
        self.tx.plain.run("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
        for role in ROLES:
            name = role_name(database, role)
            exists = self.tx.plain.value("SELECT 1 FROM pg_roles WHERE rolname = %s", [name])
            statement = sql.SQL("{} ROLE {} LOGIN PASSWORD {}").format(
                sql.SQL("ALTER" if exists else "CREATE"), sql.Identifier(name), passwords[role]
            )
            self.tx.plain.run(statement.as_string())
            self.tx.plain.run(
                f"GRANT CONNECT ON DATABASE {quoted} TO {sql.Identifier(name).as_string()}"
            )

    def pin(self, markup: Decimal, minimum: Nanos) -> None:
        """From now on, PostgreSQL refuses a usage row with any other markup or minimum."""
        if not 0 < markup <= 1000:
            raise Invalid("the markup must be above 0 and at most 1000; 1.25 adds 25%", "markup")
        if minimum <= 0:
            raise Invalid("the minimum charge must be above zero", "minimum-charge")
        # With the table locked first, every row under the old terms is older than the new ones.
        self.tx.plain.run("LOCK TABLE usage_events")
        self.tx.plain.run(
            "INSERT INTO markups VALUES (clock_timestamp(), %s, %s)", [markup, minimum]
        )
        self.tx.plain.run("UPDATE price_book SET version = version + 1")
        self.tx.plain.run("SELECT enforce_markup()")


@contextmanager
def as_owner(url: str) -> Iterator[Owner]:
    engine = new_engine(creator=lambda: psycopg.connect(url), poolclass=NullPool)
    try:
        with engine.begin() as connection:
            owner = Owner(connection)
            # Several nodes may start a migration at once; the later ones find it done.
            owner.tx.plain.run("SELECT pg_advisory_xact_lock(hashtext('turnledger schema'))")
            owner.tx.plain.run("SET LOCAL search_path = public")
            if owner.tx.plain.connection.info.server_version < 150000:
                raise Misconfigured("turnledger needs PostgreSQL 15 or later")
            if owner.tx.plain.value("SHOW server_encoding") != "UTF8":
                raise Misconfigured("the database must be created with ENCODING 'UTF8'")
            yield owner
            owner.tx.flush()
    except (psycopg.OperationalError, exc.OperationalError) as error:
        raise unavailable(error) from error
    except psycopg.errors.InsufficientPrivilege as error:
        raise Misconfigured(
            f"{error.diag.message_primary}: the role must own the database and have CREATEROLE"
        ) from error


def initialise(
    url: str,
    passwords: Mapping[str, str],
    *,
    payments: str,
    markup: Decimal,
    minimum: Nanos,
    currency: str,
) -> None:
    """Create the roles and schema, stamp the deployment, and load the price catalogue."""
    from babel.numbers import is_currency

    from engine.pricing import catalogue, changes

    if not is_currency(currency := currency.strip().upper()):
        raise Invalid("the currency must be an ISO 4217 code such as USD", "currency")
    with as_owner(url) as owner:
        if revision(owner.tx) is not None:
            stamped = deployment.load(owner.tx)
            raise Conflict(
                f"this database is already initialised ({stamped.payments}, "
                f"{stamped.currency.code}), and those never change; use another one"
            )
        owner.create_roles(passwords)
        owner.migrate()
        owner.tx.plain.run(
            "INSERT INTO deployment (payments, currency, secret) VALUES (%s, %s, %s)",
            [payments, currency, secrets.token_urlsafe(32)],
        )
        owner.tx.plain.run("INSERT INTO price_book (version) VALUES (0)")
        owner.pin(markup, minimum)
        changes.sync_catalogue(owner.tx, catalogue.entries(), apply=True)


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
