"""Scheduled prices that were called off. The price book itself is never changed."""

from sqlalchemy.orm import Mapped, mapped_column

from engine.core.models.base import Base, Stamp


class PriceWithdrawal(Base):
    """A scheduled row of the table `withdrawn_from` that will never apply."""

    __tablename__ = "price_withdrawals"

    withdrawn_from: Mapped[str] = mapped_column(primary_key=True)
    id: Mapped[int] = mapped_column(primary_key=True)
    withdrawn_at: Mapped[Stamp]
