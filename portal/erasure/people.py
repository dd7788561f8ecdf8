"""Erasing a tenant's people: their accounts, links and keys' names."""

import re
from dataclasses import dataclass

from sqlalchemy import delete, exists, or_, select

from engine.core.database import Tx
from engine.core.models.tenants import Tenant
from engine.erasure.erasure import Erasure
from portal.accounts import users
from portal.accounts.models import ApiKey, AuditRecord, BrowserSession, Membership, OneTimeLink
from portal.notifications.models import Message

_EMAIL = re.compile(r"[^\s\"(),:;<>=]+@[^\s\"(),:;<>&]*\w")
_ABOUT_PEOPLE = (
    *("invited", "invitation accepted", "invitation withdrawn", "role given", "role changed"),
    *("person removed", "tenant created", "tenant changed", "alerts changed"),
)


@dataclass(frozen=True, slots=True)
class People:
    """Every address that the tenant has had. Those in `elsewhere` also belong to another tenant,
    so they keep their accounts and are erased only from this tenant's records."""

    emails: list[str]
    elsewhere: list[str]


def of_tenant(tx: Tx, tenant: Tenant) -> People:
    """Present members and invitations, and from the audit log the earlier ones. Never staff."""
    found = {user.email for user, _ in users.people(tx, tenant.key)} | {tenant.email}
    found.update(tx.scalars(select(OneTimeLink.email).where(OneTimeLink.tenant_key == tenant.key)))
    theirs = AuditRecord.tenant_key == tenant.key
    found.update(tx.scalars(select(AuditRecord.actor).where(theirs).distinct()))
    details = select(AuditRecord.detail).where(theirs, AuditRecord.action.in_(_ABOUT_PEOPLE))
    for detail in tx.scalars(details):
        found.update(_EMAIL.findall(detail))
    emails = sorted(e for e in found if e and "@" in e and not _was_staff(tx, e))
    return People(emails, [email for email in emails if _belongs_elsewhere(tx, email, tenant)])


def _was_staff(tx: Tx, email: str) -> bool:
    user = users.find(tx, email)
    # Only the staff's views of a tenant are recorded.
    viewed = exists().where(AuditRecord.actor == email, AuditRecord.action == "tenant viewed")
    return bool((user and user.staff_role) or tx.scalar(select(viewed)))


def _belongs_elsewhere(tx: Tx, email: str, tenant: Tenant) -> bool:
    user = users.find(tx, email)
    others = exists().where(Membership.tenant_key != tenant.key)
    return bool(user and tx.scalar(select(others.where(Membership.user_id == user.id))))


def end_access(erasure: Erasure, people: People) -> None:
    """First of all, so that nobody signs in and leaves a new record behind the erasure."""
    key = erasure.tenant.key
    for email in people.emails:
        with erasure.batch() as tx:
            if user := users.find(tx, email):
                tx.execute(delete(BrowserSession).where(BrowserSession.user_id == user.id))
                if email not in people.elsewhere:
                    user.password_hash = None
    with erasure.batch() as tx:
        tx.execute(delete(BrowserSession).where(BrowserSession.tenant_key == key))


def erase(erasure: Erasure, people: People) -> None:
    """Each account goes after the records that name it, so a run that stops finds it again."""
    key, alone = erasure.tenant.key, sorted(set(people.emails) - set(people.elsewhere))

    def rename(_: Tx, record: AuditRecord) -> None:
        if record.actor in alone:
            record.actor, record.address = erasure.pseudonym(record.actor), None
        record.detail = erasure.without(record.detail, *alone)

    def rename_key(_: Tx, api_key: ApiKey) -> None:
        api_key.name = erasure.pseudonym(api_key.name)
        api_key.created_by = api_key.created_by and erasure.without(
            api_key.created_by, *people.emails
        )

    named = AuditRecord.actor.in_(alone) | (AuditRecord.action == "account reset")
    erasure.rewrite(AuditRecord, AuditRecord.tenant_key.is_(None) & named, rename)
    erasure.rewrite(ApiKey, ApiKey.tenant_key == key, rename_key)
    mail = Message.tenant_key.is_(None) & Message.address.in_(alone)
    erasure.rewrite(Message, mail, Tx.delete)
    resets = (OneTimeLink.purpose == "reset") & OneTimeLink.email.in_(alone)
    erasure.rewrite(OneTimeLink, or_(OneTimeLink.tenant_key == key, resets), Tx.delete)
    with erasure.batch() as tx:
        tx.execute(delete(Membership).where(Membership.tenant_key == key))
        for email in alone:
            if (user := users.find(tx, email)) and not _belongs_elsewhere(
                tx, email, erasure.tenant
            ):
                tx.delete(user)
