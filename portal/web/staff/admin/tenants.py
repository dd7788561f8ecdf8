"""Creating, changing and suspending tenants."""

from flask import Response, render_template
from msgspec import UNSET

from engine.core.periods import utcnow
from engine.errors import Invalid
from engine.tenants import wallets
from portal.actions import tenants as tenant_actions
from portal.context import price_book
from portal.web import forms
from portal.web.access import (
    Access,
    across_tenants,
    actor,
    field,
    for_tenant,
    form_of,
    see,
)
from portal.web.staff.admin.blueprint import blueprint, operator


@blueprint.get("/new-tenant")
@operator
def new_tenant() -> str:
    with across_tenants(read_only=True) as tx:
        return render_template(
            "staff/new_tenant.html", cards=[(n, n) for n in price_book(tx).cards]
        )


@blueprint.post("/new-tenant")
@operator
@form_of("admin.new_tenant")
def create_tenant() -> Response:
    tenant, _ = tenant_actions.create(
        actor(),
        field("id"),
        field("name"),
        postpaid=field("billing") == "postpaid",
        timezone=field("timezone") or "UTC",
        email=field("email") or None,
        rate_card=field("rate_card") or None,
    )
    return see("staff.tenant", tenant=tenant.id)


@blueprint.post("/tenants/<tenant>/details")
@operator
@for_tenant()
@form_of("staff.tenant")
def change_tenant(access: Access) -> str:
    with access.read() as tx:
        wallet = wallets.standing(tx, access.key, utcnow())
    tenant, billing = access.tenant, "postpaid" if wallet.postpaid else "prepaid"
    changes = forms.changed(
        name=tenant.name, email=tenant.email, billing=billing, rate_card=wallet.rate_card
    )
    if changes.get("billing", billing) not in ("prepaid", "postpaid"):
        raise Invalid("billing must be prepaid or postpaid", "billing")
    tenant_actions.change(
        actor(),
        tenant,
        name=changes.get("name", UNSET),
        email=changes.get("email", UNSET),
        rate_card=changes.get("rate_card") or UNSET,
        postpaid=changes["billing"] == "postpaid" if "billing" in changes else UNSET,
    )
    return "Saved."


@blueprint.post("/tenants/<tenant>/suspension")
@operator
@for_tenant()
@form_of("staff.tenant")
def suspend(access: Access) -> str:
    suspended = field("suspended") == "yes"
    tenant_actions.change(actor(), access.tenant, suspended=suspended)
    return "New holds are refused." if suspended else "The tenant is active again."
