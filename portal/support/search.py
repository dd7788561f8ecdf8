"""Support's one search box: a tenant, a person, an end user, an event id, our id or Stripe's."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice

from sqlalchemy import func, select

from engine.core import ids
from engine.core.database import Tx
from engine.core.models.books import Entry, Usage
from engine.core.models.corrections import Correction
from engine.core.models.guard import Hold, Refusal, UnpaidTurn
from engine.core.models.invoices import Collection
from engine.core.models.payments import StripeCustomer, Topup
from engine.core.models.tenants import Tenant
from engine.invoicing import invoices
from engine.payments import topups
from engine.reporting import sums
from portal.accounts.models import Membership, OneTimeLink, User


@dataclass(frozen=True, slots=True)
class Hit:
    """`endpoint` and `segments` name its page. Staff have no tenant."""

    tenant_key: int | None
    kind: str
    label: str
    endpoint: str = "staff.tenant"
    segments: dict[str, str] = field(default_factory=dict)


def search(tx: Tx, text: str, offset: int, limit: int) -> list[Hit]:
    """Ids first, since they match one thing, and then names."""
    most = offset + limit
    hits = chain(
        _by_our_id(tx, text.lower()),
        _by_stripe_id(tx, text),
        _by_event_id(tx, text, most),
        _tenants(tx, text.lower(), most),
        _people(tx, text.lower(), most),
        _end_users(tx, text, most),
    )
    return list(islice(hits, offset, most))


def _topup(topup: Topup) -> Hit:
    return Hit(topup.tenant_key, "Top-up", topup.id, "topups.detail", {"topup_id": topup.id})


def _invoice(key: int, invoice_id: str) -> Hit:
    return Hit(key, "Invoice", invoice_id, "documents.invoice_detail", {"invoice_id": invoice_id})


def _by_our_id(tx: Tx, text: str) -> Iterator[Hit]:
    prefix, key, number = ids.split(text) or ("", 0, 0)
    if prefix == ids.USAGE:
        if tx.scalar(select(Usage.id).where(Usage.tenant_key == key, Usage.id == number)):
            yield Hit(key, "Usage", text, "history.usage_detail", {"usage_id": text})
    elif prefix == ids.ENTRY and tx.get(Entry, (key, number)) is not None:
        yield Hit(key, "Ledger entry", text, "history.ledger_detail", {"entry_id": text})
    elif prefix == ids.TOPUP and (topup := topups.find(tx, text)):
        yield _topup(topup)
    elif prefix == ids.INVOICE and any(each.id == text for each in invoices.of_tenant(tx, key)):
        yield _invoice(key, text)
    elif prefix == ids.CORRECTION and tx.get(Correction, (key, text)) is not None:
        yield Hit(key, "Correction", text, "corrections.detail", {"correction_id": text})


def _by_stripe_id(tx: Tx, text: str) -> Iterator[Hit]:
    if topup := topups.by_stripe_id(tx, text):
        yield _topup(topup)
    if text.startswith("in_"):
        for sent in tx.scalars(select(Collection).where(Collection.stripe_id == text)):
            yield _invoice(sent.tenant_key, ids.invoice(sent.tenant_key, sent.period))
    if text.startswith("cus_"):
        for customer in tx.scalars(select(StripeCustomer).where(StripeCustomer.stripe_id == text)):
            yield Hit(customer.tenant_key, "Stripe customer", text)


def _by_event_id(tx: Tx, text: str, most: int) -> Iterator[Hit]:
    billed = select(Usage).where(Usage.event_id == text).order_by(Usage.tenant_key).limit(most)
    for row in tx.scalars(billed):
        yield Hit(
            row.tenant_key, "Usage", text, "history.usage_detail", {"usage_id": row.public_id}
        )
    for kind, key, event_id in [
        ("Hold", Hold.tenant_key, Hold.event_id),
        ("Unpaid turn", UnpaidTurn.tenant_key, UnpaidTurn.event_id),
        ("Refusal", Refusal.tenant_key, Refusal.event_id),
    ]:
        found = tx.scalars(select(key).where(event_id == text).distinct().order_by(key).limit(most))
        yield from (Hit(each, kind, text, segments={"event_id": text}) for each in found)


def _tenants(tx: Tx, text: str, most: int) -> Iterator[Hit]:
    # In the C locale lower() knows only ASCII, so the query's other letters are mapped by hand.
    accented = "".join(c for c in set(text) if not c.isascii() and len(c.upper()) == 1)
    words = func.lower(func.concat_ws(" ", Tenant.id, Tenant.name, Tenant.email))
    lowered = func.translate(words, accented.upper(), accented) if accented else words
    matches = func.strpos(lowered, text) > 0
    found = select(Tenant).where(matches).order_by(func.lower(Tenant.id) != text, Tenant.id)
    return (Hit(tenant.key, "Tenant", tenant.name) for tenant in tx.scalars(found.limit(most)))


def _people(tx: Tx, text: str, most: int) -> Iterator[Hit]:
    """Members, staff and those who are invited, by any part of their email."""
    members = select(User.email, Membership.tenant_key, Membership.role, User.staff_role)
    members = members.outerjoin(Membership).where(func.strpos(User.email, text) > 0)
    for email, key, role, staff_role in tx.execute(members.order_by(User.email).limit(most)):
        if role or staff_role:
            yield _person(key, (role or staff_role or "").capitalize(), email)
    invited = select(OneTimeLink).where(
        OneTimeLink.purpose == "invitation",
        OneTimeLink.used_at.is_(None),
        OneTimeLink.expires_at > func.now(),
        func.strpos(OneTimeLink.email, text) > 0,
    )
    for link in tx.scalars(invited.order_by(OneTimeLink.email).limit(most)):
        yield _person(link.tenant_key, f"Invited as {link.role}", link.email or "", "team.page")


def _person(key: int | None, kind: str, email: str, page: str = "staff.tenant") -> Hit:
    return Hit(key, kind, email, page if key else "admin.staff_list")


def _end_users(tx: Tx, text: str, most: int) -> Iterator[Hit]:
    for key in sums.tenants_of_user(tx, text)[:most]:
        yield Hit(key, "End user", text, "history.usage_list", {"user": text})
