"""What locked wallets have already promised: holds, and turns that await payment."""

from collections.abc import Iterable
from datetime import datetime

from engine.core import sharding
from engine.core.database import Tx
from engine.core.plain_sql import Row, as_json, columns
from engine.metering import unpaid
from engine.metering.charges import HeldFor
from engine.metering.keys import KEYS, Key, by_tenant
from engine.metering.unpaid import KeptTurn
from engine.metering.wallet_lock import LockedWallet
from engine.money import Nanos


class HoldRow(Row, gc=False):
    table = "holds"
    tenant: int
    event_id: str
    amount: Nanos
    placed_at: datetime
    expires_at: datetime
    provider: str
    model: str
    tier: str
    max_input_tokens: int
    max_output_tokens: int
    end_user: str | None
    attempt: str | None

    def terms(self) -> HeldFor:
        return HeldFor(
            self.amount, self.provider, self.model, self.tier, self.max_input_tokens, self.end_user
        )


_THEIRS = f"tenant = {sharding.of('k.t')}"
# A statement of its own, because the one that waited for the lock saw the holds from before it.
# Each OFFSET 0 has its subquery worked out once for a tenant, and found by its own index.
_READ = f"""
    SELECT k.t, k.held, k.owing, {columns(HoldRow, "h")} FROM (
        SELECT t, ids,
            (SELECT sum(amount)::bigint FROM holds WHERE {_THEIRS} AND expires_at > %(now)s) AS held,
            (SELECT true FROM unpaid_turns WHERE {_THEIRS} LIMIT 1) AS owing
        FROM {KEYS} OFFSET 0) k
    LEFT JOIN LATERAL (
        SELECT * FROM holds WHERE {_THEIRS} AND event_id = ANY (k.ids) OFFSET 0) h ON true
    WHERE k.held > 0 OR k.owing OR h.amount > 0"""
_DELETE = f"""
    DELETE FROM holds WHERE tenant = {sharding.of("tenant")} AND ctid = ANY (ARRAY(
        SELECT h.ctid FROM {KEYS}, LATERAL (
            SELECT ctid FROM holds WHERE {_THEIRS} AND event_id = ANY (k.ids) OFFSET 0) h))"""
# The wallet's lock rules out a conflict, so one is made to fail. The clause is there because a
# sharded table would otherwise be written with COPY, which row security forbids.
_INSERT = f"""
    INSERT INTO holds ({columns(HoldRow)})
    SELECT {columns(HoldRow)} FROM json_populate_recordset(NULL::holds, %s::json)
    ON CONFLICT (event_id, tenant) DO UPDATE SET amount = NULL"""


class Reservations:
    """Read after the lock, changed in memory as items are decided, and written back by `save`."""

    def __init__(self, tx: Tx, keys: Iterable[Key], now: datetime) -> None:
        self._tx, self._keys, self._now = tx, list(keys), now
        self._reading = tx.plain.queue(_READ, {"keys": by_tenant(self._keys), "now": now})
        self.holds: dict[Key, HoldRow] = {}
        self.unpaid: dict[Key, KeptTurn] = {}
        self.owing: set[int] = set()
        self._stored: dict[Key, HoldRow] = {}
        self._newly_unpaid: list[Key] = []

    def load(self, wallets: Iterable[LockedWallet]) -> None:
        by_key = {wallet.key: wallet for wallet in wallets}
        for tenant_key, held, owing, *hold in self._reading.rows:
            if wallet := by_key.get(tenant_key):
                wallet.held = held or 0
                if owing:
                    self.owing.add(tenant_key)
                if hold[0] is not None:
                    self.holds[tenant_key, hold[1]] = HoldRow(*hold)
        self._stored = dict(self.holds)
        if self.owing:
            self.unpaid = unpaid.look_up(self._tx, (k for k in self._keys if k[0] in self.owing))

    def live(self, key: Key) -> HoldRow | None:
        hold = self.holds.get(key)
        return hold if hold is not None and hold.expires_at > self._now else None

    def place(self, wallet: LockedWallet, hold: HoldRow) -> None:
        self.holds[hold.tenant, hold.event_id] = hold
        wallet.held += hold.amount

    def release(self, wallet: LockedWallet, key: Key) -> bool:
        if live := self.live(key):
            wallet.held -= live.amount
        return self.holds.pop(key, None) is not None

    def keep_unpaid(self, wallet: LockedWallet, key: Key, turn: KeptTurn) -> None:
        """The provider has been paid, so the turn outlives its hold."""
        if key not in self.unpaid:
            self.unpaid[key] = turn
            self._newly_unpaid.append(key)
        self.release(wallet, key)

    def save(self) -> None:
        """The rows of unpaid turns that were billed go by themselves, in `post_usage`."""
        plain, before, after = self._tx.plain, self._stored, self.holds
        if gone := [key for key, hold in before.items() if after.get(key) is not hold]:
            plain.queue(_DELETE, {"keys": by_tenant(gone)})
        if new := [hold for key, hold in after.items() if before.get(key) is not hold]:
            plain.queue(_INSERT, [as_json(new)])
        for key in self._newly_unpaid:
            if key in self.unpaid:
                unpaid.store(self._tx, key, self.unpaid[key])
