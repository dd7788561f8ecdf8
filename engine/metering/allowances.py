"""What budgets still allow, as the guard weighs them: one statement for a whole batch."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import date, datetime
from typing import NamedTuple

from msgspec import Struct

from engine.core import sharding
from engine.core.database import Tx
from engine.core.periods import day_of, month_of, next_month
from engine.core.plain_sql import as_json
from engine.metering.budgets import EACH_USER, WHOLE_TENANT, describe
from engine.metering.wallet_lock import LockedWallet
from engine.money import Currency, Nanos
from engine.outcomes import Refused


class Asked(Struct, gc=False):
    """A tenant, some of its end users, and its present day and month."""

    t: int
    users: list[str]
    today: date
    month: date
    month_end: date

    @classmethod
    def about(cls, tenant_key: int, users: list[str], today: date) -> Asked:
        return cls(tenant_key, users, today, month_of(today), next_month(month_of(today)))


ASKED = """json_to_recordset(%(asked)s::json)
    AS k (t int, users text[], today date, month date, month_end date)"""
_THEIRS = f"tenant = {sharding.of('k.t')}"
# Each budget that binds the tenant `k` or one of its users, with what the rollups say they spent.
CAPS = f"""
    SELECT whose, period, amount, coalesce((
        SELECT sum(charge) FROM usage_rollups
        WHERE {_THEIRS} AND value = whose
          AND facet = CASE WHEN whose = '' THEN 'all' WHEN period = 'day' THEN 'user_day'
                           ELSE 'user_month' END
          AND day >= CASE period WHEN 'day' THEN k.today ELSE k.month END
          AND day < CASE period WHEN 'day' THEN k.today + 1 ELSE k.month_end END), 0) AS spent,
        end_user
    FROM unnest(k.users || ''::text) whose, LATERAL (
        SELECT period, amount, end_user FROM budgets WHERE {_THEIRS}
          AND end_user IN (whose, CASE WHEN whose <> '' THEN '{EACH_USER}' END) OFFSET 0) b"""
# Beside the budgets, this reads the usage that is not rolled up yet, and the live holds. It goes
# through each of those once for a tenant, however many of its users are asking.
_READ = f"""
    SELECT k.t, found.* FROM {ASKED}, LATERAL (
        SELECT 'budget', whose, period, amount, spent FROM ({CAPS}) caps
        UNION ALL
        SELECT 'spent', CASE WHEN end_user = ANY (k.users) THEN end_user END,
               CASE day WHEN k.today THEN 'day' ELSE 'month' END, 0, sum(charge)
        FROM (SELECT end_user, day, charge FROM usage_events WHERE {_THEIRS}
                AND id > (SELECT rolled_id FROM rollup_marks WHERE {_THEIRS}) OFFSET 0) unrolled
        WHERE day >= k.month AND day < k.month_end GROUP BY 2, 3
        UNION ALL
        SELECT 'held', end_user, '', 0, sum(amount) FROM holds
        WHERE {_THEIRS} AND expires_at > %(now)s AND end_user = ANY (k.users) GROUP BY 2
    ) found"""


class _Cap(NamedTuple):
    period: str
    amount: Nanos
    rolled_up: Nanos


class Allowances:
    """One locked tenant's. They count live holds as if each will cost its worst case."""

    def __init__(self, held: Nanos) -> None:
        self.caps: dict[str, list[_Cap]] = defaultdict(list)
        self.unrolled: Counter[tuple[str, str]] = Counter()
        self.held = Counter({WHOLE_TENANT: held})

    def count(self, user: str | None, amount: Nanos) -> None:
        for whose in _payers(user):
            self.held[whose] += amount

    def refusal(self, currency: Currency, user: str | None, amount: Nanos) -> Refused | None:
        for whose in _payers(user):
            for cap in self.caps.get(whose, ()):
                spent, held = cap.rolled_up + self.unrolled[whose, cap.period], self.held[whose]
                if amount > (left := max(cap.amount - spent - held, 0)):
                    say = currency.say
                    detail = f"the call needs up to {say(amount)}; {say(left)} is left of "
                    detail += describe(currency, cap.period, cap.amount, whose)
                    detail += f", with {say(held)} held for calls under way" if held else ""
                    return Refused("budget_exceeded", detail, None, amount, left)
        return None


def _payers(user: str | None) -> tuple[str, ...]:
    """Those whose budgets an end user's call counts against."""
    return (WHOLE_TENANT, user) if user else (WHOLE_TENANT,)


def load(
    tx: Tx, calls: Sequence[tuple[LockedWallet, str | None]], now: datetime
) -> dict[int, Allowances]:
    """For the tenants and end users of these calls, by tenant key."""
    if not calls:
        return {}
    asked: dict[int, Asked] = {}
    found: dict[int, Allowances] = {}
    for wallet, user in calls:
        if wallet.key not in asked:
            asked[wallet.key] = Asked.about(wallet.key, [], day_of(now, wallet.zone))
            found[wallet.key] = Allowances(wallet.held)
        if user and user not in asked[wallet.key].users:
            asked[wallet.key].users.append(user)
    params = {"asked": as_json(list(asked.values())), "now": now}
    for key, what, user, period, amount, total in tx.plain.queue(_READ, params).rows:
        if what == "budget":
            found[key].caps[user].append(_Cap(period, amount, total))
        elif what == "held":
            found[key].held[user] += total
        else:
            for whose in _payers(user):
                for within in {period, "month"}:
                    found[key].unrolled[whose, within] += total
    return found
