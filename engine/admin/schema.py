"""The schema's revision, and whether this program can run on it."""

from pathlib import Path

from sqlalchemy import select

from engine.core.database import Tx
from engine.core.models.deployment import SchemaSupport
from engine.errors import Misconfigured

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
        raise too_new(found)


def too_new(found: str) -> Misconfigured:
    latest = known_revisions()[-1]
    return Misconfigured(
        f"the schema ({found}) is newer than this program ({latest}): upgrade turnledger"
    )
