"""Links that work once: invitations, password resets and portal links."""

from datetime import datetime, timedelta

from engine.core.database import Tx
from engine.core.periods import utcnow
from engine.core.plain_sql import Model
from engine.errors import NotFound
from portal.accounts.tokens import digest, new_secret

LIFETIMES = {
    "invitation": timedelta(days=7),
    "reset": timedelta(hours=1),
    "portal": timedelta(minutes=5),
}


class Link(Model):
    table = "one_time_links"
    purpose: str
    email: str | None
    tenant: int | None
    role: str | None
    expires_at: datetime


def create(
    tx: Tx,
    purpose: str,
    *,
    email: str | None = None,
    tenant: int | None = None,
    role: str | None = None,
) -> tuple[str, datetime]:
    token, expires_at = new_secret(), utcnow() + LIFETIMES[purpose]
    tx.plain.run(
        """INSERT INTO one_time_links (digest, purpose, email, tenant, role, expires_at)
           VALUES (%s, %s, %s, %s, %s, %s)""",
        [digest(token), purpose, email, tenant, role, expires_at],
    )
    return token, expires_at


def read(tx: Tx, purpose: str, token: str, *, use: bool) -> Link:
    link = tx.plain.find(Link, "WHERE digest = %s AND purpose = %s", [digest(token), purpose])
    spent = (
        use
        and link
        and not tx.plain.run("DELETE FROM one_time_links WHERE digest = %s", [digest(token)])
    )
    if link is None or spent or link.expires_at <= utcnow():
        raise NotFound("this link has expired or has already been used")
    return link


_INVITED = "purpose = 'invitation' AND tenant IS NOT DISTINCT FROM %s"


def invitations(tx: Tx, tenant: int | None) -> list[Link]:
    return tx.plain.select(
        Link, f"WHERE {_INVITED} AND expires_at > now() ORDER BY email", [tenant]
    )


def withdraw(tx: Tx, tenant: int | None, email: str) -> None:
    tx.plain.run(f"DELETE FROM one_time_links WHERE {_INVITED} AND email = %s", [tenant, email])
