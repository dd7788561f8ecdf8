"""Making and revoking API keys."""

from collections.abc import Sequence

from engine.core.models.tenants import Tenant
from engine.tenants import tenants
from portal.accounts import keys
from portal.accounts.models import ApiKey
from portal.actions.actor import Actor


def create(
    actor: Actor,
    name: str,
    scopes: Sequence[str],
    tenant_id: str | None,
    *,
    by_customer: bool = False,
) -> str:
    """Returns the key itself, which cannot be shown again."""
    with actor.within(None) as tx:
        tenant = None if tenant_id is None else tenants.get(tx, tenant_id)
        secret = keys.create(
            tx, name, scopes, tenant, by_customer=by_customer, created_by=actor.name
        )
        detail = f"{name.strip()} ({keys.id_of(secret)}), which can {' and '.join(scopes)}"
        actor.record(tx, "key created", tenant, detail)
    return secret


def revoke(actor: Actor, key_id: str, customer: Tenant | None = None) -> ApiKey:
    """A customer can revoke only the keys that its own people made."""
    with actor.within(customer) as tx:
        key = keys.revoke(tx, key_id, only_customers=customer is not None)
        tenant = None if key.tenant_key is None else tenants.by_key(tx, key.tenant_key)
        actor.record(tx, "key revoked", tenant, f"{key.name} ({key.id})")
    return key
