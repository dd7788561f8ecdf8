"""How far a new deployment has come towards its first billed turn."""

from dataclasses import dataclass

from sqlalchemy import exists, select

from engine.core.database import Tx
from engine.core.models.tenants import Tenant, Wallet
from portal.accounts.models import ApiKey, User


def has_operator(tx: Tx) -> bool:
    return bool(tx.scalar(select(exists().where(User.staff_role == "operator"))))


@dataclass(frozen=True, slots=True)
class Progress:
    """`tenant` is one that can be billed if `funded`, and otherwise the first."""

    tenant: Tenant | None
    funded: bool
    has_key: bool
    has_operator: bool


def progress(tx: Tx) -> Progress:
    funded = Wallet.postpaid | (Wallet.balance > 0)
    first = select(Tenant, funded).where(Wallet.tenant_key == Tenant.key)
    found = tx.execute(first.order_by(funded.desc(), Tenant.created_at).limit(1)).first()
    scopes = tx.scalars(select(ApiKey.scopes).where(ApiKey.revoked_at.is_(None)))
    has_key = any("ingest" in each for each in scopes)
    tenant, can_pay = found or (None, False)
    return Progress(tenant, can_pay, has_key, has_operator(tx))
