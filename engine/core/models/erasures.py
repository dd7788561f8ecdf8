"""Erasures that are under way."""

from sqlalchemy.orm import Mapped, mapped_column

from engine.core.models.base import Base


class UnfinishedErasure(Base):
    """A run that is started again makes the same pseudonyms from `salt`. Once the row is gone,
    nobody can test a name against a pseudonym."""

    __tablename__ = "erasures"

    tenant_key: Mapped[int] = mapped_column("tenant", primary_key=True, autoincrement=False)
    salt: Mapped[bytes]
