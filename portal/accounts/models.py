"""The tables of people and programs: keys, users, sessions, links, the audit log and branding."""

from datetime import datetime
from enum import StrEnum, auto

from sqlalchemy import ForeignKey, LargeBinary, true
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.orm import Mapped, mapped_column

from engine.core.models.base import Base, BigInt, Stamp


class ApiKey(Base):
    __tablename__ = "api_keys"

    id: Mapped[str] = mapped_column(primary_key=True)
    digest: Mapped[bytes]
    name: Mapped[str]
    scopes: Mapped[list[str]]
    tenant_key: Mapped[int | None] = mapped_column("tenant")
    by_customer: Mapped[bool]
    created_at: Mapped[Stamp]
    created_by: Mapped[str | None]
    revoked_at: Mapped[datetime | None]


class User(Base):
    """One who joined through single sign-on has no password."""

    __tablename__ = "users"

    id: Mapped[int] = mapped_column(primary_key=True)
    email: Mapped[str]
    password_hash: Mapped[str | None]
    staff_role: Mapped[str | None]
    totp_secret: Mapped[str | None]
    totp_step: Mapped[BigInt] = mapped_column(server_default="0")
    recovery_digests: Mapped[list[bytes]] = mapped_column(ARRAY(LargeBinary), server_default="{}")
    created_at: Mapped[Stamp]


class Membership(Base):
    __tablename__ = "memberships"

    tenant_key: Mapped[int] = mapped_column("tenant", primary_key=True)
    user_id: Mapped[int] = mapped_column(ForeignKey(User.id, ondelete="CASCADE"), primary_key=True)
    role: Mapped[str]


class SsoIdentity(Base):
    """Who a member of staff is at the OpenID provider."""

    __tablename__ = "sso_identities"

    issuer: Mapped[str] = mapped_column(primary_key=True)
    subject: Mapped[str] = mapped_column(primary_key=True)
    user_id: Mapped[int] = mapped_column(ForeignKey(User.id, ondelete="CASCADE"))


class SsoRequirement(Base):
    """The one row exists while staff must use single sign-on."""

    __tablename__ = "sso_requirement"

    only_row: Mapped[bool] = mapped_column(primary_key=True, server_default=true())
    since: Mapped[Stamp]


class SignInMethod(StrEnum):
    PASSWORD = auto()
    SSO = auto()
    RESCUE = auto()


class BrowserSession(Base):
    """It belongs to a user or, when it came from a portal link, to one tenant and role."""

    __tablename__ = "sessions"

    digest: Mapped[bytes] = mapped_column(primary_key=True)
    user_id: Mapped[int | None] = mapped_column(ForeignKey(User.id, ondelete="CASCADE"))
    tenant_key: Mapped[int | None] = mapped_column("tenant")
    role: Mapped[str | None]
    method: Mapped[str] = mapped_column(server_default="password")
    awaits_code: Mapped[bool]
    offered_secret: Mapped[str | None]
    expires_at: Mapped[datetime]


class OneTimeLink(Base):
    """It is kept for a while after it stops working, so that its page can say why."""

    __tablename__ = "one_time_links"

    digest: Mapped[bytes] = mapped_column(primary_key=True)
    purpose: Mapped[str]
    email: Mapped[str | None]
    tenant_key: Mapped[int | None] = mapped_column("tenant")
    role: Mapped[str | None]
    created_by: Mapped[str | None]
    expires_at: Mapped[datetime]
    used_at: Mapped[datetime | None]


class Throttle(Base):
    __tablename__ = "throttles"

    subject: Mapped[str] = mapped_column(primary_key=True)
    attempts: Mapped[int]
    expires_at: Mapped[datetime]


class AuditRecord(Base):
    __tablename__ = "audit_log"

    id: Mapped[BigInt] = mapped_column(primary_key=True)
    at: Mapped[Stamp]
    actor: Mapped[str]
    action: Mapped[str]
    tenant_key: Mapped[int | None] = mapped_column("tenant")
    detail: Mapped[str]
    address: Mapped[str | None]


class Branding(Base):
    __tablename__ = "branding"

    only_row: Mapped[bool] = mapped_column(primary_key=True, server_default=true())
    name: Mapped[str]
    colour: Mapped[str]
    logo: Mapped[bytes | None]
