"""Limits on guessing, shared by every node. An attempt is counted before it is checked."""

from engine.core.database import Database, Tx
from engine.errors import Problem
from portal.accounts.tokens import digest

WINDOW_SECONDS = 900


class Throttled(Problem):
    code = "too_many_attempts"


def attempt(database: Database, limits: dict[str, int]) -> None:
    """Count one attempt against each subject, and refuse it if any is over its limit."""
    with database.transaction(staff=True) as tx:
        # It stops at the first limit, so one address cannot use up an account's wider allowance.
        over = any(_count(tx, subject) > limit for subject, limit in limits.items())
    if over:
        raise Throttled("too many attempts; wait a quarter of an hour and try again")


def _count(tx: Tx, subject: str) -> int:
    return int(
        tx.plain.value(
            f"""INSERT INTO throttles AS t VALUES (%s, 1, now() + interval '{WINDOW_SECONDS} s')
                ON CONFLICT (subject) DO UPDATE SET
                    attempts = CASE WHEN t.expires_at > now() THEN t.attempts + 1 ELSE 1 END,
                    expires_at = CASE WHEN t.expires_at > now() THEN t.expires_at
                                      ELSE excluded.expires_at END
                RETURNING attempts""",
            [digest(subject).hex()],
        )
    )


def forgive(tx: Tx, limits: dict[str, int]) -> None:
    """The attempt was right, so it does not count."""
    for subject in limits:
        tx.plain.run(
            "UPDATE throttles SET attempts = attempts - 1 WHERE subject = %s",
            [digest(subject).hex()],
        )
