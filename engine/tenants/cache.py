"""What the debit needs to know of a tenant. None of it ever changes, so each process keeps it."""

from collections.abc import Iterable
from typing import NamedTuple
from zoneinfo import ZoneInfo

from sqlalchemy import select

from engine.core.database import Tx
from engine.core.models.tenants import Tenant


class KnownTenant(NamedTuple):
    key: int
    id: str
    zone: ZoneInfo


class TenantCache:
    def __init__(self) -> None:
        self._known: dict[str, KnownTenant] = {}

    def look_up(self, tx: Tx, ids: Iterable[str]) -> dict[str, KnownTenant]:
        wanted = set(ids)
        if missing := [name for name in wanted if name not in self._known]:
            found = select(Tenant.key, Tenant.id, Tenant.timezone).where(Tenant.id.in_(missing))
            for key, name, timezone in tx.execute(found):
                self._known[name] = KnownTenant(key, name, ZoneInfo(timezone))
        return {name: self._known[name] for name in wanted if name in self._known}
