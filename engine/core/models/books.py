"""Usage rows and ledger entries. Both are append-only, and a row shares its entry's number."""

from datetime import date, datetime
from decimal import Decimal
from typing import Any

from sqlalchemy import ForeignKeyConstraint, PrimaryKeyConstraint
from sqlalchemy.orm import Mapped, mapped_column

from engine.core import ids
from engine.core.models.base import Amount, Base, BigInt, Stamp, Total
from engine.core.models.payments import Payment


class Entry(Base):
    __tablename__ = "ledger_entries"

    tenant_key: Mapped[int] = mapped_column("tenant", primary_key=True)
    id: Mapped[BigInt] = mapped_column(primary_key=True)
    seq: Mapped[BigInt]
    kind: Mapped[str]
    amount: Mapped[Amount]
    balance_after: Mapped[Amount]
    posted_at: Mapped[datetime]
    usage_id: Mapped[BigInt | None]
    topup_id: Mapped[str | None]

    __table_args__ = (
        ForeignKeyConstraint(["tenant", "topup_id"], [Payment.tenant_key, Payment.topup_id]),
    )

    @property
    def public_id(self) -> str:
        return ids.public(ids.ENTRY, self.tenant_key, self.id)

    @property
    def public_usage_id(self) -> str | None:
        if self.usage_id is None:
            return None
        return ids.public(ids.USAGE, self.tenant_key, self.usage_id)


class Accrual(Base):
    """A postpaid row's counterpart of a ledger entry: proof that `post_usage` accepted it."""

    __tablename__ = "accruals"

    tenant_key: Mapped[int] = mapped_column("tenant", primary_key=True)
    id: Mapped[BigInt] = mapped_column(primary_key=True)


class Usage(Base):
    """One turn or meter event, with everything that its charge was made from.

    `item` is the model or the meter, and `day` the date on which it occurred for the tenant.
    `reported_at` is set on a turn that was first left unpaid, and is charged on that time's terms.
    """

    __tablename__ = "usage_events"

    tenant_key: Mapped[int] = mapped_column("tenant")
    id: Mapped[BigInt]
    event_id: Mapped[str]
    entry_id: Mapped[BigInt | None]
    accrual_id: Mapped[BigInt | None]
    occurred_at: Mapped[datetime]
    recorded_at: Mapped[Stamp]
    reported_at: Mapped[datetime | None]
    day: Mapped[date]
    late: Mapped[bool]
    provider: Mapped[str | None]
    item: Mapped[str]
    end_user: Mapped[str | None]
    tags: Mapped[list[str] | None]

    charge: Mapped[Amount]
    cost: Mapped[Amount | None]
    markup: Mapped[Decimal | None]
    minimum: Mapped[Amount | None]
    per_usd: Mapped[Decimal | None]
    reported_usd: Mapped[Decimal | None]
    rate_id: Mapped[int | None]
    price_id: Mapped[int | None]
    input: Mapped[int | None]
    cache_read: Mapped[int | None]
    cache_write: Mapped[int | None]
    output: Mapped[int | None]
    extras: Mapped[list[dict[str, Any]] | None]

    estimated: Mapped[bool]
    cap: Mapped[Amount | None]
    prompt_bytes: Mapped[int | None]
    completion_bytes: Mapped[int | None]

    meter_id: Mapped[int | None]
    units: Mapped[int | None]
    unit_price: Mapped[Decimal | None]

    __table_args__ = (
        PrimaryKeyConstraint("event_id", "tenant"),
        ForeignKeyConstraint(
            ["tenant", "entry_id"],
            [Entry.tenant_key, Entry.id],
            deferrable=True,
            initially="DEFERRED",
        ),
        ForeignKeyConstraint(
            ["tenant", "accrual_id"],
            [Accrual.tenant_key, Accrual.id],
            deferrable=True,
            initially="DEFERRED",
        ),
    )

    @property
    def tokens(self) -> tuple[int, int, int, int] | None:
        if self.meter_id is not None:
            return None
        return self.input or 0, self.cache_read or 0, self.cache_write or 0, self.output or 0

    @property
    def public_id(self) -> str:
        return ids.public(ids.USAGE, self.tenant_key, self.id)

    @property
    def public_entry_id(self) -> str | None:
        if self.entry_id is None:
            return None
        return ids.public(ids.ENTRY, self.tenant_key, self.entry_id)


class UsageTag(Base):
    """Row security keeps array operators away from indexes, so tags also have a table."""

    __tablename__ = "usage_tags"

    tenant_key: Mapped[int] = mapped_column("tenant", primary_key=True)
    tag: Mapped[str] = mapped_column(primary_key=True)
    occurred_at: Mapped[datetime] = mapped_column(primary_key=True)
    id: Mapped[BigInt] = mapped_column(primary_key=True)


class LedgerSeal(Base):
    """The running digest of a ledger after each full block of entries."""

    __tablename__ = "ledger_seals"

    tenant_key: Mapped[int] = mapped_column("tenant", primary_key=True)
    seq: Mapped[BigInt] = mapped_column(primary_key=True)
    entry_id: Mapped[BigInt]
    digest: Mapped[bytes]


class Verification(Base):
    """How far the worker has verified a tenant's books, and the first fault that it found.

    `pass_began_at` is when it last started again from the first row, and `sound_at` when it last
    reached the end.
    """

    __tablename__ = "verifications"

    tenant_key: Mapped[int] = mapped_column("tenant", primary_key=True, autoincrement=False)
    checked_id: Mapped[BigInt]
    seq: Mapped[BigInt]
    balance: Mapped[Amount]
    accrued: Mapped[Total]
    pass_began_at: Mapped[datetime]
    sound_at: Mapped[datetime | None]
    fault: Mapped[str | None]
