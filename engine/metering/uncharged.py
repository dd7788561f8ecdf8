"""What billed turns counted and were not charged for, kept so that staff can see it.

That is a field of a usage object that no reader knows, or something for which the model has no
rate. Refusing such turns would stop all billing on the day that a provider adds a field.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from msgspec import Struct
from sqlalchemy import BigInteger, cast, func, select

from engine.core.database import Tx
from engine.core.models.prices import UnchargedUsage
from engine.core.plain_sql import as_array, as_json
from engine.metering.requests import Report
from engine.usage import providers

# An app that makes up names must not be able to fill the table.
NAMES_PER_TENANT = 200
SHOWN_FOR = timedelta(days=90)


class _Seen(Struct, gc=False):
    tenant: int
    provider: str
    name: str
    turns: int
    last_seen: datetime
    event_id: str


_KNOWN = "SELECT tenant, provider, name FROM uncharged_usage WHERE tenant = ANY (%s::int[])"
_COUNT = """
    INSERT INTO uncharged_usage AS kept (tenant, provider, name, turns, last_seen, event_id)
    SELECT tenant, provider, name, turns, last_seen, event_id
    FROM json_populate_recordset(NULL::uncharged_usage, %s::json)
    ON CONFLICT (tenant, provider, name) DO UPDATE SET
        turns = kept.turns + excluded.turns, last_seen = excluded.last_seen,
        event_id = excluded.event_id"""


def record(tx: Tx, billed: Sequence[tuple[int, Report]], now: datetime) -> None:
    """Part of the debit, which holds these tenants' wallet locks."""
    kept: dict[int, set[tuple[str, str]]] = {tenant: set() for tenant, _ in billed}
    for tenant, provider, name in tx.plain.tuples(_KNOWN, [as_array(kept)], hot=True):
        kept[tenant].add((provider, name))
    seen: dict[tuple[int, str, str], _Seen] = {}
    for tenant, report in billed:
        provider = providers.canonical(report.provider or "")
        for name in set(report.uncharged):
            if (provider, name) in kept[tenant] or len(kept[tenant]) < NAMES_PER_TENANT:
                kept[tenant].add((provider, name))
                key = tenant, provider, name
                turns = seen[key].turns + 1 if key in seen else 1
                seen[key] = _Seen(*key, turns, now, report.event_id)
    tx.plain.queue(_COUNT, [as_json(list(seen.values()))])


@dataclass(frozen=True, slots=True)
class Uncharged:
    """One name, over all tenants. `event_id` is that of one such turn."""

    provider: str
    name: str
    turns: int
    last_seen: datetime
    event_id: str


def recent(tx: Tx, now: datetime) -> list[Uncharged]:
    """The names that have come lately, the most frequent first."""
    row = UnchargedUsage
    turns, last_seen = cast(func.sum(row.turns), BigInteger), func.max(row.last_seen)
    query = (
        select(row.provider, row.name, turns, last_seen, func.max(row.event_id))
        .group_by(row.provider, row.name)
        .having(last_seen > now - SHOWN_FOR)
        .order_by(turns.desc(), row.provider, row.name)
        .limit(100)
    )
    return [Uncharged(*found) for found in tx.execute(query)]
