"""Each tenant's latest refusals and conflicts, kept so that support can say why."""

from datetime import datetime

from engine.core import sharding
from engine.core.database import Tx
from engine.core.plain_sql import Row, as_json, columns
from engine.metering.wallet_lock import LockedWallet
from engine.money import Currency, Nanos
from engine.outcomes import Refused

KEPT_PER_TENANT = 500


class _RefusalRow(Row, gc=False):
    table = "refusals"
    tenant: int
    slot: int
    n: int
    refused_at: datetime
    event_id: str
    request: str
    code: str
    detail: str


_WRITE = f"""
    INSERT INTO refusals ({columns(_RefusalRow)})
    SELECT {columns(_RefusalRow)} FROM json_populate_recordset(NULL::refusals, %s::json)
    ON CONFLICT (tenant, slot) DO UPDATE SET
        n = excluded.n, refused_at = excluded.refused_at, event_id = excluded.event_id,
        request = excluded.request, code = excluded.code, detail = excluded.detail"""
_COUNT = f"""
    UPDATE wallets SET refusals = n FROM json_to_recordset(%(counts)s::json) AS c (t int, n bigint)
    WHERE tenant = {sharding.of("t")}"""


def short(
    currency: Currency, required: Nanos, available: Nanos, *, unpaid: bool | None = None
) -> Refused:
    """`unpaid` is None for a hold. For a turn, it says whether the turn is kept."""
    say = currency.say
    detail = f"{say(required)} is needed and {say(available)} is available"
    if unpaid is None:
        detail = f"the call needs up to {say(required)}; {say(available)} is available"
    if unpaid:
        detail += "; the turn is kept and will be collected after a top-up"
    return Refused("insufficient_balance", detail, None, required, available, bool(unpaid))


class Refusals:
    """The refusals of one transaction, which holds the wallets' locks."""

    def __init__(self, tx: Tx, now: datetime) -> None:
        self._tx, self._now = tx, now
        self._slots: dict[tuple[int, int], _RefusalRow] = {}
        self._wallets: dict[int, LockedWallet] = {}

    def note(self, wallet: LockedWallet, event_id: str, request: str, refused: Refused) -> Refused:
        wallet.refusals += 1
        key = wallet.key, wallet.refusals % KEPT_PER_TENANT
        self._slots[key] = _RefusalRow(
            *key, wallet.refusals, self._now, event_id, request, refused.code, refused.detail
        )
        self._wallets[wallet.key] = wallet
        return refused

    def save(self) -> None:
        if not self._slots:
            return
        self._tx.plain.queue(_WRITE, [as_json(list(self._slots.values()))])
        counts = [{"t": key, "n": wallet.refusals} for key, wallet in self._wallets.items()]
        self._tx.plain.queue(_COUNT, {"counts": as_json(counts)})
