"""Each tenant's customer at Stripe: made on first need, or adopted from the operator's own."""

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import datetime

from sqlalchemy import case, func, select, update
from sqlalchemy.dialects.postgresql import insert

from engine.core.database import Tx
from engine.core.models.payments import StripeCustomer
from engine.core.models.tenants import Tenant
from engine.errors import Conflict, Invalid
from engine.stripe_api.account import StripeAccount
from engine.stripe_api.errors import CustomerGone
from engine.stripe_api.objects import TENANT_TAG, Object, every, find, once, since

_NO_CARD = {"payment_method": None, "card_label": None}


def stored(tx: Tx, tenant_key: int) -> StripeCustomer | None:
    return tx.scalar(select(StripeCustomer).where(StripeCustomer.tenant_key == tenant_key))


def id_of(tx: Tx, tenant_key: int) -> str | None:
    row = stored(tx, tenant_key)
    return row.stripe_id if row else None


def by_stripe_id(tx: Tx, stripe_id: str) -> StripeCustomer | None:
    return tx.scalar(select(StripeCustomer).where(StripeCustomer.stripe_id == stripe_id))


def ensure(account: StripeAccount, tenant: Tenant) -> str:
    """The tenant's Stripe customer, made if it has none."""
    unmade = case((StripeCustomer.stripe_id.is_(None), 1), else_=0)
    ask = insert(StripeCustomer).values(tenant_key=tenant.key)
    ask = ask.on_conflict_do_update(
        index_elements=["tenant"], set_={"attempt": StripeCustomer.attempt + unmade}
    )
    with account.database.transaction() as tx:
        row = tx.scalars(ask.returning(StripeCustomer)).one()
    if row.stripe_id:
        return row.stripe_id

    tag, service = f"{tenant.key:08x}", account.api.customers
    params: Object = {"name": tenant.name, "metadata": {TENANT_TAG: tag, "tenant": tenant.id}}
    if tenant.email:
        params["email"] = tenant.email
    with account.calling():
        existing = every(service, created=since(row.requested_at)) if row.attempt else ()
        made = once(existing, (TENANT_TAG, tag), row.attempt, service.create, params)
    keep = update(StripeCustomer).where(StripeCustomer.tenant_key == tenant.key)
    keep = keep.values(stripe_id=func.coalesce(StripeCustomer.stripe_id, made["id"]))
    with account.database.transaction() as tx:
        return str(tx.scalar(keep.returning(StripeCustomer.stripe_id)))


def using[T](account: StripeAccount, tenant: Tenant, call: Callable[[str], T]) -> T:
    """Call Stripe about the tenant's customer. If that has been deleted there, make another."""
    customer = ensure(account, tenant)
    try:
        with account.calling():
            return call(customer)
    except CustomerGone:
        forget = update(StripeCustomer).where(
            StripeCustomer.tenant_key == tenant.key, StripeCustomer.stripe_id == customer
        )
        with account.database.transaction() as tx:
            tx.execute(forget.values(stripe_id=None, requested_at=func.now(), **_NO_CARD))
    customer = ensure(account, tenant)
    with account.calling():
        return call(customer)


def check_adoptable(account: StripeAccount, stripe_id: str, tenant_key: int | None) -> None:
    """The customer must exist at Stripe, and belong to no other tenant."""
    if not re.fullmatch(r"cus_\w{1,250}", stripe_id, re.ASCII):
        raise Invalid("stripe_customer must be an id such as cus_NffrFeUfNV2Hib", "stripe_customer")
    with account.database.transaction(read_only=True) as tx:
        if _is_theirs(tx, stripe_id, tenant_key):
            return
    with account.calling():
        if find(account.api.customers, stripe_id) is None:
            raise Invalid(f"Stripe has no customer {stripe_id}", "stripe_customer")


def _is_theirs(tx: Tx, stripe_id: str, tenant_key: int | None) -> bool:
    holder = by_stripe_id(tx, stripe_id)
    if holder and holder.tenant_key != tenant_key:
        raise Conflict(f"the customer {stripe_id} belongs to another tenant", "stripe_customer")
    return holder is not None


def adopt(account: StripeAccount, tenant_key: int, stripe_id: str, plans_from: datetime) -> bool:
    """Make a checked customer the tenant's. False if it already is.

    Only the subscription invoices that it pays from `plans_from` on are credited.
    """
    values = {"stripe_id": stripe_id, "plans_from": plans_from} | _NO_CARD
    put = insert(StripeCustomer).values(tenant_key=tenant_key, **values)
    with account.database.transaction() as tx:
        lock(tx, stripe_id)
        if _is_theirs(tx, stripe_id, tenant_key):
            return False
        tx.execute(put.on_conflict_do_update(index_elements=["tenant"], set_=values))
    return True


def lock(tx: Tx, stripe_id: str) -> None:
    """On Citus a unique key must include the tenant, so this lock keeps a customer to one."""
    tx.execute(select(func.pg_advisory_xact_lock(func.hashtext(stripe_id))))


@dataclass(frozen=True, slots=True)
class Address:
    line1: str
    city: str
    state: str
    postal_code: str
    country: str


def set_address(account: StripeAccount, tenant: Tenant, address: Address) -> None:
    """Stripe keeps it, and refuses one that does not say where tax is due."""
    params = {"address": asdict(address), "tax": {"validate_location": "immediately"}}
    using(account, tenant, lambda customer: account.api.customers.update(customer, params))


def portal_link(account: StripeAccount, tenant: Tenant, return_url: str) -> str:
    """A short-lived link to Stripe's customer portal, where a plan is changed or cancelled."""
    sessions = account.api.billing_portal.sessions
    return using(
        account,
        tenant,
        lambda customer: str(sessions.create({"customer": customer, "return_url": return_url}).url),
    )
