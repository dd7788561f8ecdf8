"""Budgets, and where alerts go."""

from flask import Blueprint, render_template, request
from msgspec import UNSET, UnsetType

from engine.core.models.guard import Budget
from engine.core.periods import utcnow
from engine.core.validation import check_name
from engine.errors import Invalid
from engine.metering import budget_standing, budgets
from engine.money import Nanos
from engine.tenants import alerts, wallets
from portal import form_values
from portal.actions import limits
from portal.context import runtime
from portal.web import forms
from portal.web.access import Access, actor, field, for_tenant, form_of
from portal.web.listing import numbered, numbered_from

blueprint = Blueprint("limits", __name__, url_prefix="/t/<tenant>")


@blueprint.get("/limits")
@for_tenant()
def page(access: Access) -> str:
    now = utcnow()
    with access.read() as tx:
        listed = numbered_from(budgets.of_tenant(tx, access.key), 25)
        standings = budget_standing.standings(tx, access.tenant, listed.rows, now)
        raised = numbered(
            lambda offset, limit: alerts.recent(tx, access.key, offset + limit)[offset:],
            10,
            "alerts_page",
        )
        wallet = wallets.standing(tx, access.key, now)
    return render_template(
        "tenant/limits.html", page=listed, standings=standings, alerts=raised, wallet=wallet
    )


def _period() -> str:
    if field("period") not in ("day", "month"):
        raise Invalid("the period must be day or month", "period")
    return field("period")


@blueprint.post("/budgets")
@for_tenant("owner", "operator")
@form_of("limits.page")
def set_budget(access: Access) -> str:
    """Each role writes only its own rows, so an owner cannot lift the operator's cap."""
    user = field("user") and check_name(field("user"), "user")
    amount = form_values.amount(field("cap"), "cap", runtime().deployment.currency)
    budget = Budget(access.key, access.role, _period(), user, amount)
    return limits.set_budget(actor(), access.tenant, budget) + "."


@blueprint.post("/budgets/remove")
@for_tenant("owner", "operator")
@form_of("limits.page")
def remove_budget(access: Access) -> str:
    user = request.form.get("user", "")
    if limits.remove_budget(actor(), access.tenant, access.role, _period(), user):
        return "The budget is removed."
    return "That budget had already been removed."


@blueprint.post("/alerts")
@for_tenant("owner")
@form_of("limits.page")
def set_alerts(access: Access) -> str:
    tenant, currency = access.tenant, runtime().deployment.currency
    changes = forms.changed(
        email=tenant.email, low_balance=form_values.typed_amount(tenant.low_balance)
    )
    if changes.get("email") == "":
        with access.read() as tx:
            wallet = wallets.standing(tx, access.key, utcnow())
        # An owner could otherwise keep invoices from being sent at all.
        if wallet.postpaid or wallet.unbilled:
            raise Invalid(
                "invoices need an address, so this can be changed but not cleared", "email"
            )
    low_balance: Nanos | UnsetType | None = UNSET
    if (typed := changes.get("low_balance")) is not None:
        low_balance = form_values.amount(typed, "low_balance", currency) if typed else None
    limits.change_alerts(
        actor(), tenant, email=changes.get("email", UNSET), low_balance=low_balance
    )
    return "Saved."
