"""Each tenant's latest refusals and conflicts, kept so that support can say why."""

from datetime import datetime

from engine.core.database import Tx
from engine.core.plain_sql import Model, as_json, columns
from engine.metering.locking import LockedWallet
from engine.money import Currency, Nanos
from engine.outcomes import Refused

KEPT_PER_TENANT = 500


class Refusal(Model, gc=False):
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
    INSERT INTO refusals ({columns(Refusal)})
    SELECT {columns(Refusal)} FROM json_populate_recordset(NULL::refusals, %s::json)
    ON CONFLICT (tenant, slot) DO UPDATE SET
        n = excluded.n, refused_at = excluded.refused_at, event_id = excluded.event_id,
        request = excluded.request, code = excluded.code, detail = excluded.detail"""


class Refusals:
    """The refusals of one transaction, which holds the wallets' locks."""

    def __init__(self, tx: Tx, currency: Currency, now: datetime) -> None:
        self._tx, self._currency, self._now = tx, currency, now
        self._slots: dict[tuple[int, int], Refusal] = {}
        self._wallets: dict[int, LockedWallet] = {}

    def short(self, required: Nanos, available: Nanos, *, unpaid: bool | None = None) -> Refused:
        """`unpaid` is None for a hold. For a turn, it says whether the turn is kept."""
        say = self._currency.say
        detail = f"{say(required)} is needed and {say(available)} is available"
        if unpaid is None:
            detail = f"the call needs up to {say(required)}; {say(available)} is available"
        if unpaid:
            detail += "; the turn is kept and will be collected after a top-up"
        return Refused("insufficient_balance", detail, None, required, available, bool(unpaid))

    def note(self, wallet: LockedWallet, event_id: str, request: str, refused: Refused) -> Refused:
        wallet.refusals += 1
        key = wallet.tenant, wallet.refusals % KEPT_PER_TENANT
        self._slots[key] = Refusal(
            *key, wallet.refusals, self._now, event_id, request, refused.code, refused.detail
        )
        self._wallets[wallet.tenant] = wallet
        return refused

    def save(self) -> None:
        if not self._slots:
            return
        self._tx.plain.run(_WRITE, [as_json(list(self._slots.values()))], hot=True)
        for tenant, wallet in self._wallets.items():
            self._tx.plain.run(
                "UPDATE wallets SET refusals = %s::bigint WHERE tenant = %s::int",
                [wallet.refusals, tenant],
                hot=True,
            )
