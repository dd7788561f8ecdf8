"""Who has access. Each action serves a tenant's team and, with no tenant, the staff."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from engine.core.database import Tx
from engine.core.models.tenants import Tenant
from engine.errors import Conflict, Invalid, NotFound
from engine.tenants import tenants
from portal.accounts import branding, keys, links, throttle, users
from portal.accounts.models import ApiKey, User
from portal.accounts.vault import hold_key
from portal.actions.actor import Actor
from portal.actions.sign_in import check_staff_may_use_passwords
from portal.notifications import outbox


def _key(tenant: Tenant | None) -> int | None:
    return tenant.key if tenant else None


def _roles(tenant: Tenant | None, wanted: str | None) -> tuple[str, str]:
    """The roles on offer, the one in charge first."""
    roles = users.MEMBER_ROLES if tenant else users.STAFF_ROLES
    if wanted is not None and wanted not in roles:
        raise Invalid(f"the role must be {' or '.join(roles)}", "role")
    return roles


def team_name(tenant: Tenant | None) -> str:
    return tenant.name if tenant else "the staff"


def invite(
    actor: Actor, tenant: Tenant | None, email: str, role: str, url_of: Callable[[str], str]
) -> str:
    """Returns the address as it is stored. An earlier invitation to it stops working."""
    email, key = tenants.clean_email(email), _key(tenant)
    _roles(tenant, role)
    throttle.attempt(actor.runtime.portal, {f"invitations by {key}": 50})
    with actor.within(None) as tx:
        hold_key(tx)
        # Under this lock, a sender who is being removed either is refused or has it cancelled.
        present = {user.email for user, _ in users.people(tx, key, lock=True)}
        sender = users.find(tx, actor.name)
        if sender is None or not (sender.staff_role or sender.email in present):
            raise NotFound("you no longer have access here")
        if email in present:
            raise Conflict(f"{email} has already joined", "email")
        if known := users.find(tx, email):
            users.check_can_join(tx, known, key)
        links.withdraw(tx, key, email)
        token, _ = links.create(
            tx, "invitation", email=email, tenant=key, role=role, created_by=actor.name
        )
        place = f"{team_name(tenant)} on {branding.load(tx).name}"
        body = (
            f"{actor.name} invites you to join {place}, as {role}. The link works for a week:\n\n"
            f"{url_of(token)}\n"
        )
        outbox.queue_link(tx, actor.runtime.vault, email, f"Join {place}", body, key)
        actor.record(tx, "invited", tenant, f"{email} as {role}")
    return email


def withdraw(actor: Actor, tenant: Tenant | None, email: str) -> None:
    email = email.strip().lower()
    with actor.within(None) as tx:
        if links.withdraw(tx, _key(tenant), email):
            actor.record(tx, "invitation withdrawn", tenant, email)
        elif users.role_of(tx, email, _key(tenant)):
            raise Conflict(f"{email} has already joined; remove them to end their access")


@dataclass(frozen=True, slots=True)
class Joined:
    user: User
    tenant: Tenant | None
    new_account: bool


def accept(actor: Actor, token: str, password: str) -> Joined:
    """The link proves an address. It never stands in for an existing account's password."""
    with actor.within(None) as tx:
        link = links.read(tx, "invitation", token, use=True)
        email, role = link.email or "", link.role or ""
        if link.tenant_key is None:
            check_staff_may_use_passwords(tx)
        known = users.find(tx, email)
        user = known or users.create(tx, email, users.hash_password(password))
        if users.role_of(tx, email, link.tenant_key) is None:
            users.grant(tx, user, role, link.tenant_key)
        tenant = None if link.tenant_key is None else tenants.by_key(tx, link.tenant_key)
        replace(actor, name=email).record(tx, "invitation accepted", tenant, f"As {role}")
    return Joined(user, tenant, known is None)


@dataclass(frozen=True, slots=True)
class RoleChange:
    """What is left of the access that the person handed out while in charge."""

    user: User
    cancelled_invitations: int = 0
    live_keys: Sequence[ApiKey] = ()


def change_role(actor: Actor, tenant: Tenant | None, user_id: int, role: str | None) -> RoleChange:
    """Give a member another role. None removes them."""
    with actor.within(None) as tx:
        members = users.people(tx, _key(tenant), lock=True)
        user = next((user for user, _ in members if user.id == user_id), None)
        if user is None:
            raise NotFound("there is no such person")
        return _set_role(tx, actor, tenant, user, role)


def add_user(
    actor: Actor, email: str, password_hash: str, role: str, tenant_id: str | None
) -> tuple[User, bool]:
    """Give a role without an invitation. Returns the user, and whether the account is new."""
    with actor.within(None) as tx:
        tenant = None if tenant_id is None else tenants.get(tx, tenant_id)
        known = users.find(tx, email)
        user = known or users.create(tx, email, password_hash)
        _set_role(tx, actor, tenant, user, role)
    return user, known is None


def _set_role(
    tx: Tx, actor: Actor, tenant: Tenant | None, user: User, role: str | None
) -> RoleChange:
    key, (head, _) = _key(tenant), _roles(tenant, role)
    roles = {member.id: held for member, held in users.people(tx, key, lock=True)}
    before = roles.pop(user.id, None)
    if before == role:
        return RoleChange(user)
    if before == head and head not in roles.values():
        raise Conflict(f"there must be at least one {head}", "role")
    if role is None:
        users.revoke(tx, user, key)
        actor.record(tx, "person removed", tenant, f"{user.email}, who was {before}")
    else:
        users.grant(tx, user, role, key)
        what = f"{user.email} from {before} to {role}" if before else f"{user.email} as {role}"
        actor.record(tx, "role changed" if before else "role given", tenant, what)
    if role == head:
        return RoleChange(user)
    cancelled = links.withdraw_sent_by(tx, key, user.email)
    for link in cancelled:
        why = f"{link.email}, as {user.email} can no longer invite"
        actor.record(tx, "invitation withdrawn", tenant, why)
    return RoleChange(user, len(cancelled), keys.made_by(tx, user.email, tenant))


def make_portal_link(actor: Actor, tenant: Tenant, role: str) -> tuple[str, datetime]:
    """The link's token, and when it expires."""
    with actor.within(tenant) as tx:
        actor.record(tx, "portal link made", tenant, f"As {role}")
        return links.create(tx, "portal", tenant=tenant.key, role=role, created_by=actor.name)
