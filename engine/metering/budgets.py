"""Daily and monthly caps, for a tenant or its end users. They refuse holds, never finished work."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from datetime import date, datetime
from functools import partial
from typing import NamedTuple
from zoneinfo import ZoneInfo

from sqlalchemy import ARRAY, Text, any_, func, inspect, literal, select
from sqlalchemy.dialects.postgresql import insert

from engine.core.database import Tx
from engine.core.models.guard import Budget as Budget
from engine.core.periods import day_of
from engine.core.plain_sql import as_json
from engine.errors import Invalid
from engine.money import Currency, Nanos
from engine.outcomes import Refused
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
    FROM {rollups.unrolled("user_day")} WHERE day >= %(start)s AND day < %(end)s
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


class Cap(NamedTuple):
    """A budget as it binds one end user, or the whole tenant."""

    budget: Budget
    whose: str
    spent: Nanos

    def say(self, currency: Currency) -> str:
        period = "daily" if self.budget.period == "day" else "monthly"
        whose = f" for the end user {self.whose}" if self.whose else ""
        return f"the {period} budget of {currency.say(self.budget.amount)}{whose}"


def caps(tx: Tx, tenant_key: int, users: Collection[str], today: date) -> dict[str, list[Cap]]:
    """The budgets that bind each of these end users, and under `WHOLE_TENANT` those that bind
    them all together. It takes three statements at most, however many users there are."""
    named = Budget.end_user == any_(literal([WHOLE_TENANT, EACH_USER, *users], ARRAY(Text)))
    binding: dict[tuple[date, date], list[tuple[Budget, str]]] = defaultdict(list)
    for budget in tx.scalars(select(Budget).where(Budget.tenant_key == tenant_key, named)):
        bound = users if budget.end_user == EACH_USER else [budget.end_user]
        binding[budget.span(today)] += [(budget, whose) for whose in bound]
    found: dict[str, list[Cap]] = defaultdict(list)
    for span, pairs in binding.items():
        totals = spent_by(tx, tenant_key, {whose for _, whose in pairs}, span)
        for budget, whose in pairs:
            found[whose].append(Cap(budget, whose, totals[whose]))
    return found


class Allowances:
    """What a locked tenant's budgets still allow these end users, counting live holds."""

    def __init__(
        self, tx: Tx, currency: Currency, tenant_key: int, zone: ZoneInfo, now: datetime
    ) -> None:
        self._currency = currency
        self._caps_of = partial(caps, tx, tenant_key, today=day_of(now, zone))
        self._held: Counter[str] = Counter()
        for user, amount in tx.plain.tuples(_HELD, [tenant_key, now], hot=True):
            self.count(user, amount)

    def count(self, user: str | None, amount: Nanos) -> None:
        self._held[WHOLE_TENANT] += amount
        if user:
            self._held[user] += amount

    def refusal(self, user: str | None, amount: Nanos) -> Refused | None:
        say = self._currency.say
        found = self._caps_of([user] if user else [])
        for cap in found[WHOLE_TENANT] + (found[user] if user else []):
            held = self._held[cap.whose]
            left = max(cap.budget.amount - cap.spent - held, 0)
            if amount > left:
                detail = f"the call needs up to {say(amount)}; {say(left)} is left of "
                detail += cap.say(self._currency)
                detail += f", with {say(held)} held for calls under way" if held else ""
                return Refused("budget_exceeded", detail, None, amount, left)
        return None


_HELD = """
    SELECT end_user, sum(amount) FROM holds WHERE tenant = %s::int AND expires_at > %s
    GROUP BY end_user"""
