"""The audit log. A change is recorded in the transaction that makes it."""

from sqlalchemy import select

from engine.core.database import Tx
from engine.core.paging import Page, Window, keyset, page_of
from portal.accounts.models import AuditRecord


def record(
    tx: Tx,
    actor: str,
    action: str,
    tenant: int | None = None,
    detail: str = "",
    address: str | None = None,
) -> None:
    tx.add(
        AuditRecord(
            actor=actor,
            action=action,
            tenant_key=tenant,
            detail=detail[:1000],
            address=address and address[:64],
        )
    )


def page(tx: Tx, window: Window, tenant: int | None, actor: str | None) -> Page[AuditRecord]:
    listed = select(AuditRecord)
    if tenant is not None:
        listed = listed.where(AuditRecord.tenant_key == tenant)
    if actor is not None:
        listed = listed.where(AuditRecord.actor == actor)
    found = tx.scalars(keyset(listed, window, [AuditRecord.id], window.key(1)))
    return page_of(list(found), window, lambda row: str(row.id))
