"""The first receipt of an id that was billed, and whether a later report agrees with it."""

from msgspec import Struct

from engine.core import ids, sharding
from engine.core.database import Tx
from engine.metering.keys import KEYS, Key, by_tenant
from engine.metering.requests import Report
from engine.outcomes import Duplicate, Receipt
from engine.usage.providers import canonical

_COLUMNS = """tenant, event_id, id, charge, estimated, provider, item, units,
              input, cache_read, cache_write, output"""
_LOOK_UP = f"""
    SELECT u.*, (SELECT balance_after FROM ledger_entries
                 WHERE tenant = {sharding.of("u.tenant")} AND id = u.id)
    FROM {KEYS}, LATERAL (
        SELECT {_COLUMNS} FROM usage_events
        WHERE tenant = {sharding.of("k.t")} AND event_id = ANY (k.ids) OFFSET 0) u"""


class FirstReport(Struct, gc=False):
    receipt: Receipt
    provider: str | None
    item: str
    units: int | None

    def duplicate(self, again: Report) -> Duplicate:
        """Times and tags are not compared, nor counts when either report is an estimate."""
        differs_in = None
        if again.item.lower() != self.item.lower() or (again.units is None) != (self.units is None):
            differs_in = "model" if again.units is None else "event_type"
        elif canonical(again.provider or "") != canonical(self.provider or ""):
            differs_in = "provider"
        elif again.units != self.units:
            differs_in = "units"
        elif again.counts and not self.receipt.estimated:
            differs_in = "usage" if again.counts.main != self.receipt.tokens else None
        return Duplicate(self.receipt, differs_in)


def look_up(tx: Tx, keys: set[Key]) -> dict[Key, FirstReport]:
    found = {}
    for row in tx.plain.tuples(_LOOK_UP, {"keys": by_tenant(keys)}, hot=True) if keys else ():
        tenant, event_id, number, charge, estimated, provider, item, units = row[:8]
        balance = row[12]
        receipt = Receipt(
            ids.public(ids.USAGE, tenant, number),
            None if balance is None else ids.public(ids.ENTRY, tenant, number),
            charge,
            balance,
            estimated,
            row[8:12] if units is None else None,
        )
        found[tenant, event_id] = FirstReport(receipt, provider, item, units)
    return found
