"""Reading corrections, and following their links to usage rows, top-ups and invoices."""

from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import ARRAY, BigInteger, any_, bindparam, select

from engine.core import ids
from engine.core.database import Tx
from engine.core.models.books import Usage
from engine.core.models.corrections import CorrectedRow, Correction
from engine.core.models.invoices import Invoice
from engine.core.paging import Page, Window, bad_cursor, keyset, page_of
from engine.core.plain_sql import as_array
from engine.core.queries import Prepared
from engine.errors import NotFound
from engine.money import Nanos


def _find(tx: Tx, tenant_key: int, correction_id: str) -> Correction | None:
    known = ids.number(correction_id, ids.CORRECTION, tenant_key)
    return tx.get(Correction, (tenant_key, correction_id)) if known else None


def get(tx: Tx, tenant_key: int, correction_id: str) -> Correction:
    if (found := _find(tx, tenant_key, correction_id)) is None:
        raise NotFound("there is no such correction")
    return found


def page(tx: Tx, tenant_key: int, window: Window) -> Page[Correction]:
    edge = None
    if window.cursor is not None:
        if (last := _find(tx, tenant_key, window.cursor)) is None:
            raise bad_cursor()
        edge = last.created_at, last.id
    theirs = select(Correction).where(Correction.tenant_key == tenant_key)
    found = tx.scalars(keyset(theirs, window, (Correction.created_at, Correction.id), edge))
    return page_of(list(found), window, lambda correction: correction.id)


def of_topups(tx: Tx, tenant_key: int, topup_ids: Iterable[str]) -> dict[str | None, Correction]:
    theirs = select(Correction).where(
        Correction.tenant_key == tenant_key, Correction.topup_id.in_(list(topup_ids))
    )
    return {correction.topup_id: correction for correction in tx.scalars(theirs)}


class GivenBack(NamedTuple):
    """Of one usage row's charge."""

    correction_id: str
    amount: Nanos


_OF_ROWS = Prepared(
    select(CorrectedRow.usage_id, CorrectedRow.correction_id, CorrectedRow.amount).where(
        CorrectedRow.tenant_key == bindparam("tenant"),
        CorrectedRow.usage_id == any_(bindparam("numbers", type_=ARRAY(BigInteger))),
    )
)


def of_rows(tx: Tx, tenant_key: int, usage_ids: Iterable[int]) -> dict[int, GivenBack]:
    found = _OF_ROWS.run(tx, tenant=tenant_key, numbers=as_array(usage_ids))
    return {number: GivenBack(correction_id, amount) for number, correction_id, amount in found}


def rows(tx: Tx, correction: Correction, window: Window) -> Page[tuple[Usage, CorrectedRow]]:
    key = correction.tenant_key
    its = select(CorrectedRow).where(
        CorrectedRow.tenant_key == key, CorrectedRow.correction_id == correction.id
    )
    links = list(tx.scalars(keyset(its, window, [CorrectedRow.usage_id], window.key(1))))
    wanted = Usage.tenant_key == key, Usage.id.in_([link.usage_id for link in links])
    usage = {row.id: row for row in tx.scalars(select(Usage).where(*wanted))}
    found = [(usage[link.usage_id], link) for link in links]
    return page_of(found, window, lambda pair: str(pair[0].id))


def invoice_of(tx: Tx, correction: Correction) -> Invoice | None:
    """The invoice that it came off, once that has been issued."""
    if not correction.postpaid:
        return None
    later = select(Invoice).where(Invoice.tenant_key == correction.tenant_key)
    if correction.closed_until:
        later = later.where(Invoice.period >= correction.closed_until)
    return tx.scalar(later.order_by(Invoice.period).limit(1))
