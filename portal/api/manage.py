"""Operations that need the `manage` scope. None of them moves money."""

from typing import Any

import msgspec
from flask import request, url_for
from msgspec import UNSET
from msgspec.structs import replace

from engine.core.models.guard import Budget
from engine.core.validation import check_name
from engine.errors import Invalid
from engine.money import parse_amount
from engine.payments.purchases import Purchase
from portal.actions import limits, payments, people, prices, tenants
from portal.api import read, schemas
from portal.api.operations import Call, operation
from portal.context import absolute, back_to

_PROBLEM = schemas.Problem


@operation(
    "POST /tenants",
    "manage",
    schemas.NewTenant,
    {201: schemas.Tenant, 200: schemas.Tenant, 409: _PROBLEM},
    whole_deployment=True,
)
def create_tenant(call: Call, new: schemas.NewTenant) -> tuple[int, Any]:
    """Create a tenant."""
    if new.stripe_customer is not None:
        payments.check_customer_of_new_tenant(call.actor, new.id, new.stripe_customer)
    postpaid = new.billing == "postpaid"
    tenant, created = tenants.create(
        call.actor,
        new.id,
        new.name,
        postpaid=postpaid,
        timezone=new.timezone,
        email=new.email,
        rate_card=new.rate_card,
    )
    if new.stripe_customer is not None:
        payments.adopt_customer(call.actor, tenant, new.stripe_customer)
    with call.actor.within(tenant) as tx:
        return 201 if created else 200, read.tenant_view(tx, tenant)


@operation(
    "PATCH /tenants/{tenant}",
    "manage",
    schemas.TenantChange,
    {200: schemas.Tenant, 409: _PROBLEM},
    whole_deployment=True,
)
def change_tenant(call: Call, change: schemas.TenantChange) -> tuple[int, Any]:
    """Change a tenant's details, billing, rate card, suspension or Stripe customer."""
    tenant = call.tenant()
    if change.stripe_customer is not UNSET:
        payments.check_customer(call.actor, tenant, change.stripe_customer)
    tenant = tenants.change(
        call.actor,
        tenant,
        name=change.name,
        email=change.email,
        postpaid=UNSET if change.billing is UNSET else change.billing == "postpaid",
        suspended=change.suspended,
        rate_card=change.rate_card,
    )
    if change.stripe_customer is not UNSET:
        payments.adopt_customer(call.actor, tenant, change.stripe_customer)
    with call.actor.within(tenant) as tx:
        return 200, read.tenant_view(tx, tenant)


@operation(
    "POST /prices", "manage", schemas.NewPrice, {201: schemas.NewPrice}, whole_deployment=True
)
def add_price(call: Call, new: schemas.NewPrice) -> tuple[int, Any]:
    """Set what a model costs you, or price it as another. It wins over the catalogue."""
    names = call.actor, new.provider, new.model
    if new.per_million is not None and new.same_as is None:
        rates = msgspec.to_builtins(new.per_million)
        start = prices.add_price(*names, rates, new.effective_from, flat=new.flat)
    elif new.same_as is not None and new.per_million is None and not new.flat:
        same_as = new.same_as.provider, new.same_as.model
        start = prices.add_same_as(*names, same_as, new.effective_from)
    else:
        raise Invalid("give either per_million, which may be flat, or same_as", "per_million")
    return 201, replace(new, effective_from=start)


@operation(
    "POST /meters", "manage", schemas.NewMeter, {201: schemas.NewMeter}, whole_deployment=True
)
def add_meter(call: Call, new: schemas.NewMeter) -> tuple[int, Any]:
    """Create a meter, or give it a new price."""
    start = prices.add_meter(call.actor, new.event_type, new.unit_price, new.effective_from)
    return 201, replace(new, effective_from=start)


@operation(
    "POST /exchange-rates",
    "manage",
    schemas.NewExchangeRate,
    {201: schemas.NewExchangeRate},
    whole_deployment=True,
)
def add_exchange_rate(call: Call, new: schemas.NewExchangeRate) -> tuple[int, Any]:
    """Set the rate at which catalogue prices become your currency."""
    start = prices.add_exchange_rate(call.actor, new.per_usd, new.effective_from)
    return 201, replace(new, effective_from=start)


@operation(
    "POST /tenants/{tenant}/topups", "manage", schemas.NewTopup, {201: schemas.Topup, 409: _PROBLEM}
)
def start_topup(call: Call, new: schemas.NewTopup) -> tuple[int, Any]:
    """Start a top-up, on Stripe Checkout or by invoice. It honours `Idempotency-Key`."""
    key = request.headers.get("Idempotency-Key")
    purchase = Purchase(
        parse_amount(new.amount, "amount"),
        by_invoice=new.method == "invoice",
        promotion_code=new.promotion_code,
        return_url=new.return_url,
        idempotency_key=None if key is None else check_name(key, "Idempotency-Key"),
    )
    return 201, read.topup_view(payments.start_topup(call.actor, call.tenant(), purchase, back_to))


@operation(
    "POST /tenants/{tenant}/portal-links",
    "manage",
    schemas.NewPortalLink,
    {201: schemas.PortalLink},
)
def create_portal_link(call: Call, new: schemas.NewPortalLink) -> tuple[int, Any]:
    """Make a link that signs a customer in, once, within five minutes."""
    token, expires_at = people.make_portal_link(call.actor, call.tenant(), new.role)
    return 201, schemas.PortalLink(absolute(url_for("auth.portal_link", token=token)), expires_at)


@operation("POST /tenants/{tenant}/budgets", "manage", schemas.NewBudget, {201: schemas.Budget})
def set_budget(call: Call, new: schemas.NewBudget) -> tuple[int, Any]:
    """Set a cap that the tenant's owner cannot lift."""
    tenant, amount = call.tenant(), parse_amount(new.amount, "amount")
    budget = Budget(tenant.key, "operator", new.period, new.user or "", amount)
    limits.set_budget(call.actor, tenant, budget)
    return 201, read.budget_view(budget)


@operation(
    "DELETE /tenants/{tenant}/budgets",
    "manage",
    schemas.BudgetKey,
    {200: schemas.Listing[schemas.Budget]},
)
def remove_budget(call: Call, which: schemas.BudgetKey) -> tuple[int, Any]:
    """Remove one of your caps, and list those that are left."""
    tenant = call.tenant()
    limits.remove_budget(call.actor, tenant, "operator", which.period, which.user or "")
    with call.actor.within(tenant) as tx:
        return 200, read.budget_listing(tx, tenant)
