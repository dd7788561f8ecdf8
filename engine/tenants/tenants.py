"""Tenants: the operator's customers."""

import re
import secrets
from collections.abc import Iterable
from functools import cache
from zoneinfo import available_timezones

from sqlalchemy import bindparam, exists, func, select, update
from sqlalchemy.dialects.postgresql import insert

from engine.core.database import Tx
from engine.core.models.guard import UnpaidTurn
from engine.core.models.rollups import RollupMark
from engine.core.models.tenants import Tenant, Wallet
from engine.core.queries import among
from engine.errors import Conflict, Invalid, NotFound
from engine.money import Nanos
from engine.tenants import wallets

ID_PATTERN = r"^(?!\.{1,2}$)[A-Za-z0-9_.-]{1,255}$(?!\n)"
_ID = re.compile(ID_PATTERN)
_NOT_IN_ADDRESS = r"\s\x00-\x1f\x7f@<>(),;:\\\"\[\]"
_EMAIL = re.compile(rf"[^{_NOT_IN_ADDRESS}]{{1,64}}@[^{_NOT_IN_ADDRESS}]{{1,189}}")
# Most requests ask this, and building it takes as long as running it.
_NAMED = select(Tenant).where(Tenant.id == bindparam("id"))


def no_such_tenant() -> NotFound:
    return NotFound("there is no such tenant", "tenant")


def find(tx: Tx, tenant_id: str) -> Tenant | None:
    return tx.scalar(_NAMED, {"id": tenant_id}) if _ID.match(tenant_id) else None


def get(tx: Tx, tenant_id: str) -> Tenant:
    if (found := find(tx, tenant_id)) is None:
        raise no_such_tenant()
    return found


def by_key(tx: Tx, key: int) -> Tenant:
    return tx.get_one(Tenant, key)


def by_keys(tx: Tx, keys: Iterable[int]) -> dict[int, Tenant]:
    """In order of name."""
    wanted = among(Tenant.key, keys)
    return {t.key: t for t in tx.scalars(select(Tenant).where(wanted).order_by(Tenant.name))}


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
    while (tenant := find(tx, tenant_id)) is None:
        key = 1 + secrets.randbelow(2**31 - 1)
        new = insert(Tenant).values(key=key, id=tenant_id, name=name, timezone=zone, email=email)
        if tenant := tx.scalar(new.on_conflict_do_nothing().returning(Tenant)):
            tx.add_all([Wallet(tenant_key=key, postpaid=postpaid), RollupMark(tenant_key=key)])
            return tenant, True

    is_postpaid = tx.get_one(Wallet, tenant.key).postpaid
    for field, same in [
        ("name", tenant.name == name),
        ("billing", is_postpaid == postpaid),
        ("timezone", tenant.timezone == zone),
        ("email", tenant.email == email),
    ]:
        if not same:
            raise Conflict(f"tenant {tenant_id} exists with another {field}", field)
    return tenant, False


def _change(tx: Tx, tenant: Tenant, **values: object) -> None:
    tx.execute(update(Tenant).where(Tenant.key == tenant.key).values(**values))


def rename(tx: Tx, tenant: Tenant, name: str) -> None:
    _change(tx, tenant, name=clean_name(name))


def set_email(tx: Tx, tenant: Tenant, email: str | None) -> None:
    _change(tx, tenant, email=clean_email(email) if email and email.strip() else None)


def set_low_balance(tx: Tx, tenant: Tenant, threshold: Nanos | None) -> None:
    _change(tx, tenant, low_balance=threshold)


def set_suspended(tx: Tx, tenant: Tenant, suspended: bool) -> None:
    wallets.lock(tx, tenant.key).suspended = suspended


def set_postpaid(tx: Tx, tenant: Tenant, postpaid: bool) -> None:
    """Move between modes. Rows keep the mode that they were recorded under."""
    wallet = wallets.lock(tx, tenant.key)
    if wallet.postpaid == postpaid:
        return
    if wallet.balance < 0 or tx.scalar(select(exists().where(UnpaidTurn.tenant_key == tenant.key))):
        raise Conflict("the tenant owes money on its wallet and must top up first", "billing")
    wallet.postpaid, wallet.postpaid_since = postpaid, func.now() if postpaid else None
