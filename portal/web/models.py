"""The table of forms that have been sent."""

from datetime import datetime

from sqlalchemy.orm import Mapped, mapped_column

from engine.core.models.base import Base


class SentForm(Base):
    """`reply` is encrypted, and null while the form is being handled."""

    __tablename__ = "sent_forms"

    digest: Mapped[bytes] = mapped_column(primary_key=True)
    reply: Mapped[bytes | None]
    expires_at: Mapped[datetime]
