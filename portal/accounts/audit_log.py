"""The audit log. A change is recorded in the transaction that makes it."""

from datetime import datetime

from engine.core.database import Tx
from engine.core.paging import Page, Window, page_of
from engine.core.plain_sql import Model


class Record(Model):
    table = "audit_log"
    id: int
    at: datetime
    actor: str
    action: str
    tenant: int | None
    detail: str
    address: str | None


def record(
    tx: Tx,
    actor: str,
    action: str,
    tenant: int | None = None,
    detail: str = "",
    address: str | None = None,
) -> None:
    tx.plain.run(
        "INSERT INTO audit_log (actor, action, tenant, detail, address) VALUES (%s, %s, %s, %s, %s)",
        [actor, action, tenant, detail[:1000], address and address[:64]],
    )


def page(tx: Tx, window: Window, tenant: int | None, actor: str | None) -> Page[Record]:
    where = ["true"]
    if tenant is not None:
        where.append("tenant = %(tenant)s")
    if actor is not None:
        where.append("actor = %(actor)s")
    if key := window.key(1):
        where.append(f"id {window.beyond} {key[0]:d}")
    found = tx.plain.select(
        Record,
        f"WHERE {' AND '.join(where)} ORDER BY id {window.order} LIMIT {window.limit + 1:d}",
        {"tenant": tenant, "actor": actor},
    )
    return page_of(found, window, lambda row: str(row.id))
