"""Paying: top-ups, auto top-up, the saved card, and the tenant's customer at Stripe."""

from collections.abc import Callable

from engine.core.models.payments import AutoTopup, Topup
from engine.core.models.tenants import Tenant
from engine.core.periods import utcnow
from engine.errors import Conflict, Invalid
from engine.invoicing import collection
from engine.money import Currency, Nanos
from engine.payments import auto_topup, plans, purchases, stripe_events
from engine.payments.purchases import Purchase
from engine.stripe_api import customers
from engine.stripe_api.errors import AddressNeeded
from engine.tenants import tenants
from portal.actions.actor import Actor


def start_topup(
    actor: Actor, tenant: Tenant, purchase: Purchase, back_to: Callable[[str], str]
) -> Topup:
    account = actor.runtime.stripe_account
    topup, opened = purchases.start(account, tenant, purchase, back_to)
    if opened:
        detail = f"{account.currency.say(topup.amount)} by "
        detail += "invoice" if topup.by_invoice else "Checkout"
        detail += f", with the code {topup.promotion_code}" if topup.promotion_code else ""
        with actor.within(tenant) as tx:
            actor.record(tx, "top-up started", tenant, f"{detail} ({topup.id})")
    return topup


def _described(currency: Currency, rule: AutoTopup | None) -> str:
    if rule is None:
        return "off"
    terms = map(currency.say, (rule.threshold, rule.amount, rule.monthly_cap))
    paused = ", paused" if rule.paused else ""
    return "below {}, add {}, up to {} a month".format(*terms) + paused


def set_auto_topup(
    actor: Actor, tenant: Tenant, threshold: Nanos, amount: Nanos, monthly_cap: Nanos
) -> None:
    """Turn it on, change it, or resume it."""
    currency = actor.runtime.deployment.currency
    if actor.runtime.settings.stripe_tax:
        raise Invalid(auto_topup.NO_TAX)
    rule = AutoTopup(
        tenant_key=tenant.key, threshold=threshold, amount=amount, monthly_cap=monthly_cap
    )
    with actor.within(tenant) as tx:
        before = _described(currency, auto_topup.rule_of(tx, tenant.key))
        auto_topup.set_rule(tx, currency, rule)
        if (after := _described(currency, rule)) != before:
            actor.record(tx, "auto top-up set", tenant, f"From {before} to {after}")


def turn_off_auto_topup(actor: Actor, tenant: Tenant) -> None:
    with actor.within(tenant) as tx:
        if auto_topup.remove_rule(tx, tenant.key):
            actor.record(tx, "auto top-up turned off", tenant)


def remove_card(actor: Actor, tenant: Tenant) -> None:
    """The rule goes first, so that nothing is charged even if Stripe cannot be reached."""
    turn_off_auto_topup(actor, tenant)
    if label := auto_topup.remove_card(actor.runtime.stripe_account, tenant.key):
        with actor.within(tenant) as tx:
            actor.record(tx, "saved card removed", tenant, label)


def set_address(actor: Actor, tenant: Tenant, address: customers.Address) -> None:
    account = actor.runtime.stripe_account
    try:
        customers.set_address(account, tenant, address)
    except AddressNeeded:
        detail = "Stripe cannot place this address; check the country, state and postal code"
        raise Invalid(detail) from None
    collection.address_given(account, tenant.key)
    with actor.within(tenant) as tx:
        actor.record(tx, "billing address set", tenant, f"In {address.country}")


def check_customer(actor: Actor, tenant: Tenant | None, stripe_id: str) -> None:
    """Ask before changing anything else, so that a refused request changes nothing."""
    customers.check_adoptable(
        actor.runtime.stripe_account, stripe_id, tenant.key if tenant else None
    )


def check_customer_of_new_tenant(actor: Actor, tenant_id: str, stripe_id: str) -> None:
    """Creating a tenant can be repeated, but not with another customer."""
    with actor.within(None) as tx:
        existing = tenants.find(tx, tenant_id)
        if existing and customers.id_of(tx, existing.key) not in (None, stripe_id):
            detail = f"tenant {tenant_id} exists with another stripe_customer"
            raise Conflict(detail, "stripe_customer")
    check_customer(actor, existing, stripe_id)


def adopt_customer(actor: Actor, tenant: Tenant, stripe_id: str) -> None:
    """Make a checked customer of the operator's the tenant's own. Its plans then credit."""
    account, start = actor.runtime.stripe_account, utcnow() - plans.SIGN_UP_GRACE
    with actor.within(tenant) as tx:
        before = customers.id_of(tx, tenant.key) or "none"
    if customers.adopt(account, tenant.key, stripe_id, start):
        with actor.within(tenant) as tx:
            # The saved card was the earlier customer's.
            auto_topup.remove_rule(tx, tenant.key)
            actor.record(tx, "Stripe customer set", tenant, f"From {before} to {stripe_id}")
    stripe_events.look_back(account, stripe_id, start)
