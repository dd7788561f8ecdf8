"""Setting budgets, and choosing where alerts go."""

from msgspec import UNSET, UnsetType

from engine.core.models.guard import Budget
from engine.core.models.tenants import Tenant
from engine.metering import budgets
from engine.money import Nanos
from engine.tenants import tenants, wallets
from portal.actions.actor import Actor


def _named(period: str, end_user: str) -> str:
    everyone = {budgets.WHOLE_TENANT: "everyone together", budgets.EACH_USER: "each end user"}
    whom = everyone.get(end_user, f"the end user {end_user}")
    return f"The {'daily' if period == 'day' else 'monthly'} budget for {whom}"


def set_budget(actor: Actor, tenant: Tenant, budget: Budget) -> str:
    """Returns what changed, in words."""
    say, name = actor.runtime.deployment.currency.say, _named(budget.period, budget.end_user)
    with actor.within(tenant) as tx:
        before = budgets.put(tx, budget)
        if before == budget.amount:
            return f"{name} is already {say(before)}"
        was = "set" if before is None else f"changed from {say(before)}"
        change = f"{name} is {was} to {say(budget.amount)}"
        actor.record(tx, "budget set", tenant, change)
    return change


def remove_budget(actor: Actor, tenant: Tenant, set_by: str, period: str, end_user: str) -> bool:
    """False if there was none."""
    with actor.within(tenant) as tx:
        if removed := budgets.remove(tx, tenant.key, set_by, period, end_user):
            amount = actor.runtime.deployment.currency.say(removed.amount)
            actor.record(tx, "budget removed", tenant, f"{_named(period, end_user)} was {amount}")
    return removed is not None


def change_alerts(
    actor: Actor,
    tenant: Tenant,
    *,
    email: str | UnsetType | None = UNSET,
    low_balance: Nanos | UnsetType | None = UNSET,
) -> None:
    """Changes only what is given."""
    with actor.within(tenant) as tx:
        wallets.lock(tx, tenant.key)
        tenant, say = tenants.by_key(tx, tenant.key), actor.runtime.deployment.currency.say

        def described() -> dict[str, str]:
            low = "the default" if tenant.low_balance is None else say(tenant.low_balance)
            return {"Email": tenant.email or "none", "Low balance": low}

        before = described()
        if email is not UNSET:
            tenants.set_email(tx, tenant, email)
        if low_balance is not UNSET:
            tenants.set_low_balance(tx, tenant, low_balance)
        actor.record_changes(tx, "alerts changed", tenant, before, described())
