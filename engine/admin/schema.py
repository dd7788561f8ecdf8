"""Creating and migrating the schema, and whether this program can run on it."""

import secrets
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path

from sqlalchemy import delete, select
lazy from alembic import command
lazy from alembic.config import Config
lazy from alembic.script import ScriptDirectory
lazy from babel.numbers import is_currency

from engine.admin import citus, pins, roles
from engine.admin.owner import as_owner, between_debits
from engine.core import deployment
from engine.core.database import Tx
from engine.core.models.deployment import DeploymentStamp, SchemaSupport
from engine.core.models.prices import PriceBookVersion
from engine.errors import Conflict, Invalid, Misconfigured
from engine.money import Nanos
from engine.pricing import rate_cards
lazy from engine.pricing import catalogue, changes

# A wheel carries the migrations inside the package; a checkout has them beside it.
_PACKAGE = Path(__file__).parents[1]
MIGRATIONS = next(
    p for p in (_PACKAGE / "migrations", _PACKAGE.parent / "migrations") if p.is_dir()
)


def known_revisions() -> list[str]:
    return sorted(path.name[:4] for path in (MIGRATIONS / "versions").glob("[0-9]*.py"))


def revision(tx: Tx) -> str | None:
    if tx.plain.value("SELECT to_regclass('public.alembic_version')") is None:
        return None
    found: str | None = tx.plain.value("SELECT version_num FROM alembic_version")
    return found


def check_current(tx: Tx) -> None:
    """A newer schema will do, if its migrations said that programs of our age can stay."""
    found, latest = revision(tx), known_revisions()[-1]
    if found is None:
        raise Misconfigured("this database is empty: run `turnledger init`")
    if found < latest:
        raise Misconfigured(
            f"the schema ({found}) is behind this program ({latest}): run `turnledger migrate`"
        )
    if found > latest and (tx.scalar(select(SchemaSupport.oldest)) or found) > latest:
        raise _too_new(found)


def _too_new(found: str) -> Misconfigured:
    latest = known_revisions()[-1]
    return Misconfigured(
        f"the schema ({found}) is newer than this program ({latest}): upgrade turnledger"
    )


def migrate(tx: Tx, target: str = "head") -> None:
    config = Config(attributes={"connection": tx.connection()})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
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
        raise _too_new(before)
    entries = list(catalogue.entries())

    def change() -> None:
        migrate(tx)
        citus.keep_up(tx)

    between_debits(tx, change)
    # A new release can price more of the catalogue. No rate that is in force changes.
    changes.sync_catalogue(tx, entries, apply=True, only_additions=True)
    return before, latest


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
