"""API keys."""

import secrets
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sqlalchemy import Select, select

from engine.core.database import Database, Tx
from engine.core.models.tenants import Tenant
from engine.core.paging import Page, Window, bad_cursor, keyset, page_of
from engine.core.periods import utcnow
from engine.core.queries import among
from engine.errors import Invalid, NotFound
from engine.tenants.tenants import clean_name
from portal.accounts.models import ApiKey
from portal.accounts.tokens import digest, new_secret

SCOPES = ("ingest", "read", "manage")
REMEMBER_SECONDS = 3.0
_MAX_REMEMBERED = 50_000


@dataclass(frozen=True, slots=True)
class Key:
    """A live key. `tenant` is the id of the one tenant that it may see, if it is tied to one."""

    id: str
    name: str
    scopes: frozenset[str]
    tenant: str | None


def create(
    tx: Tx,
    name: str,
    scopes: Iterable[str],
    tenant: Tenant | None,
    *,
    by_customer: bool = False,
    created_by: str | None = None,
) -> str:
    """Returns the key itself, which is not stored. Its start is the id that lists show."""
    wanted = sorted(set(scopes))
    if not wanted or not set(wanted) <= set(SCOPES):
        raise Invalid(f"choose at least one scope of {', '.join(SCOPES)}", "scope")
    secret = new_secret(f"tl_{secrets.token_hex(6)}_")
    tx.add(
        ApiKey(
            id=id_of(secret),
            digest=digest(secret),
            name=clean_name(name),
            scopes=wanted,
            tenant_key=tenant.key if tenant else None,
            by_customer=by_customer,
            created_by=created_by,
        )
    )
    return secret


def id_of(secret: str) -> str:
    return secret[:15]


def _live(customer: Tenant | None) -> Select[ApiKey]:
    """Every live key or, for a customer, those that its own people made."""
    found = select(ApiKey).where(ApiKey.revoked_at.is_(None))
    return found.where(ApiKey.tenant_key == customer.key, ApiKey.by_customer) if customer else found


def live(tx: Tx, customer: Tenant | None = None) -> Sequence[ApiKey]:
    return tx.scalars(_live(customer).order_by(ApiKey.created_at)).all()


def made_by(tx: Tx, maker: str, customer: Tenant | None) -> Sequence[ApiKey]:
    return tx.scalars(_live(customer).where(ApiKey.created_by == maker)).all()


def page(tx: Tx, window: Window, customer: Tenant | None = None) -> Page[ApiKey]:
    edge = tx.get(ApiKey, window.cursor) if window.cursor else None
    if window.cursor and edge is None:
        raise bad_cursor()
    listed = keyset(
        _live(customer),
        window,
        (ApiKey.created_at, ApiKey.id),
        (edge.created_at, edge.id) if edge else None,
    )
    return page_of(list(tx.scalars(listed)), window, lambda key: key.id)


def revoke(tx: Tx, key_id: str, *, only_customers: bool = False) -> ApiKey:
    """Row security limits a tenant's transaction to its own keys."""
    key = tx.get(ApiKey, key_id, with_for_update=True)
    if key is None or (only_customers and not key.by_customer):
        raise NotFound("there is no such key")
    key.revoked_at = key.revoked_at or utcnow()
    return key


def read_live(tx: Tx, secrets_given: Iterable[str]) -> dict[str, Key]:
    """Those of the secrets that are live keys, found with one query."""
    by_digest = {digest(secret): secret for secret in secrets_given}
    found = tx.execute(
        _live(None)
        .add_columns(Tenant.id)
        .outerjoin(Tenant, Tenant.key == ApiKey.tenant_key)
        .where(among(ApiKey.digest, by_digest))
    )
    return {
        by_digest[key.digest]: Key(
            key.id,
            key.name,
            frozenset([*key.scopes, *(["read"] if "manage" in key.scopes else [])]),
            tenant_id,
        )
        for key, tenant_id in found
        # A key whose tenant is missing must not pass for one that sees every tenant.
        if (key.tenant_key is None) == (tenant_id is None)
    }


class KeyCache:
    """Keys are remembered briefly, which is why a revocation takes up to five seconds."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._known: dict[str, tuple[float, Key]] = {}

    def remembered(self, secret: str) -> Key | None:
        until, key = self._known.get(secret, (0.0, None))
        return key if time.monotonic() < until else None

    def look_up(self, secret: str) -> Key | None:
        return self.remembered(secret) or self.read([secret]).get(secret)

    def read(self, secrets_given: Iterable[str]) -> dict[str, Key]:
        if not (plausible := [secret for secret in secrets_given if secret.startswith("tl_")]):
            return {}
        until = time.monotonic() + REMEMBER_SECONDS
        with self._database.transaction(staff=True, read_only=True) as tx:
            found = read_live(tx, plausible)
        if len(self._known) >= _MAX_REMEMBERED:
            self._known = {}
        self._known.update((secret, (until, key)) for secret, key in found.items())
        return found
