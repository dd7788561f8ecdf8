"""Work that has no usage row: holds, turns that wait for a top-up, and what was refused."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import func, select

from engine.core.database import Tx
from engine.core.models.guard import Hold, Refusal, UnpaidTurn
from engine.money import Nanos

# Naming the column lets a query use the index by expiry, which look-ups by event id cannot see.
_BY_EXPIRY = Hold.expires_at.is_not(None)


def holds(tx: Tx, tenant_key: int, event_id: str | None, offset: int, limit: int) -> Sequence[Hold]:
    """The latest to expire first."""
    found = select(Hold).where(Hold.tenant_key == tenant_key)
    found = found.where(_BY_EXPIRY if event_id is None else Hold.event_id == event_id)
    order = Hold.expires_at.desc(), Hold.event_id
    return tx.scalars(found.order_by(*order).offset(offset).limit(limit)).all()


def unpaid_turns(
    tx: Tx, tenant_key: int, event_id: str | None, offset: int, limit: int
) -> Sequence[UnpaidTurn]:
    """In the order that a top-up collects them."""
    found = select(UnpaidTurn).where(UnpaidTurn.tenant_key == tenant_key)
    if event_id is not None:
        found = found.where(UnpaidTurn.event_id == event_id)
    return tx.scalars(found.order_by(UnpaidTurn.place).offset(offset).limit(limit)).all()


def refusals(
    tx: Tx, tenant_key: int, event_id: str | None, offset: int, limit: int
) -> Sequence[Refusal]:
    """The latest first."""
    found = select(Refusal).where(Refusal.tenant_key == tenant_key)
    if event_id is not None:
        found = found.where(Refusal.event_id == event_id)
    return tx.scalars(found.order_by(Refusal.n.desc()).offset(offset).limit(limit)).all()


def unreported_holds(tx: Tx, now: datetime, offset: int, limit: int) -> Sequence[Hold]:
    """Every tenant's holds that expired with no report, the latest first."""
    order = Hold.expires_at.desc(), Hold.tenant_key, Hold.event_id
    found = select(Hold).where(Hold.expires_at <= now).order_by(*order)
    return tx.scalars(found.offset(offset).limit(limit)).all()


def unreported_total(tx: Tx, now: datetime) -> tuple[int, Nanos]:
    total = select(func.count(), func.coalesce(func.sum(Hold.amount), 0))
    count, amount = tx.execute(total.where(Hold.expires_at <= now)).one()
    return count, amount
