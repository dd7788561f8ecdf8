"""Telling a tenant that a budget is nearly spent, or spent. A refused hold alone raises nothing,
since a smaller one may still fit."""

from datetime import date, datetime
from typing import NamedTuple
from zoneinfo import ZoneInfo

from sqlalchemy import select

from engine.core.database import Tx
from engine.core.models.guard import Budget
from engine.core.models.tenants import Tenant
from engine.core.periods import day_of, month_of
from engine.core.plain_sql import as_json
from engine.core.queries import among
from engine.metering.allowances import ASKED, CAPS, Asked
from engine.metering.budgets import EACH_USER, describe
from engine.money import Currency, Nanos, format_amount
from engine.reporting import rollups
from engine.reporting.rollups import Span
from engine.tenants import alerts
from engine.tenants.alerts import Raised

# Holds are for the worst case, so guarded calls are refused before a budget is quite spent.
LOW_PERCENT = 90
_NEARLY_SPENT = f"""
    SELECT k.t, caps.* FROM {ASKED}, LATERAL ({CAPS} OFFSET 0) caps
    WHERE spent * 100 >= amount::numeric * {LOW_PERCENT}"""


class _Cap(NamedTuple):
    """A budget as it binds one end user, or the whole tenant. `end_user` is the budget's own."""

    whose: str
    period: str
    amount: Nanos
    spent: Nanos
    end_user: str


def watch(tx: Tx, currency: Currency, spans: list[Span], now: datetime) -> None:
    """Look at the budgets that these rows, just rolled up, count against. It takes the same few
    statements however many tenants and end users there are."""
    by_key = {span.tenant: span for span in spans}
    budgeted = select(Budget.tenant_key).where(among(Budget.tenant_key, by_key)).distinct()
    zones = select(Tenant.key, Tenant.timezone).where(among(Tenant.key, tx.scalars(budgeted)))
    today = {key: day_of(now, ZoneInfo(zone)) for key, zone in tx.execute(zones)}
    for group in rollups.by_shard(tx, [by_key[key] for key in today]):
        users = rollups.users_in(tx, group)
        asked = [Asked.about(s.tenant, users.get(s.tenant, []), today[s.tenant]) for s in group]
        found = tx.plain.tuples(_NEARLY_SPENT, {"asked": as_json(asked)})
        alerts.announce_all(
            tx, (_alert(currency, key, _Cap(*cap), today[key]) for key, *cap in found)
        )


def _alert(currency: Currency, tenant_key: int, cap: _Cap, today: date) -> Raised:
    start, used_up = today if cap.period == "day" else month_of(today), cap.spent >= cap.amount
    refused = "New calls" if used_up else "Calls that could cost more than what is left"
    which = describe(currency, cap.period, cap.amount, cap.whose)
    digest = None
    if cap.end_user == EACH_USER:
        when = f"{start.day} {start:%B %Y}" if cap.period == "day" else f"{start:%B %Y}"
        digest = (
            f"One or more end users have spent {'all' if used_up else f'{LOW_PERCENT}%'} of their "
            f"budget of {currency.say(cap.amount)} for {when}. This is the only email about "
            "that; the page below shows who they are."
        )
    return Raised(
        tenant_key,
        alerts.BUDGET_REACHED if used_up else alerts.BUDGET_LOW,
        f"{cap.period} {start} {cap.amount} {cap.whose}",
        f"{currency.say(cap.spent)} is spent of {which}. {refused} are refused.",
        {
            "period": cap.period,
            "amount": format_amount(cap.amount),
            "spent": format_amount(cap.spent),
            "user": cap.whose or None,
        },
        digest,
    )
