"""Tenants: the operator's customers."""

import re
import secrets
from collections.abc import Iterable
from datetime import datetime
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from engine.db import Model, Tx
from engine.errors import Conflict, Invalid, NotFound
from engine.money import Nanos

ID_PATTERN = r"^(?!\.{1,2}$)[A-Za-z0-9_.-]{1,255}$(?!\n)"
_ID = re.compile(ID_PATTERN)
_NOT_IN_ADDRESS = r"\s\x00-\x1f\x7f@<>(),;:\\\"\[\]"
_EMAIL = re.compile(rf"[^{_NOT_IN_ADDRESS}]{{1,64}}@[^{_NOT_IN_ADDRESS}]{{1,189}}")


class Tenant(Model):
    """`id` is the operator's name for the tenant; `tenant` is the key in every other table."""

    table = "tenants"
    tenant: int
    id: str
    name: str
    timezone: str
    email: str | None
    low_balance: Nanos | None
    created_at: datetime

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.timezone)


class Directory:
    """Remembers tenants for the debit, which reads only what never changes: key, id and zone."""

    def __init__(self) -> None:
        self._known: dict[str, Tenant] = {}

    def look_up(self, tx: Tx, ids: Iterable[str]) -> dict[str, Tenant]:
        wanted = set(ids)
        if missing := [name for name in wanted if name not in self._known]:
            for tenant in tx.select(Tenant, "WHERE id = ANY(%s)", [missing]):
                self._known[tenant.id] = tenant
        return {name: self._known[name] for name in wanted if name in self._known}


def no_such_tenant() -> NotFound:
    return NotFound("there is no such tenant", "tenant")


def get(tx: Tx, tenant_id: str) -> Tenant:
    found = tx.find(Tenant, "WHERE id = %s", [tenant_id]) if _ID.match(tenant_id) else None
    if found is None:
        raise no_such_tenant()
    return found


def by_key(tx: Tx, key: int) -> Tenant:
    [tenant] = tx.select(Tenant, "WHERE tenant = %s", [key])
    return tenant


def clean_email(text: str, field: str = "email") -> str:
    address = text.strip().lower()
    if not _EMAIL.fullmatch(address):
        raise Invalid(f"{field} must be one address, such as name@example.com", field)
    return address


def clean_name(text: str, field: str = "name") -> str:
    name = " ".join(text.split())
    if not 1 <= len(name) <= 255 or re.search(r"[\x00-\x1f\x7f-\x9f]", name):
        raise Invalid(f"{field} must be 1 to 255 characters, with no control characters", field)
    return name


@cache
def _zones() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones() - {"localtime", "Factory"}}


def create(
    tx: Tx,
    tenant_id: str,
    name: str,
    *,
    postpaid: bool = False,
    timezone: str = "UTC",
    email: str | None = None,
) -> tuple[Tenant, bool]:
    """The tenant, and whether it is new. Repeating a request is harmless; changing one is not."""
    if not _ID.match(tenant_id):
        raise Invalid("id must be 1 to 255 letters, digits or the signs _ - .", "id")
    zone = _zones().get(timezone.strip().lower().replace(" ", "_"))
    if zone is None:
        raise Invalid("timezone must be an IANA name such as Europe/Paris", "timezone")
    name, email = clean_name(name), clean_email(email) if email is not None else None

    # Keys are random because they show in ids, which must not reveal how many tenants exist.
    while (tenant := tx.find(Tenant, "WHERE id = %s", [tenant_id])) is None:
        key = 1 + secrets.randbelow(2**31 - 1)
        if tx.run(
            """INSERT INTO tenants (tenant, id, name, timezone, email)
               VALUES (%s, %s, %s, %s, %s) ON CONFLICT DO NOTHING""",
            [key, tenant_id, name, zone, email],
        ):
            tx.run("INSERT INTO wallets (tenant, postpaid) VALUES (%s, %s)", [key, postpaid])
            tx.run("INSERT INTO rollup_marks (tenant) VALUES (%s)", [key])
            return by_key(tx, key), True

    is_postpaid = tx.value("SELECT postpaid FROM wallets WHERE tenant = %s", [tenant.tenant])
    for field, same in [
        ("name", tenant.name == name),
        ("billing", is_postpaid == postpaid),
        ("timezone", tenant.timezone == zone),
        ("email", tenant.email == email),
    ]:
        if not same:
            raise Conflict(f"tenant {tenant_id} exists with another {field}", field)
    return tenant, False


def rename(tx: Tx, tenant: Tenant, name: str) -> None:
    tx.run("UPDATE tenants SET name = %s WHERE tenant = %s", [clean_name(name), tenant.tenant])


def set_email(tx: Tx, tenant: Tenant, email: str | None) -> None:
    address = clean_email(email) if email and email.strip() else None
    tx.run("UPDATE tenants SET email = %s WHERE tenant = %s", [address, tenant.tenant])


def set_low_balance(tx: Tx, tenant: Tenant, threshold: Nanos | None) -> None:
    tx.run("UPDATE tenants SET low_balance = %s WHERE tenant = %s", [threshold, tenant.tenant])


def set_suspended(tx: Tx, tenant: Tenant, suspended: bool) -> None:
    tx.run("UPDATE wallets SET suspended = %s WHERE tenant = %s", [suspended, tenant.tenant])


def set_postpaid(tx: Tx, tenant: Tenant, postpaid: bool) -> None:
    """Move between modes. Rows keep the mode that they were recorded under."""
    key = [tenant.tenant]
    wallet = tx.row("SELECT balance, postpaid FROM wallets WHERE tenant = %s FOR UPDATE", key)
    if wallet.postpaid == postpaid:
        return
    if wallet.balance < 0 or tx.value("SELECT 1 FROM unpaid_turns WHERE tenant = %s LIMIT 1", key):
        raise Conflict("the tenant owes money on its wallet and must top up first", "billing")
    tx.run("UPDATE wallets SET postpaid = %s WHERE tenant = %s", [postpaid, *key])
