"""Creating, changing and suspending tenants."""

from flask import Response, render_template

from engine.errors import Invalid
from engine.tenants import tenants
from portal.web.access import (
    Access,
    across_tenants,
    field,
    for_tenant,
    form_of,
    record,
    see,
)
from portal.web.staff.admin.blueprint import blueprint, operator


@blueprint.get("/new-tenant")
@operator
def new_tenant() -> str:
    return render_template("staff/new_tenant.html")


@blueprint.post("/new-tenant")
@operator
@form_of("admin.new_tenant")
def create_tenant() -> Response:
    with across_tenants() as tx:
        tenant, created = tenants.create(
            tx,
            field("id"),
            field("name"),
            postpaid=field("billing") == "postpaid",
            timezone=field("timezone") or "UTC",
            email=field("email") or None,
        )
        if created:
            record(tx, "tenant created", field("billing"), tenant.key)
    return see("staff.tenant", tenant=tenant.id)


@blueprint.post("/tenants/<tenant>/details")
@operator
@for_tenant()
@form_of("staff.tenant")
def change_tenant(access: Access) -> str:
    if field("billing") not in ("prepaid", "postpaid"):
        raise Invalid("billing must be prepaid or postpaid", "billing")
    with access.write() as tx:
        tenants.set_postpaid(tx, access.tenant, field("billing") == "postpaid")
        tenants.rename(tx, access.tenant, field("name"))
        tenants.set_email(tx, access.tenant, field("email"))
        access.record(tx, "tenant changed", ", ".join(map(field, ("name", "billing", "email"))))
    return "Saved."


@blueprint.post("/tenants/<tenant>/suspension")
@operator
@for_tenant()
@form_of("staff.tenant")
def suspend(access: Access) -> str:
    suspended = field("suspended") == "yes"
    with access.write() as tx:
        tenants.set_suspended(tx, access.tenant, suspended)
        access.record(tx, "tenant suspended" if suspended else "tenant resumed")
    return "New holds are refused." if suspended else "The tenant is active again."
