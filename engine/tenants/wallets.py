"""A tenant's wallet: its lock, and what it has to spend."""

from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import bindparam, func, select

from engine.core.database import Tx
from engine.core.models.corrections import Correction
from engine.core.models.guard import Hold, UnpaidTurn
from engine.core.models.invoices import Invoice
from engine.core.models.tenants import Wallet
from engine.core.queries import Prepared
from engine.money import Nanos

_INVOICED = select(func.coalesce(func.sum(Invoice.total), 0)).where(
    Invoice.tenant_key == Wallet.tenant_key
)
_GIVEN_BACK = select(func.coalesce(func.sum(Correction.amount), 0)).where(
    Correction.tenant_key == Wallet.tenant_key, Correction.postpaid
)
# For a query of wallets: what the next invoices will total, net of corrections.
UNBILLED = Wallet.accrued - _GIVEN_BACK.scalar_subquery() - _INVOICED.scalar_subquery()


def lock(tx: Tx, tenant_key: int) -> Wallet:
    """Until the transaction ends, nothing else debits, credits or holds this wallet."""
    return lock_all(tx, [tenant_key], skip_busy=False)[tenant_key]


def lock_all(tx: Tx, tenant_keys: list[int], *, skip_busy: bool) -> dict[int, Wallet]:
    theirs = select(Wallet).where(Wallet.tenant_key.in_(tenant_keys))
    return {w.tenant_key: w for w in tx.scalars(theirs.with_for_update(skip_locked=skip_busy))}


@dataclass(frozen=True, slots=True)
class Standing:
    """A wallet as a reader sees it."""

    postpaid: bool
    suspended: bool
    balance: Nanos
    held: Nanos
    unpaid: Nanos
    unbilled: Nanos
    last_id: int
    rate_card: str

    @property
    def available(self) -> Nanos:
        return self.balance - self.held if not self.postpaid else self.balance


_HELD = select(func.coalesce(func.sum(Hold.amount), 0)).where(
    Hold.tenant_key == bindparam("key"), Hold.expires_at > bindparam("now")
)
_UNPAID = select(func.coalesce(func.sum(UnpaidTurn.charge), 0)).where(
    UnpaidTurn.tenant_key == bindparam("key")
)
_STANDING = Prepared(
    select(
        Wallet.postpaid,
        Wallet.suspended,
        Wallet.balance,
        _HELD.scalar_subquery(),
        _UNPAID.scalar_subquery(),
        UNBILLED,
        Wallet.last_id,
        Wallet.rate_card,
    ).where(Wallet.tenant_key == bindparam("key"))
)


def standing(tx: Tx, tenant_key: int, now: datetime) -> Standing:
    [row] = _STANDING.run(tx, key=tenant_key, now=now)
    return Standing(*row)
