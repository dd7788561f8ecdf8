"""Who is acting, for the audit log."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

from engine.core.database import Tx
from engine.core.models.tenants import Tenant
from portal.accounts import audit_log
from portal.runtime import Runtime


@dataclass(frozen=True, slots=True)
class Actor:
    """A person, an API key or the command line, whose right to act has already been checked."""

    runtime: Runtime
    name: str
    address: str | None = None

    def within(self, tenant: Tenant | None) -> AbstractContextManager[Tx]:
        """A transaction that sees one tenant's rows or, without a tenant, everyone's."""
        if tenant is None:
            return self.runtime.portal.transaction(staff=True)
        return self.runtime.portal.transaction(tenant=tenant.key)

    def record(self, tx: Tx, action: str, tenant: Tenant | None = None, detail: str = "") -> None:
        """`detail` says in words what changed, from what to what."""
        key = tenant.key if tenant else None
        audit_log.record(tx, self.name, action, key, detail, self.address)

    def record_changes(
        self,
        tx: Tx,
        action: str,
        tenant: Tenant | None,
        before: Mapping[str, str],
        after: Mapping[str, str],
    ) -> None:
        """Record each named value that differs, or nothing if none does."""
        changes = [f"{k} from {before[k]} to {v}" for k, v in after.items() if before[k] != v]
        if changes:
            self.record(tx, action, tenant, "; ".join(changes))
