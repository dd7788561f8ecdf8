"""Time-based one-time codes, and recovery codes for when the device is lost."""

import hmac
import secrets
import time

import pyotp

from engine.core.database import Tx
from portal.accounts.tokens import digest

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


def offer(tx: Tx, session_token: str) -> str:
    """The TOTP secret on offer to this sign-in, the same each time it asks."""
    return str(
        tx.plain.value(
            """UPDATE sessions SET offered_secret = coalesce(offered_secret, %s)
               WHERE digest = %s RETURNING offered_secret""",
            [pyotp.random_base32(), digest(session_token)],
        )
    )


def enrol(tx: Tx, user_id: int, session_token: str, code: str) -> list[str] | None:
    """The recovery codes, or None if the code is wrong. Other sessions end."""
    secret = offer(tx, session_token)
    if (step := _step_of(secret, code)) is None:
        return None
    codes = ["-".join(secrets.token_hex(2) for _ in range(5)) for _ in range(_RECOVERY_CODES)]
    tx.plain.run(
        "UPDATE users SET totp_secret = %s, totp_step = %s, recovery_digests = %s WHERE id = %s",
        [secret, step, [digest(_tidy(each)) for each in codes], user_id],
    )
    own = digest(session_token)
    tx.plain.run("DELETE FROM sessions WHERE user_id = %s AND digest <> %s", [user_id, own])
    tx.plain.run("UPDATE sessions SET offered_secret = NULL WHERE digest = %s", [own])
    return codes


def accept(tx: Tx, user_id: int, code: str) -> bool:
    """Each code, of either kind, works once."""
    secret = tx.plain.value("SELECT totp_secret FROM users WHERE id = %s", [user_id])
    if secret and (step := _step_of(secret, code)) is not None:
        sql = "UPDATE users SET totp_step = %(step)s WHERE id = %(id)s AND totp_step < %(step)s"
        return bool(tx.plain.run(sql, {"step": step, "id": user_id}))
    return bool(
        tx.plain.run(
            """UPDATE users SET recovery_digests = array_remove(recovery_digests, %(code)s)
               WHERE id = %(id)s AND %(code)s = ANY (recovery_digests)""",
            {"code": digest(_tidy(code)), "id": user_id},
        )
    )


def remove(tx: Tx, user_id: int) -> None:
    tx.plain.run(
        "UPDATE users SET totp_secret = NULL, recovery_digests = '{}' WHERE id = %s", [user_id]
    )
