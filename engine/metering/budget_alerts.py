"""Telling a tenant that a budget is nearly spent, or spent. A refused hold alone raises nothing,
since a smaller one may still fit."""

from collections.abc import Collection
from datetime import date

from engine.core.database import Tx
from engine.metering import budgets
from engine.metering.budgets import EACH_USER, Cap
from engine.money import Currency, format_amount
from engine.tenants import alerts
from engine.tenants.alerts import Raised

# Holds are for the worst case, so guarded calls are refused before a budget is quite spent.
LOW_PERCENT = 90


def watch(tx: Tx, currency: Currency, tenant_key: int, users: Collection[str], today: date) -> None:
    """Look at the tenant's own budgets, and at those of these end users."""
    alerts.announce_all(
        tx,
        (
            _alert(currency, cap, today)
            for bound in budgets.caps(tx, tenant_key, users, today).values()
            for cap in bound
            if cap.spent * 100 >= cap.budget.amount * LOW_PERCENT
        ),
    )


def _alert(currency: Currency, cap: Cap, today: date) -> Raised:
    budget, start = cap.budget, cap.budget.span(today)[0]
    used_up = cap.spent >= budget.amount
    refused = "New calls" if used_up else "Calls that could cost more than what is left"
    which = budgets.describe(currency, budget.period, budget.amount, cap.whose)
    message = f"{currency.say(cap.spent)} is spent of {which}. {refused} are refused."
    digest = None
    if budget.end_user == EACH_USER:
        when = f"{start.day} {start:%B %Y}" if budget.period == "day" else f"{start:%B %Y}"
        digest = (
            f"One or more end users have spent {'all' if used_up else f'{LOW_PERCENT}%'} of their "
            f"budget of {currency.say(budget.amount)} for {when}. This is the only email about "
            "that; the page below shows who they are."
        )
    return Raised(
        budget.tenant_key,
        alerts.BUDGET_REACHED if used_up else alerts.BUDGET_LOW,
        f"{budget.period} {start} {budget.amount} {cap.whose}",
        message,
        {
            "period": budget.period,
            "amount": format_amount(budget.amount),
            "spent": format_amount(cap.spent),
            "user": cap.whose or None,
        },
        digest,
    )
