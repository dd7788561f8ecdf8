"""Random secrets. Only their digests are stored; they are too long to guess, so SHA-256 serves."""

import hashlib
from secrets import token_urlsafe


def digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def new_secret(prefix: str = "") -> str:
    return prefix + token_urlsafe(32)
