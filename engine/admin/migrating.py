"""Creating and migrating the schema. Nothing here is imported lazily, since debits would wait."""

import secrets
from collections.abc import Mapping
from decimal import Decimal

from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory
from babel.numbers import is_currency
from sqlalchemy import delete

from engine.admin import citus, pins, roles, schema
from engine.admin.owner import as_owner, between_debits
from engine.admin.schema import check_current, known_revisions, revision, too_new
from engine.core import deployment
from engine.core.database import Tx
from engine.core.models.deployment import DeploymentStamp, SchemaSupport
from engine.core.models.prices import PriceBookVersion
from engine.errors import Conflict, Invalid
from engine.money import Nanos
from engine.pricing import catalogue, changes, rate_cards


def migrate(tx: Tx, target: str = "head") -> None:
    config = Config(attributes={"connection": tx.connection()})
    config.set_main_option("script_location", str(schema.MIGRATIONS).replace("%", "%%"))
    command.upgrade(config, target)
    if target in ("head", known_revisions()[-1]):
        # A migration that the program before it can run on says `older_nodes_can_stay = True`.
        newest_first = ScriptDirectory.from_config(config).walk_revisions()
        breaking = (s for s in newest_first if not getattr(s.module, "older_nodes_can_stay", False))
        tx.execute(delete(SchemaSupport))
        tx.add(SchemaSupport(oldest=next(breaking).revision))
        tx.flush()


def upgrade(tx: Tx) -> tuple[str, str]:
    """Bring a database that is in use up to date. Returns its revisions before and after."""
    before, latest = revision(tx), known_revisions()[-1]
    if before is None or before == latest:
        check_current(tx)
        return latest, latest
    if before > latest:
        raise too_new(before)

    def change() -> None:
        migrate(tx)
        citus.keep_up(tx)

    between_debits(tx, change)
    return before, latest


def add_new_prices(tx: Tx) -> None:
    """A new release can price more of the catalogue. No rate that is in force changes.

    It is slow, so it does not belong in the transaction of `upgrade`, for which debits wait.
    """
    changes.sync_catalogue(tx, catalogue.entries(), apply=True, only_additions=True)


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
    if not is_currency(currency := currency.strip().upper()):
        raise Invalid("the currency must be an ISO 4217 code such as USD", "currency")
    with as_owner(url) as tx:
        if revision(tx) is not None:
            stamped = deployment.load(tx)
            raise Conflict(
                f"this database is already initialised ({stamped.payments}, "
                f"{stamped.currency.code}), and those never change; use another one"
            )
        roles.create(tx, passwords)
        migrate(tx)
        secret = secrets.token_urlsafe(32)
        tx.add(DeploymentStamp(payments=payments, currency=currency, secret=secret))
        tx.add(PriceBookVersion(version=0))
        pins.pin(tx, pins.Terms(rate_cards.DEFAULT, markup, minimum, {}, {}))
        changes.sync_catalogue(tx, catalogue.entries(), apply=True)
