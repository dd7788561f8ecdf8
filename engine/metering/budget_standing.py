"""How much of each budget is spent, held and left."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime
from enum import StrEnum, auto

from sqlalchemy import func, select

from engine.core.database import Tx
from engine.core.models.guard import Budget, Hold
from engine.core.models.tenants import Tenant
from engine.core.periods import DAY, day_of
from engine.metering import budgets
from engine.metering.budget_alerts import LOW_PERCENT
from engine.metering.budgets import EACH_USER, WHOLE_TENANT
from engine.money import Nanos
from engine.reporting import summary
from engine.reporting.filters import Filter

NEAREST_SHOWN = 5


class BudgetState(StrEnum):
    OPEN = auto()
    NEARLY_USED_UP = auto()
    ALL_HELD = auto()
    USED_UP = auto()


@dataclass(frozen=True, slots=True)
class Use:
    """What one end user, or the whole tenant, has used of a cap."""

    whose: str
    cap: Nanos
    spent: Nanos
    held: Nanos

    @property
    def left(self) -> Nanos:
        return max(self.cap - self.spent - self.held, 0)

    @property
    def state(self) -> BudgetState:
        if self.spent >= self.cap:
            return BudgetState.USED_UP
        if not self.left:
            return BudgetState.ALL_HELD
        nearly = self.spent * 100 >= self.cap * LOW_PERCENT
        return BudgetState.NEARLY_USED_UP if nearly else BudgetState.OPEN


@dataclass(frozen=True, slots=True)
class BudgetStanding:
    """`uses` has one item or, in a budget for each end user, those who are nearest their cap."""

    budget: Budget
    first_day: date
    renews_on: date
    uses: list[Use]


def standings(
    tx: Tx, tenant: Tenant, shown: Sequence[Budget], now: datetime
) -> list[BudgetStanding]:
    today, held = day_of(now, tenant.zone), _held(tx, tenant.key, now)
    people: dict[tuple[date, date], set[str]] = defaultdict(set)
    for budget in shown:
        span = budget.span(today)
        if budget.end_user == EACH_USER:
            # Whoever is nearest the cap has either spent the most or has a hold.
            top = summary.top_users(tx, tenant, Filter(span[0], span[1] - DAY), NEAREST_SHOWN)
            people[span] |= {*held, *(group.key for group in top)}
        else:
            people[span].add(budget.end_user)
    spent = {span: budgets.spent_by(tx, tenant.key, who, span) for span, who in people.items()}

    def standing(budget: Budget) -> BudgetStanding:
        span = budget.span(today)
        each = budget.end_user == EACH_USER
        bound = people[span] - {WHOLE_TENANT} if each else {budget.end_user}
        uses = [Use(who, budget.amount, spent[span][who], held[who]) for who in bound]
        uses = [use for use in uses if use.spent or use.held or not each]
        uses.sort(key=lambda use: (-use.spent - use.held, use.whose))
        return BudgetStanding(budget, *span, uses[:NEAREST_SHOWN])

    return [standing(budget) for budget in shown]


def _held(tx: Tx, tenant_key: int, now: datetime) -> Counter[str]:
    live = select(Hold.end_user, func.sum(Hold.amount)).group_by(Hold.end_user)
    held: Counter[str] = Counter()
    for user, amount in tx.execute(
        live.where(Hold.tenant_key == tenant_key, Hold.expires_at > now)
    ):
        held.update(dict.fromkeys({WHOLE_TENANT, user or WHOLE_TENANT}, amount))
    return held
