"""Budgets, and where alerts go."""

from flask import Blueprint, render_template, request

from engine.core.models.guard import Budget
from engine.core.periods import day_of, utcnow
from engine.core.validation import check_name
from engine.errors import Invalid
from engine.metering import budgets
from engine.tenants import tenants
from engine.tenants.alerts import recent
from portal.context import runtime
from portal.web import form_values
from portal.web.access import Access, field, for_tenant, form_of

blueprint = Blueprint("limits", __name__, url_prefix="/t/<tenant>")


@blueprint.get("/limits")
@for_tenant()
def page(access: Access) -> str:
    today = day_of(utcnow(), access.tenant.zone)
    with access.read() as tx:
        rows = [
            (
                b,
                None
                if b.end_user == budgets.EACH_USER
                else budgets.spent(tx, access.key, b.end_user, b.span(today)),
            )
            for b in budgets.of_tenant(tx, access.key)
        ]
        alerts = recent(tx, access.key, 10)
    return render_template("tenant/limits.html", budgets=rows, alerts=alerts)


def _period() -> str:
    if field("period") not in ("day", "month"):
        raise Invalid("the period must be day or month", "period")
    return field("period")


@blueprint.post("/budgets")
@for_tenant("owner", "operator")
@form_of("limits.page")
def set_budget(access: Access) -> str:
    """Each role writes only its own rows, so an owner cannot lift the operator's cap."""
    currency, user = (
        runtime().deployment.currency,
        field("user") and check_name(field("user"), "user"),
    )
    amount = form_values.amount(field("cap"), "cap", currency)
    budget = Budget(
        tenant_key=access.key, set_by=access.role, period=_period(), end_user=user, amount=amount
    )
    with access.write() as tx:
        budgets.put(tx, budget)
        access.record(tx, "budget set", f"{currency.say(budget.amount)} a {budget.period} {user}")
    return "The budget is set."


@blueprint.post("/budgets/remove")
@for_tenant("owner", "operator")
@form_of("limits.page")
def remove_budget(access: Access) -> str:
    with access.write() as tx:
        budgets.remove(tx, access.key, access.role, _period(), request.form.get("user", ""))
        access.record(tx, "budget removed", f"{_period()} {field('user')}")
    return "The budget is removed."


@blueprint.post("/alerts")
@for_tenant("owner")
@form_of("limits.page")
def set_alerts(access: Access) -> str:
    text = field("low_balance")
    threshold = (
        form_values.amount(text, "low_balance", runtime().deployment.currency) if text else None
    )
    # An owner could otherwise keep invoices from being sent at all.
    email = tenants.clean_email(field("email")) if field("email") or access.tenant.email else None
    with access.write() as tx:
        tenants.set_low_balance(tx, access.tenant, threshold)
        tenants.set_email(tx, access.tenant, email)
        access.record(
            tx, "alerts changed", f"to {email or 'the owners'}, low at {text or 'the default'}"
        )
    return "Saved."
