"""Unpaid turns: held calls that came to more than the wallet had, and how they are stored.

A turn is kept as the usage row that it will become, so it is collected at the very charge that
was first refused. Its keys are the table's columns, which no change to the code can rename.
"""

from collections.abc import Iterable
from datetime import datetime

import msgspec
from msgspec import Struct
from sqlalchemy import select

from engine.core import set_aside, sharding
from engine.core.database import Tx
from engine.core.models.guard import UnpaidTurn
from engine.core.models.tenants import Tenant
from engine.core.plain_sql import as_json
from engine.metering.charges import HeldFor
from engine.metering.keys import KEYS, Key, by_tenant
from engine.metering.requests import MAX_BATCH, Report
from engine.metering.usage_rows import NewUsage
from engine.tenants import wallets
from engine.usage.counts import Counts

VERSION = 2
JOB = "unpaid turns"


class Stored(Struct, omit_defaults=True):
    """The column `report`. Version 1, which is not marked, has `report` and `hold` in place of
    `row`, and is priced when it is collected."""

    version: int = 1
    row: NewUsage | None = None
    uncharged: tuple[str, ...] = ()
    report: Report | None = None
    hold: HeldFor | None = None

    def as_report(self, tenant_id: str) -> Report:
        if self.report is not None:
            return self.report
        if (row := self.row) is None:
            raise ValueError("the unpaid turn holds neither a row nor a report")
        counts = Counts(*row.tokens) if row.tokens and not row.estimated else None
        labels = row.occurred_at, row.end_user, row.tags
        return Report(tenant_id, row.event_id, row.item, *labels, row.units, row.provider, counts)


class KeptTurn(Struct):
    """`card_id` and `reported_at` are stamped by the database, and None until it has."""

    stored: Stored | None
    place: int
    card_id: int | None = None
    reported_at: datetime | None = None

    @classmethod
    def of(cls, row: NewUsage, report: Report, place: int) -> KeptTurn:
        return cls(Stored(VERSION, row, report.uncharged), place)


def read(text: str) -> Stored:
    stored = msgspec.json.decode(text, type=Stored)
    if stored.version > VERSION:
        raise ValueError(f"the unpaid turn is in a newer form ({stored.version})")
    if stored.hold is not None:
        stored.hold.literal_names = stored.version == 1
    return stored


_LOOK_UP = f"""
    SELECT u.* FROM {KEYS}, LATERAL (
        SELECT tenant, event_id, report, place, card_id, reported_at FROM unpaid_turns
        WHERE tenant = {sharding.of("k.t")} AND event_id = ANY (k.ids) OFFSET 0) u"""


def look_up(tx: Tx, keys: Iterable[Key]) -> dict[Key, KeptTurn]:
    """One that cannot be read has no `stored`. Sending the turn again then stands in for it."""
    found = {}
    for tenant_key, event_id, text, *stamps in tx.plain.queue(
        _LOOK_UP, {"keys": by_tenant(keys)}
    ).rows:
        try:
            stored = read(text)
        except ValueError, msgspec.MsgspecError:
            stored = None
        found[tenant_key, event_id] = KeptTurn(stored, *stamps)
    return found


def store(tx: Tx, key: Key, turn: KeptTurn) -> None:
    if turn.stored is None or turn.stored.row is None:
        raise ValueError("only a priced turn can be kept")
    tx.plain.queue(
        "SELECT keep_unpaid(%s::int, %s::text, %s::bigint, %s::bigint, %s::text)",
        [*key, turn.stored.row.charge, turn.place, as_json(turn.stored)],
    )


def affordable(tx: Tx, tenant: Tenant, now: datetime) -> list[Report]:
    """The oldest turns that a locked wallet can pay for, up to a batch of them. One that cannot
    be read is set aside for staff, and passed over."""
    available, due = wallets.standing(tx, tenant.key, now).available, list[Report]()
    waiting = select(UnpaidTurn).where(UnpaidTurn.tenant_key == tenant.key)
    for turn in tx.scalars(waiting.order_by(UnpaidTurn.place).limit(MAX_BATCH)).all():
        if turn.charge > available:
            break
        try:
            due.append(read(turn.report).as_report(tenant.id))
        except (ValueError, msgspec.MsgspecError) as error:
            if (tenant.key, turn.event_id) not in set_aside.resting(tx, JOB):
                set_aside.note(tx, JOB, tenant.key, turn.event_id, error)
        else:
            available -= turn.charge
    return due
