"""Finding and listing top-ups."""

from sqlalchemy import select

from engine.core import ids
from engine.core.database import Tx
from engine.core.models.payments import Payment, Purpose, Topup
from engine.core.paging import Page, Window, bad_cursor, keyset, page_of
from engine.errors import NotFound


def find(tx: Tx, topup_id: str) -> Topup | None:
    if (parts := ids.split(topup_id)) is None:
        return None
    return tx.scalar(select(Topup).where(Topup.tenant_key == parts[1], Topup.id == topup_id))


def get(tx: Tx, tenant_key: int, topup_id: str) -> Topup:
    topup = find(tx, topup_id)
    if topup is None or topup.tenant_key != tenant_key:
        raise NotFound("there is no such top-up")
    return topup


def by_stripe_id(tx: Tx, stripe_id: str) -> Topup | None:
    """By the id of its Checkout session, payment intent, charge or invoice."""
    column = {
        "cs": Topup.session,
        "pi": Topup.payment_intent,
        "ch": Topup.charge,
        "py": Topup.charge,
        "in": Topup.stripe_invoice,
    }.get(stripe_id.partition("_")[0])
    return None if column is None else tx.scalar(select(Topup).where(column == stripe_id))


def payment(tx: Tx, topup: Topup) -> Payment | None:
    return tx.get(Payment, (topup.tenant_key, topup.id))


def latest_of_plan(tx: Tx, tenant_key: int) -> Topup | None:
    plans = select(Topup).where(
        Topup.tenant_key == tenant_key, Topup.purpose == Purpose.PLAN, Topup.status == "paid"
    )
    return tx.scalar(plans.order_by(Topup.created_at.desc()).limit(1))


def page(tx: Tx, tenant_key: int, window: Window) -> Page[Topup]:
    edge = None
    if window.cursor is not None:
        if (last := find(tx, window.cursor)) is None or last.tenant_key != tenant_key:
            raise bad_cursor()
        edge = last.created_at, last.id
    theirs = select(Topup).where(Topup.tenant_key == tenant_key)
    found = tx.scalars(keyset(theirs, window, (Topup.created_at, Topup.id), edge))
    return page_of(list(found), window, lambda topup: topup.id)
