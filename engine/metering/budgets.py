"""Daily and monthly caps, for a tenant or its end users. They refuse holds, never finished work."""

from collections import Counter
from datetime import date, datetime
from zoneinfo import ZoneInfo

from engine.core.database import Tx
from engine.core.models.tenants import Tenant
from engine.core.periods import DAY, day_of, month_of, next_month
from engine.core.plain_sql import Model
from engine.errors import Invalid
from engine.money import Currency, Nanos, format_amount
from engine.outcomes import Refused
from engine.reporting import rollups
from engine.tenants import alerts

WHOLE_TENANT, EACH_USER = "", "*"
MAX_PER_SETTER = 1000


class Budget(Model):
    """The operator's caps and the owner's are separate rows, and all of them bind."""

    table = "budgets"
    tenant: int
    set_by: str
    period: str
    end_user: str
    amount: Nanos

    def span(self, today: date) -> tuple[date, date]:
        """The first day of the present period, and the first day after it."""
        if self.period == "day":
            return today, today + DAY
        return month_of(today), next_month(month_of(today))


def of_tenant(tx: Tx, tenant: int) -> list[Budget]:
    return tx.plain.select(Budget, "WHERE tenant = %s ORDER BY end_user, period, set_by", [tenant])


def put(tx: Tx, budget: Budget) -> None:
    key = [budget.tenant, budget.set_by]
    tx.plain.run(
        """INSERT INTO budgets (tenant, set_by, period, end_user, amount)
           VALUES (%s, %s, %s, %s, %s)
           ON CONFLICT (tenant, set_by, period, end_user) DO UPDATE SET amount = excluded.amount""",
        [*key, budget.period, budget.end_user, budget.amount],
    )
    held = tx.plain.value("SELECT count(*) FROM budgets WHERE tenant = %s AND set_by = %s", key)
    if held > MAX_PER_SETTER:
        raise Invalid(f'at most {MAX_PER_SETTER} budgets; the user "*" caps every user', "user")


def remove(tx: Tx, tenant: int, set_by: str, period: str, end_user: str) -> None:
    tx.plain.run(
        "DELETE FROM budgets WHERE tenant = %s AND set_by = %s AND period = %s AND end_user = %s",
        [tenant, set_by, period, end_user],
    )


def spent(tx: Tx, tenant: int, user: str, span: tuple[date, date]) -> Nanos:
    """Charges in these days, of one end user or of the whole tenant."""
    total: Nanos = tx.plain.value(
        f"""SELECT coalesce(sum(charge), 0) FROM {rollups.facts("user_day" if user else "all")}
            WHERE value = %(user)s AND day >= %(start)s AND day < %(end)s""",
        {"tenant": tenant, "user": user, "start": span[0], "end": span[1]},
        hot=True,
    )
    return total


def _announce(tx: Tx, currency: Currency, budget: Budget, user: str, start: date) -> str:
    whose = f"end user {user}" if user else "the tenant"
    period = "daily" if budget.period == "day" else "monthly"
    what = f"the {period} budget of {currency.say(budget.amount)} for {whose} is used up"
    alerts.announce(
        tx,
        budget.tenant,
        alerts.BUDGET_REACHED,
        f"{budget.period} {start} {budget.amount} {user}",
        f"New work is being refused: {what}.",
        period=budget.period,
        amount=format_amount(budget.amount),
        user=user or None,
    )
    return what


class Allowances:
    """What a locked tenant's budgets still allow, counting live holds."""

    def __init__(
        self, tx: Tx, currency: Currency, tenant: int, zone: ZoneInfo, now: datetime
    ) -> None:
        self._tx, self._currency, self._today = tx, currency, day_of(now, zone)
        self._tenant = tenant
        self._budgets: dict[str, list[Budget]] = {}
        self._spent: dict[tuple[str, str], Nanos] = {}
        self._held: Counter[str] = Counter()
        for user, amount in tx.plain.tuples(
            """SELECT end_user, sum(amount) FROM holds WHERE tenant = %s::int AND expires_at > %s
               GROUP BY end_user""",
            [tenant, now],
            hot=True,
        ):
            self.count(user, amount)

    def count(self, user: str | None, amount: Nanos) -> None:
        self._held[WHOLE_TENANT] += amount
        if user:
            self._held[user] += amount

    def refusal(self, user: str | None, amount: Nanos) -> Refused | None:
        user = user or WHOLE_TENANT
        if user not in self._budgets:
            binding = [WHOLE_TENANT, EACH_USER, user] if user else [WHOLE_TENANT]
            self._budgets[user] = self._tx.plain.select(
                Budget, "WHERE tenant = %s AND end_user = ANY(%s)", [self._tenant, binding]
            )
        for budget in self._budgets[user]:
            whose = user if budget.end_user else WHOLE_TENANT
            span, key = budget.span(self._today), (budget.period, whose)
            if key not in self._spent:
                self._spent[key] = spent(self._tx, self._tenant, whose, span)
            left = budget.amount - self._spent[key] - self._held[whose]
            if amount > left:
                detail = _announce(self._tx, self._currency, budget, whose, span[0])
                return Refused("budget_exceeded", detail, None, amount, max(left, 0))
        return None


def watch(tx: Tx, currency: Currency, tenant: Tenant, now: datetime) -> None:
    """Raise alerts for budgets that the usage not yet rolled up may have reached."""
    active = {WHOLE_TENANT, *rollups.recent_users(tx, tenant.key)}
    for budget in of_tenant(tx, tenant.key):
        span = budget.span(day_of(now, tenant.zone))
        each = budget.end_user == EACH_USER
        for user in active - {WHOLE_TENANT} if each else active & {budget.end_user}:
            if spent(tx, tenant.key, user, span) >= budget.amount:
                _announce(tx, currency, budget, user, span[0])
