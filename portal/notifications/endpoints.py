"""The addresses to which the operator's webhooks go."""

import base64
import secrets
from collections.abc import Sequence
from urllib.parse import urlsplit

from sqlalchemy import select

from engine.core.database import Tx
from engine.errors import Conflict, Invalid, NotFound
from portal.accounts.vault import Vault
from portal.notifications.models import Endpoint

# The worker gives each endpoint a thread of its own.
MAX_ENDPOINTS = 20


def listed(tx: Tx) -> Sequence[Endpoint]:
    return tx.scalars(select(Endpoint).order_by(Endpoint.created_at)).all()


def get(tx: Tx, endpoint_id: str) -> Endpoint:
    if (endpoint := tx.get(Endpoint, endpoint_id)) is None:
        raise NotFound("there is no such endpoint")
    return endpoint


def label(endpoint: Endpoint) -> str:
    """For the audit log. The rest of the address may hold a secret."""
    return f"{endpoint.id} at {urlsplit(endpoint.url).hostname}"


def add(tx: Tx, vault: Vault, url: str) -> Endpoint:
    url = url.strip()
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or len(url) > 2000 or not url.isprintable() or " " in url:
        raise Invalid("the address must be a URL such as https://app.example.com/hooks", "url")
    if len(listed(tx)) >= MAX_ENDPOINTS:
        raise Conflict(f"there can be at most {MAX_ENDPOINTS} endpoints; remove one first", "url")
    secret = vault.encrypt(tx, "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode())
    tx.add(endpoint := Endpoint(id=f"ep_{secrets.token_hex(8)}", url=url, secret=secret))
    return endpoint
