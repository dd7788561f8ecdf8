"""Daily and monthly caps, for a tenant or its end users. They refuse holds, never finished work."""

from collections.abc import Collection, Sequence
from datetime import date

from sqlalchemy import func, inspect, select
from sqlalchemy.dialects.postgresql import insert

from engine.core.database import Tx
from engine.core.models.guard import Budget
from engine.core.plain_sql import as_json
from engine.errors import Invalid
from engine.money import Currency, Nanos
from engine.reporting import rollups

WHOLE_TENANT, EACH_USER = "", "*"
MAX_PER_SETTER = 1000


def of_tenant(tx: Tx, tenant_key: int) -> Sequence[Budget]:
    mine = select(Budget).where(Budget.tenant_key == tenant_key)
    return tx.scalars(mine.order_by(Budget.end_user, Budget.period, Budget.set_by)).all()


def put(tx: Tx, budget: Budget) -> Nanos | None:
    """Returns the amount of the budget that this one replaces."""
    key = budget.tenant_key, budget.set_by, budget.period, budget.end_user
    earlier = tx.get(Budget, key, with_for_update=True)
    replaced = earlier.amount if earlier else None
    new = insert(Budget).values(
        dict(zip(Budget.__table__.columns, (*key, budget.amount), strict=True))
    )
    tx.execute(
        new.on_conflict_do_update(
            index_elements=inspect(Budget).primary_key, set_={"amount": budget.amount}
        )
    )
    theirs = Budget.tenant_key == budget.tenant_key, Budget.set_by == budget.set_by
    if tx.scalars(select(func.count()).where(*theirs)).one() > MAX_PER_SETTER:
        raise Invalid(f'at most {MAX_PER_SETTER} budgets; the user "*" caps every user', "user")
    return replaced


def remove(tx: Tx, tenant_key: int, set_by: str, period: str, end_user: str) -> Budget | None:
    """Returns the budget, if there was one."""
    if budget := tx.get(Budget, (tenant_key, set_by, period, end_user), with_for_update=True):
        tx.delete(budget)
    return budget


def spent(tx: Tx, tenant_key: int, user: str, span: tuple[date, date]) -> Nanos:
    """Charges in these days, of one end user or of the whole tenant."""
    return spent_by(tx, tenant_key, [user], span)[user]


# The rows above the rollups' mark are read once, however many users are asked about.
_SPENT = f"""
    SELECT name, (SELECT sum(charge) FROM {rollups.rolled("user_day")}
                  WHERE value = name AND day >= %(start)s AND day < %(end)s)
    FROM json_array_elements_text(%(users)s::json) name WHERE name <> ''
    UNION ALL
    SELECT '', sum(charge) FROM {rollups.rolled("all")}
    WHERE %(whole)s AND value = '' AND day >= %(start)s AND day < %(end)s
    UNION ALL
    SELECT CASE WHEN grouping(value) = 1 THEN '' ELSE nullif(value, '') END, sum(charge)
    FROM {rollups.unrolled("user")} WHERE day >= %(start)s AND day < %(end)s
    GROUP BY ROLLUP (value)"""


def spent_by(
    tx: Tx, tenant_key: int, users: Collection[str], span: tuple[date, date]
) -> dict[str, Nanos]:
    """The same for many at once. `WHOLE_TENANT` may be among them."""
    totals = dict.fromkeys(users, 0)
    params = {"tenant": tenant_key, "start": span[0], "end": span[1]}
    asked = {"users": as_json(list(totals)), "whole": WHOLE_TENANT in totals}
    for user, charge in tx.plain.tuples(_SPENT, params | asked, hot=True):
        if user in totals:
            totals[user] += charge or 0
    return totals


def describe(currency: Currency, period: str, amount: Nanos, whose: str) -> str:
    kind = "daily" if period == "day" else "monthly"
    return f"the {kind} budget of {currency.say(amount)}" + (whose and f" for the end user {whose}")
