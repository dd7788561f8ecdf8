"""`verify`, as the worker runs it: on from each tenant's mark, and from the start once a day."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import case, func, select
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import aliased

from engine.audit import verify
from engine.audit.verify import Checked, Position
from engine.core import set_aside
from engine.core.database import Database, Tx
from engine.core.models.books import Verification
from engine.core.models.tenants import Tenant, Wallet
from engine.tenants import alerts, tenants

JOB = "verify"
FULL_PASS_EVERY = timedelta(days=1)
# Books that are at fault are looked at sooner, so that a repair is noticed.
AFTER_A_FAULT = timedelta(hours=1)
# A tenant takes some milliseconds however few its new rows are, so many of them take turns.
_TENANTS_PER_RUN = 200
_CHUNKS_PER_TENANT = 20


def advance(database: Database, now: datetime) -> None:
    """A bounded share of the work: the tenants that have waited longest, each for some chunks."""
    began, at_fault = Verification.pass_began_at, Verification.fault.is_not(None)
    start_over = began.is_(None) | (
        began < case((at_fault, now - AFTER_A_FAULT), else_=now - FULL_PASS_EVERY)
    )
    behind = Wallet.last_id > func.coalesce(Verification.checked_id, 0)
    unfinished = behind | Verification.sound_at.is_(None) | (Verification.sound_at < began)
    with database.transaction(read_only=True) as tx:
        due = tx.execute(
            select(Wallet.tenant_key, Verification, start_over)
            .outerjoin(Verification, Verification.tenant_key == Wallet.tenant_key)
            .where(start_over | (unfinished & ~at_fault))
            .order_by(Verification.sound_at.nulls_first())
            .limit(_TENANTS_PER_RUN)
        ).all()
        named = tenants.by_keys(tx, (key for key, _, _ in due))
    marks = {key: None if afresh else mark for key, mark, afresh in due}

    def check(key: int) -> None:
        mark = marks[key]
        at = Position(mark.checked_id, mark.seq, mark.balance, mark.accrued) if mark else Position()
        # A pass over books that were at fault goes to its end, to tell whether they still are.
        chunks = None if key in suspect else _CHUNKS_PER_TENANT
        checked = verify.check(database, named[key], at, chunks)
        with database.transaction() as tx:
            record(tx, named[key], checked, mark.pass_began_at if mark else now, now)

    suspect = {key for key, mark, _ in due if mark and mark.fault}
    set_aside.each(database, JOB, marks, lambda key: (key, "the books"), check)


def record(tx: Tx, tenant: Tenant, checked: Checked, began: datetime, now: datetime) -> None:
    fault = checked.fault and f"{checked.fault.row} {checked.fault.problem}"
    values = checked.position._asdict() | {"pass_began_at": began, "fault": fault}
    values |= {"sound_at": now} if checked.whole else {}
    new = insert(Verification).values(tenant_key=tenant.key, **values)
    tx.execute(new.on_conflict_do_update(index_elements=[Verification.tenant_key], set_=values))
    if checked.fault:
        message = f"The books of {tenant.id} are at fault: {fault}."
        alerts.announce(tx, tenant.key, alerts.BOOKS_AT_FAULT, checked.fault.row, message)


@dataclass(frozen=True, slots=True)
class Standing:
    """`oldest_pass` is since when every row has been checked; None until all have been."""

    rows_behind: int
    oldest_pass: datetime | None
    faulty: int


def standing(tx: Tx) -> Standing:
    # A full join of subqueries reads each table once, and not row by row through its index.
    wallets = select(Wallet.tenant_key, Wallet.last_id).offset(0).subquery()
    mark = aliased(Verification, select(Verification).offset(0).subquery())
    rows_behind = wallets.c.last_id - func.coalesce(mark.checked_id, 0)
    behind, unseen, oldest, faulty = tx.execute(
        select(
            func.coalesce(func.sum(rows_behind).filter(mark.fault.is_(None)), 0),
            func.count().filter(mark.sound_at.is_(None), mark.fault.is_(None)),
            func.min(func.least(mark.pass_began_at, mark.sound_at)),
            func.count(mark.fault),
        )
        .select_from(wallets)
        .outerjoin(mark, mark.tenant_key == wallets.c.tenant_key, full=True)
    ).one()
    return Standing(behind, None if unseen else oldest, faulty)


def faults(tx: Tx, limit: int | None = None) -> Sequence[Verification]:
    found = select(Verification).where(Verification.fault.is_not(None))
    return tx.scalars(found.order_by(Verification.tenant_key).limit(limit)).all()
