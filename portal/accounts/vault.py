"""Encrypts the secrets that must be read back, under a key that the database never sees.

A stored secret is `encrypted:`, its key's fingerprint, `:` and a Fernet token. The key in use is
the one that the deployment's own secret names, so every node changes key at the same moment.
"""

import base64
import hmac
import os
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken
from sqlalchemy import func, select

from engine.core.database import Tx
from engine.core.models.deployment import DeploymentStamp
from engine.errors import Misconfigured
from portal.settings import Settings

PREFIX = "encrypted:"
# Writers of secrets share this lock, and a change of key holds it alone.
KEY_LOCK = func.hashtext("turnledger secret key")
_SHORTEST_KEY = 32


def fingerprint(key: str) -> str:
    return hmac.new(key.encode(), b"fingerprint", "sha256").hexdigest()[:12]


def fingerprint_in(stored: str) -> str | None:
    """None for a secret that is not encrypted yet."""
    return stored.split(":")[1] if stored.startswith(PREFIX) else None


def deployment_secret(tx: Tx) -> str:
    """As it is stored."""
    return tx.scalars(select(DeploymentStamp.secret)).one()


def hold_key(tx: Tx) -> None:
    """No rotation runs until this transaction ends. Call it before locking a row with a secret."""
    tx.execute(select(func.pg_advisory_xact_lock_shared(KEY_LOCK)))


def _cipher(key: str) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(hmac.digest(key.encode(), b"encryption", "sha256")))


def encrypt_with(key: str, secret: str) -> str:
    return f"{PREFIX}{fingerprint(key)}:{_cipher(key).encrypt(secret.encode()).decode()}"


class Vault:
    def __init__(self, settings: Settings) -> None:
        self.given = settings.secret_keys
        self.file: Path = settings.home / "secret.key"
        self._known: dict[str, str] = {}

    def _in_file(self) -> list[str]:
        return self.file.read_text().split() if os.path.exists(self.file) else []

    def keys(self) -> list[str]:
        """The setting's and then the file's."""
        keys = [*self.given, *self._in_file()]
        if any(len(key) < _SHORTEST_KEY for key in keys):
            raise Misconfigured(
                f"each key in TURNLEDGER_SECRET_KEY and {self.file} must be at least "
                f"{_SHORTEST_KEY} random characters; `turnledger secrets new-key` prints one"
            )
        return keys

    def chosen(self) -> str | None:
        """The key that the operator wants used: the first in the setting."""
        return self.keys()[0] if self.given else None

    def keep(self, key: str) -> None:
        """Put a key first in the file. The earlier ones stay, for the backups made under them."""
        self.file.parent.mkdir(parents=True, exist_ok=True)
        partial = self.file.with_suffix(".partial")
        with open(partial, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.writelines(f"{each}\n" for each in (key, *self._in_file()))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.file)
        folder = os.open(self.file.parent, os.O_RDONLY)
        os.fsync(folder)
        os.close(folder)

    def key_of(self, stored: str) -> str:
        if (wanted := fingerprint_in(stored)) is None:
            raise Misconfigured("the secrets are not encrypted yet: run `turnledger migrate`")
        if wanted not in self._known:
            # A rotation may have added one to the file since it was last read.
            self._known = {fingerprint(key): key for key in self.keys()}
        if wanted not in self._known:
            raise Misconfigured(
                f"the key to this database's secrets is in neither TURNLEDGER_SECRET_KEY nor "
                f"{self.file}. Put it in one: it is in secret.key in the home of whoever ran "
                "`init` or `migrate`. If it is lost, run `turnledger secrets reset`"
            )
        return self._known[wanted]

    def encrypt(self, tx: Tx, secret: str) -> str:
        """For storing in this transaction."""
        hold_key(tx)
        return encrypt_with(self.key_of(deployment_secret(tx)), secret)

    def decrypt(self, stored: str) -> str:
        """A node that was still running during the upgrade may have stored one readable."""
        if fingerprint_in(stored) is None:
            return stored
        try:
            return _cipher(self.key_of(stored)).decrypt(stored.split(":")[-1]).decode()
        except InvalidToken:
            raise Misconfigured("a stored secret has been altered, and cannot be read") from None
