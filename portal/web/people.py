"""The forms that invite and remove people: the same for a tenant's team and, with None, the staff."""

from flask import Response, flash, g, url_for

from engine.core.models.tenants import Tenant
from engine.core.periods import utcnow
from portal.accounts import links, users
from portal.actions import people
from portal.context import absolute, runtime
from portal.web.access import across_tenants, actor, field, see


def listing(tenant: Tenant | None) -> dict[str, object]:
    key = tenant.key if tenant else None
    with across_tenants(read_only=True) as tx:
        members, invitations = users.people(tx, key), links.invitations(tx, key)
    return {"people": members, "invitations": invitations, "now": utcnow()}


def invite(tenant: Tenant | None) -> str:
    email = people.invite(
        actor(),
        tenant,
        field("email"),
        field("role").lower(),
        lambda token: absolute(url_for("auth.invitation", token=token)),
    )
    if runtime().deployment.sandbox:
        return f"The invitation to {email} is in the sandbox mailbox, at /mailbox."
    if runtime().settings.smtp_url is None:
        return f"The invitation to {email} cannot be sent until the operator sets up email."
    return f"An invitation is on its way to {email}."


def withdraw(tenant: Tenant | None) -> str:
    people.withdraw(actor(), tenant, field("email"))
    return "The invitation is withdrawn."


def change(tenant: Tenant | None, user_id: int) -> str | Response:
    role = None if field("role") == "none" else field("role")
    done = people.change_role(actor(), tenant, user_id, role)
    news = f"{done.user.email} is now {role}." if role else f"{done.user.email} is removed."
    if done.cancelled_invitations:
        news += " The invitations that they sent are cancelled."
    if done.live_keys:
        names = ", ".join(key.name for key in done.live_keys[:5])
        news += f" The keys that they made still work: {names}"
        news += " and more." if len(done.live_keys) > 5 else "."
    if user_id == g.visitor.user_id:
        # The page that they came from may no longer be theirs to see.
        flash(news)
        return see("auth.home")
    if done.live_keys:
        flash(f"{news} Revoke any that they may have kept.")
        return see("team.page", _anchor="keys") if tenant else see("admin.key_list")
    return news
