"""The top-up row: a payment that we asked for, and what has become of it."""

from datetime import datetime

from engine.core import ids
from engine.core.database import Tx
from engine.core.paging import Page, Window, bad_cursor, page_of
from engine.core.plain_sql import Model
from engine.errors import NotFound
from engine.money import Nanos


class Topup(Model):
    """`amount` is the face value; `refunded` and `disputed` are the parts of it now reversed."""

    table = "topups"
    tenant: int
    id: str
    amount: Nanos
    status: str
    automatic: bool
    save_card: bool
    promotion_code: str | None
    promotion_id: str | None
    discount: Nanos
    session: str | None
    checkout_url: str | None
    payment_intent: str | None
    charge: str | None
    receipt_url: str | None
    problem: str | None
    refunded: Nanos
    disputed: Nanos
    attempt: int
    version: int
    created_at: datetime


class Payment(Model):
    table = "payments"
    stripe_id: str
    paid: Nanos
    discount: Nanos
    tax: Nanos


def find(tx: Tx, topup_id: str) -> Topup | None:
    parts = ids.split(topup_id)
    return (
        tx.plain.find(Topup, "WHERE tenant = %s AND id = %s", [parts[1], topup_id])
        if parts
        else None
    )


def get(tx: Tx, tenant: int, topup_id: str) -> Topup:
    topup = find(tx, topup_id)
    if topup is None or topup.tenant != tenant:
        raise NotFound("there is no such top-up")
    return topup


def payment(tx: Tx, topup: Topup) -> Payment | None:
    return tx.plain.find(Payment, "WHERE tenant = %s AND topup_id = %s", [topup.tenant, topup.id])


def page(tx: Tx, tenant: int, window: Window) -> Page[Topup]:
    rest = ""
    params: list[object] = [tenant]
    if window.cursor is not None:
        if (edge := find(tx, window.cursor)) is None or edge.tenant != tenant:
            raise bad_cursor()
        rest = f"AND (created_at, id) {window.beyond} (%s, %s)"
        params += [edge.created_at, edge.id]
    found = tx.plain.select(
        Topup,
        f"""WHERE tenant = %s {rest} ORDER BY created_at {window.order}, id {window.order}
            LIMIT {window.limit + 1:d}""",
        params,
    )
    return page_of(found, window, lambda topup: topup.id)
