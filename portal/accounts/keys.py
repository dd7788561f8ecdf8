"""API keys."""

import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from engine.core.database import Database, Tx
from engine.core.models.tenants import Tenant
from engine.core.plain_sql import Model
from engine.errors import Invalid, NotFound
from engine.tenants.tenants import clean_name
from portal.accounts.tokens import digest, new_secret

SCOPES = ("ingest", "read", "manage")
REMEMBER_SECONDS = 3.0
_MAX_REMEMBERED = 50_000


class StoredKey(Model):
    table = "api_keys"
    id: str
    name: str
    scopes: list[str]
    tenant: int | None
    by_customer: bool
    created_at: datetime
    revoked_at: datetime | None


@dataclass(frozen=True, slots=True)
class Key:
    """A live key. `tenant` is the id of the one tenant that it may see, if it is tied to one."""

    id: str
    name: str
    scopes: frozenset[str]
    tenant: str | None


def create(
    tx: Tx, name: str, scopes: Iterable[str], tenant: Tenant | None, *, by_customer: bool = False
) -> str:
    """Returns the key itself, which is not stored. Its start is the id that lists show."""
    wanted = sorted(set(scopes))
    if not wanted or not set(wanted) <= set(SCOPES):
        raise Invalid(f"choose at least one scope of {', '.join(SCOPES)}", "scope")
    key_id = f"tl_{secrets.token_hex(6)}"
    secret = new_secret(f"{key_id}_")
    tx.plain.run(
        """INSERT INTO api_keys (id, digest, name, scopes, tenant, by_customer)
           VALUES (%s, %s, %s, %s, %s, %s)""",
        [key_id, digest(secret), clean_name(name), wanted, tenant and tenant.key, by_customer],
    )
    return secret


def id_of(secret: str) -> str:
    return secret[:15]


def revoke(tx: Tx, key_id: str, *, only_customers: bool = False) -> None:
    """Row security limits a tenant's transaction to its own keys."""
    if not tx.plain.run(
        """UPDATE api_keys SET revoked_at = coalesce(revoked_at, now())
           WHERE id = %s AND (by_customer OR NOT %s)""",
        [key_id, only_customers],
    ):
        raise NotFound("there is no such key")


class KeyCache:
    """Keys are remembered briefly, which is why a revocation takes up to five seconds."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._known: dict[str, tuple[float, Key]] = {}

    def remembered(self, secret: str) -> Key | None:
        until, key = self._known.get(secret, (0.0, None))
        return key if time.monotonic() < until else None

    def look_up(self, secret: str) -> Key | None:
        if (key := self.remembered(secret)) or not secret.startswith("tl_"):
            return key
        until = time.monotonic() + REMEMBER_SECONDS
        with self._database.transaction(staff=True, read_only=True) as tx:
            row = tx.plain.row(
                """SELECT k.id, k.name, scopes, tenant,
                          (SELECT id FROM tenants t WHERE t.tenant = k.tenant) AS tenant_id
                   FROM api_keys k WHERE digest = %s AND revoked_at IS NULL""",
                [digest(secret)],
            )
        if row is None or (row.tenant is None) != (row.tenant_id is None):
            return None
        if len(self._known) >= _MAX_REMEMBERED:
            self._known = {}
        scopes = frozenset([*row.scopes, *(["read"] if "manage" in row.scopes else [])])
        key = Key(row.id, row.name, scopes, row.tenant_id)
        self._known[secret] = until, key
        return key
