"""Time-based one-time codes, and recovery codes for when the device is lost."""

import hmac
import secrets
import time

import pyotp

from engine.core.database import Tx
from engine.errors import Conflict, Invalid
from portal.accounts import sessions
from portal.accounts.models import BrowserSession, User
from portal.accounts.tokens import digest
from portal.accounts.vault import Vault, hold_key

_STEP_SECONDS = 30
_RECOVERY_CODES = 10


def _tidy(code: str) -> str:
    return "".join(filter(str.isalnum, code)).lower()


def _step_of(secret: str, code: str) -> int | None:
    now, totp = int(time.time()) // _STEP_SECONDS, pyotp.TOTP(secret)
    steps = (now + 1, now, now - 1)
    return next(
        (
            s
            for s in steps
            if hmac.compare_digest(totp.generate_otp(s).encode(), _tidy(code).encode())
        ),
        None,
    )


def _locked(tx: Tx, user_id: int) -> User:
    return tx.get_one(User, user_id, with_for_update=True)


def offer(tx: Tx, vault: Vault, session_token: str) -> str:
    """The TOTP secret on offer to this sign-in, the same each time it asks."""
    fresh = vault.encrypt(tx, pyotp.random_base32())
    session = tx.get_one(BrowserSession, digest(session_token), with_for_update=True)
    session.offered_secret = session.offered_secret or fresh
    return vault.decrypt(session.offered_secret)


def enrol(tx: Tx, vault: Vault, user_id: int, session_token: str, code: str) -> list[str]:
    """Returns the recovery codes. The person's other sessions end."""
    hold_key(tx)
    user, secret = _locked(tx, user_id), offer(tx, vault, session_token)
    if user.totp_secret is not None:
        raise Conflict("two-step sign-in is already on; you can make new recovery codes below")
    if (step := _step_of(secret, code)) is None:
        raise Invalid("that code is wrong; check the time on your device", "code")
    user.totp_secret, user.totp_step = vault.encrypt(tx, secret), step
    tx.get_one(BrowserSession, digest(session_token)).offered_secret = None
    sessions.end_all(tx, user_id, but=session_token)
    return renew_recovery_codes(tx, user_id)


def renew_recovery_codes(tx: Tx, user_id: int) -> list[str]:
    """The earlier ones stop working."""
    user = _locked(tx, user_id)
    if user.totp_secret is None:
        raise Conflict("two-step sign-in is off, so there are no recovery codes")
    codes = ["-".join(secrets.token_hex(2) for _ in range(5)) for _ in range(_RECOVERY_CODES)]
    user.recovery_digests = [digest(_tidy(code)) for code in codes]
    return codes


def accept(tx: Tx, vault: Vault, user_id: int, code: str) -> bool:
    """Each code, of either kind, works once."""
    user = _locked(tx, user_id)
    if user.totp_secret and (step := _step_of(vault.decrypt(user.totp_secret), code)) is not None:
        fresh, user.totp_step = step > user.totp_step, max(step, user.totp_step)
        return fresh
    left = [kept for kept in user.recovery_digests if kept != digest(_tidy(code))]
    found, user.recovery_digests = left != user.recovery_digests, left
    return found


def remove(tx: Tx, user_id: int) -> None:
    user = _locked(tx, user_id)
    user.totp_secret, user.recovery_digests = None, []
