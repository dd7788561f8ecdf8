"""Inviting and removing people: the same for a tenant's team (a key) and the staff (None)."""

from flask import url_for

from engine.core.models.tenants import Tenant
from engine.errors import Conflict, Invalid
from engine.tenants import tenants
from portal.accounts import links, throttle, users
from portal.context import absolute, runtime
from portal.notifications import outbox
from portal.web.access import across_tenants, field, record
from portal.web.formats import brand


def listing(tenant: int | None) -> dict[str, object]:
    with across_tenants(read_only=True) as tx:
        return {"people": users.people(tx, tenant), "invitations": links.invitations(tx, tenant)}


def invite(tenant: Tenant | None) -> str:
    key, roles = (tenant.key, users.MEMBER_ROLES) if tenant else (None, users.STAFF_ROLES)
    email, role, site = tenants.clean_email(field("email")), field("role").lower(), brand().name
    if role not in roles:
        raise Invalid(f"the role must be {' or '.join(roles)}", "role")
    throttle.attempt(runtime().portal, {f"invitations by {key}": 50})
    with across_tenants() as tx:
        if (known := users.find(tx, email)) and known.id in users.roster(tx, key):
            raise Conflict(f"{email} has already joined", "email")
        links.withdraw(tx, key, email)
        token, _ = links.create(tx, "invitation", email=email, tenant=key, role=role)
        team = tenant.name if tenant else "the staff"
        body = (
            f"You are invited to join {team} on {site}, as {role}. The link works for a week:\n\n"
            f"{absolute(url_for('auth.invitation', token=token))}\n"
        )
        outbox.queue(tx, "email", email, f"Join {team} on {site}", body)
        record(tx, "invited", f"{email} as {role}", key)
    if runtime().deployment.sandbox:
        return f"The invitation to {email} is in the sandbox mailbox, at /mailbox."
    if runtime().settings.smtp_url is None:
        return f"The invitation to {email} cannot be sent until the operator sets up email."
    return f"An invitation is on its way to {email}."


def withdraw(tenant: int | None) -> str:
    with across_tenants() as tx:
        links.withdraw(tx, tenant, field("email").lower())
        record(tx, "invitation withdrawn", field("email"), tenant)
    return "The invitation is withdrawn."


def change(tenant: int | None, user_id: int) -> str:
    role = None if field("role") == "none" else field("role")
    with across_tenants() as tx:
        user = users.change_role(tx, tenant, user_id, role)
        record(
            tx, "role changed" if role else "person removed", f"{user.email} {role or ''}", tenant
        )
    return f"{user.email} is now {role}." if role else f"{user.email} is removed."
