"""The audit log. A change is recorded in the transaction that makes it."""

from collections.abc import Iterable

from sqlalchemy import bindparam, func, insert, select

from engine.core.database import Tx
from engine.core.paging import Page, Window, keyset, page_of
from engine.core.queries import Prepared
from portal.accounts.models import ApiKey, AuditRecord

_GIVEN = ("actor", "action", "tenant", "detail", "address")
_RECORD = Prepared[()](
    insert(AuditRecord).values({name: bindparam(name) for name in _GIVEN}).inline()
)


def record(
    tx: Tx,
    actor: str,
    action: str,
    tenant: int | None = None,
    detail: str = "",
    address: str | None = None,
) -> None:
    _RECORD.run(
        tx,
        actor=actor,
        action=action,
        tenant=tenant,
        detail=detail[:1000],
        address=address and address[:64],
    )


def page(
    tx: Tx, window: Window, tenant: int | None, actor: str | None, action: str | None
) -> Page[AuditRecord]:
    listed = select(AuditRecord)
    for column, wanted in [
        (AuditRecord.tenant_key, tenant),
        (AuditRecord.actor, actor),
        (AuditRecord.action, action),
    ]:
        if wanted is not None:
            listed = listed.where(column == wanted)
    found = tx.scalars(keyset(listed, window, [AuditRecord.id], window.key(1)))
    return page_of(list(found), window, lambda row: str(row.id))


def actions(tx: Tx) -> list[str]:
    """Each kind of action on record. It steps through the index, one look-up for each."""
    first = select(func.min(AuditRecord.action).label("action"))
    seen = first.cte("seen", recursive=True)
    following = first.where(AuditRecord.action > seen.c.action).correlate(seen).scalar_subquery()
    seen = seen.union_all(select(following).select_from(seen).where(seen.c.action.is_not(None)))
    return [action for action in tx.scalars(select(seen.c.action)) if action]


def key_names(tx: Tx, records: Iterable[AuditRecord]) -> dict[str, str]:
    """The names of the API keys that acted in these records, by actor."""
    acted = {row.actor.removeprefix("key ") for row in records}
    return {f"key {k.id}": k.name for k in tx.scalars(select(ApiKey).where(ApiKey.id.in_(acted)))}
