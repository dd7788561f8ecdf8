"""What the guard weighs before a call, and what it refused."""

from datetime import date, datetime

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, MappedAsDataclass, mapped_column

from engine.core.models.base import Amount, Base, BigInt
from engine.core.models.tenants import Wallet
from engine.core.periods import DAY, month_of, next_month


class Hold(Base):
    """A row outlives `expires_at` until its turn is reported, so that support can find it."""

    __tablename__ = "holds"

    event_id: Mapped[str] = mapped_column(primary_key=True)
    tenant_key: Mapped[int] = mapped_column("tenant", primary_key=True)
    amount: Mapped[Amount]
    placed_at: Mapped[datetime]
    expires_at: Mapped[datetime]
    provider: Mapped[str]
    model: Mapped[str]
    tier: Mapped[str]
    max_input_tokens: Mapped[int]
    max_output_tokens: Mapped[int]
    end_user: Mapped[str | None]
    attempt: Mapped[str | None]


class UnpaidTurn(Base):
    """A held turn that came to more than the wallet had. `place` is its place in the queue."""

    __tablename__ = "unpaid_turns"

    tenant_key: Mapped[int] = mapped_column("tenant", primary_key=True)
    event_id: Mapped[str] = mapped_column(primary_key=True)
    charge: Mapped[Amount]
    place: Mapped[BigInt]
    reported_at: Mapped[datetime]
    report: Mapped[str]
    card_id: Mapped[int]
    priced: Mapped[bool]


class Budget(MappedAsDataclass, Base):
    """`end_user` is '' for the whole tenant and '*' for each end user.

    The operator's caps and the owner's are separate rows, and all of them bind.
    """

    __tablename__ = "budgets"

    tenant_key: Mapped[int] = mapped_column(
        "tenant", ForeignKey(Wallet.tenant_key), primary_key=True
    )
    set_by: Mapped[str] = mapped_column(primary_key=True)
    period: Mapped[str] = mapped_column(primary_key=True)
    end_user: Mapped[str] = mapped_column(primary_key=True)
    amount: Mapped[Amount]

    def span(self, today: date) -> tuple[date, date]:
        """The first day of the present period, and the first day after it."""
        if self.period == "day":
            return today, today + DAY
        return month_of(today), next_month(month_of(today))


class Refusal(Base):
    """A tenant's refusals take a fixed number of slots in turn. `n` counts them all."""

    __tablename__ = "refusals"

    tenant_key: Mapped[int] = mapped_column("tenant", primary_key=True)
    slot: Mapped[int] = mapped_column(primary_key=True)
    n: Mapped[BigInt]
    refused_at: Mapped[datetime]
    event_id: Mapped[str]
    request: Mapped[str]
    code: Mapped[str]
    detail: Mapped[str]
