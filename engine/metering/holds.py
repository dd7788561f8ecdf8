"""What locked wallets have already promised: holds, and turns that await payment."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct

from engine.core.database import Tx
from engine.core.plain_sql import M, Model, as_array, as_json, columns
from engine.metering.charges import HeldFor
from engine.metering.locking import LockedWallet
from engine.metering.requests import Report
from engine.money import Nanos

Key = tuple[int, str]


class Hold(Model, gc=False):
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


class KeptReport(Struct):
    """An unpaid turn's first report, with the terms of the hold that it had."""

    report: Report
    hold: HeldFor
    # Release 0.1.0 wrote no version.
    version: int = 1


class UnpaidTurn(Model):
    table = "unpaid_turns"
    tenant: int
    event_id: str
    charge: Nanos
    place: int
    reported_at: datetime
    report: str

    def kept(self) -> KeptReport:
        kept = msgspec.json.decode(self.report, type=KeptReport)
        kept.hold.literal_names = kept.version == 1
        return kept


def by_event_id(table: str, select: str) -> str:
    """SQL for the rows of `table` that match `key_params`, each found by its key."""
    return f"""
        json_to_recordset(%(keys)s::json) AS k (t int, e text), LATERAL (
            SELECT {select} FROM {table}
            WHERE tenant = coalesce(%(route)s::int, k.t) AND event_id = k.e LIMIT 1)"""


class _Key(Struct, gc=False):
    t: int
    e: str


def key_params(tx: Tx, keys: Iterable[Key]) -> dict[str, object]:
    listed = [_Key(*key) for key in keys]
    return {"keys": as_json(listed), "route": tx.plain.route(listed[0].t)}


# A second statement, because the one that waited for the lock saw the holds from before it.
_TOTALS = """
    SELECT * FROM (
        SELECT t,
            (SELECT sum(amount) FROM holds
             WHERE tenant = coalesce(%(route)s::int, t) AND expires_at > %(now)s) AS held,
            (SELECT true FROM holds
             WHERE tenant = coalesce(%(route)s::int, t) AND expires_at <= %(now)s LIMIT 1) AS expired,
            (SELECT true FROM unpaid_turns
             WHERE tenant = coalesce(%(route)s::int, t) LIMIT 1) AS unpaid
        FROM unnest(%(tenants)s::int[]) t OFFSET 0) promised
    WHERE held > 0 OR expired OR unpaid"""
_HOLDS = f"SELECT h.* FROM {by_event_id('holds', columns(Hold))} h"
_UNPAID = f"SELECT u.* FROM {by_event_id('unpaid_turns', columns(UnpaidTurn))} u"


class Commitments:
    """Read after the lock, changed in memory as items are decided, and written back by `save`."""

    def __init__(
        self, tx: Tx, wallets: Iterable[LockedWallet], keys: set[Key], now: datetime
    ) -> None:
        self._tx, self._now = tx, now
        by_key = {wallet.tenant: wallet for wallet in wallets}
        self.owing: set[int] = set()
        holding = set()
        params = {"tenants": as_array(by_key), "route": tx.plain.route(min(by_key)), "now": now}
        for tenant, held, _, unpaid in tx.plain.tuples(_TOTALS, params, hot=True):
            by_key[tenant].held = held or 0
            holding.add(tenant)
            if unpaid:
                self.owing.add(tenant)
        self.holds = {(r[0], r[1]): Hold(*r) for r in self._read(_HOLDS, keys, holding)}
        self.unpaid = {(r[0], r[1]): UnpaidTurn(*r) for r in self._read(_UNPAID, keys, self.owing)}
        self._stored_holds, self._stored_unpaid = dict(self.holds), dict(self.unpaid)

    def _read(self, sql: str, keys: set[Key], tenants: set[int]) -> list[Any]:
        wanted = [key for key in keys if key[0] in tenants] if tenants else []
        return self._tx.plain.tuples(sql, key_params(self._tx, wanted), hot=True) if wanted else []

    def live(self, key: Key) -> Hold | None:
        hold = self.holds.get(key)
        return hold if hold is not None and hold.expires_at > self._now else None

    def place(self, wallet: LockedWallet, hold: Hold) -> None:
        self.holds[hold.tenant, hold.event_id] = hold
        wallet.held += hold.amount

    def release(self, wallet: LockedWallet, key: Key) -> bool:
        if live := self.live(key):
            wallet.held -= live.amount
        return self.holds.pop(key, None) is not None

    def keep_unpaid(self, wallet: LockedWallet, key: Key, charge: Nanos, report: Report) -> None:
        """The provider has been paid, so the report outlives its hold."""
        kept = as_json(KeptReport(report, self.holds[key].terms(), version=2))
        # The wallet's count of refusals rises with this one, so it orders unpaid turns.
        self.unpaid[key] = UnpaidTurn(*key, charge, wallet.refusals, self._now, kept)
        self.release(wallet, key)

    def save(self) -> None:
        self._write(Hold, self._stored_holds, self.holds)
        self._write(UnpaidTurn, self._stored_unpaid, self.unpaid)

    def _write(self, model: type[M], before: Mapping[Key, M], after: Mapping[Key, M]) -> None:
        table, names = model.table, columns(model)
        if gone := [key for key, row in before.items() if after.get(key) is not row]:
            self._tx.plain.run(
                f"""DELETE FROM {table} WHERE tenant = coalesce(%(route)s::int, tenant)
                    AND ctid = ANY (ARRAY(SELECT ctid FROM {by_event_id(table, "ctid")} found))""",
                key_params(self._tx, gone),
                hot=True,
            )
        if new := [row for key, row in after.items() if before.get(key) is not row]:
            # Without ON CONFLICT, Citus would use COPY, which row security forbids.
            inserted = self._tx.plain.run(
                f"""INSERT INTO {table} ({names})
                    SELECT {names} FROM json_populate_recordset(NULL::{table}, %s::json)
                    ON CONFLICT DO NOTHING""",
                [as_json(new)],
                hot=True,
            )
            if inserted != len(new):
                raise RuntimeError(f"{table} changed while its wallets were locked")
