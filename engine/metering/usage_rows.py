"""The usage row: one turn or meter event, with everything that its charge was made from."""

from datetime import date, datetime
from decimal import Decimal

from engine.core import ids
from engine.core.plain_sql import Row
from engine.money import Nanos
from engine.outcomes import Receipt
from engine.pricing.cost import Extra


class NewUsage(Row, omit_defaults=True, gc=False):
    """The columns that the debit writes. `item` is the model or the meter."""

    table = "usage_events"
    event_id: str
    item: str
    occurred_at: datetime
    end_user: str | None
    tags: tuple[str, ...] | None
    estimated: bool
    charge: Nanos
    provider: str | None = None
    cost: Nanos | None = None
    markup: Decimal | None = None
    rate_id: int | None = None
    input: int | None = None
    cache_read: int | None = None
    cache_write: int | None = None
    output: int | None = None
    extras: list[Extra] | None = None
    per_usd: Decimal | None = None
    reported_usd: Decimal | None = None
    minimum: Nanos | None = None
    cap: Nanos | None = None
    prompt_bytes: int | None = None
    completion_bytes: int | None = None
    price_id: int | None = None
    reported_at: datetime | None = None
    meter_id: int | None = None
    units: int | None = None
    unit_price: Decimal | None = None
    tenant: int = 0
    id: int = 0
    entry_id: int | None = None
    accrual_id: int | None = None
    day: date = date.min
    late: bool | None = None

    @property
    def tokens(self) -> tuple[int, int, int, int] | None:
        if self.meter_id is not None:
            return None
        return self.input or 0, self.cache_read or 0, self.cache_write or 0, self.output or 0

    @property
    def public_id(self) -> str:
        return ids.public(ids.USAGE, self.tenant, self.id)

    @property
    def public_entry_id(self) -> str | None:
        return None if self.entry_id is None else ids.public(ids.ENTRY, self.tenant, self.entry_id)

    def receipt(self, balance: Nanos | None) -> Receipt:
        return Receipt(
            self.public_id, self.public_entry_id, self.charge, balance, self.estimated, self.tokens
        )
