"""Creating and changing tenants."""

from msgspec import UNSET, UnsetType

from engine.core.models.tenants import Tenant
from engine.errors import Conflict
from engine.pricing import rate_cards
from engine.tenants import tenants, wallets
from portal.actions.actor import Actor


def _billing(postpaid: bool) -> str:
    return "postpaid" if postpaid else "prepaid"


def create(
    actor: Actor,
    tenant_id: str,
    name: str,
    *,
    postpaid: bool,
    timezone: str,
    email: str | None,
    rate_card: str | None = None,
) -> tuple[Tenant, bool]:
    """The tenant, and whether it is new."""
    with actor.within(None) as tx:
        tenant, created = tenants.create(
            tx, tenant_id, name, postpaid=postpaid, timezone=timezone, email=email
        )
        wallet = wallets.lock(tx, tenant.key)
        if rate_card is not None and created:
            rate_cards.choose(tx, wallet, rate_card)
        elif rate_card is not None and rate_cards.check_pinned(tx, rate_card) != wallet.rate_card:
            raise Conflict(f"tenant {tenant_id} exists with another rate_card", "rate_card")
        if created:
            detail = f"{tenant.name}, {_billing(postpaid)}, in {tenant.timezone}"
            detail += f", on the rate card {wallet.rate_card}"
            actor.record(tx, "tenant created", tenant, detail)
    return tenant, created


def change(
    actor: Actor,
    tenant: Tenant,
    *,
    name: str | UnsetType = UNSET,
    email: str | UnsetType | None = UNSET,
    postpaid: bool | UnsetType = UNSET,
    suspended: bool | UnsetType = UNSET,
    rate_card: str | UnsetType = UNSET,
) -> Tenant:
    """Changes only what is given, and records only what then differs."""
    with actor.within(tenant) as tx:
        wallet, tenant = wallets.lock(tx, tenant.key), tenants.by_key(tx, tenant.key)

        def described() -> dict[str, str]:
            return {
                "Name": tenant.name,
                "Email": tenant.email or "none",
                "Billing": _billing(wallet.postpaid),
                "Rate card": wallet.rate_card,
            }

        before = described()
        if postpaid is not UNSET:
            tenants.set_postpaid(tx, tenant, postpaid)
        if rate_card is not UNSET:
            rate_cards.choose(tx, wallet, rate_card)
        if name is not UNSET:
            tenants.rename(tx, tenant, name)
        if email is not UNSET:
            tenants.set_email(tx, tenant, email)
        actor.record_changes(tx, "tenant changed", tenant, before, described())
        if suspended is not UNSET and suspended != wallet.suspended:
            tenants.set_suspended(tx, tenant, suspended)
            actor.record(tx, "tenant suspended" if suspended else "tenant resumed", tenant)
    return tenant
