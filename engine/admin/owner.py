"""Working as the schema owner, without making debits fail."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psycopg
from sqlalchemy import NullPool, exc

from engine.core.database import Tx, cause_of, is_outage, new_engine, unavailable
from engine.errors import Misconfigured, Unavailable

# Changes to the schema hold this alone, and a backup shares it. Debits never ask for it.
SCHEMA_LOCK = "hashtext('turnledger schema')"
_PATIENCE_SECONDS = 1800
_BLOCKED = (psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected)


log = logging.getLogger(__name__)


@contextmanager
def as_owner(url: str) -> Iterator[Tx]:
    """A transaction as the schema owner. Whatever it does commits whole, or not at all."""
    engine = new_engine(creator=lambda: psycopg.connect(url), poolclass=NullPool)
    try:
        with engine.begin() as connection:
            tx = Tx(connection)
            if not tx.plain.value(f"SELECT pg_try_advisory_xact_lock({SCHEMA_LOCK})"):
                log.warning("Waiting for a backup, or another change to the schema, to finish.")
                tx.plain.run(f"SELECT pg_advisory_xact_lock({SCHEMA_LOCK})")
            tx.plain.run("SET LOCAL search_path = public")
            if tx.plain.connection.info.server_version < 150000:
                raise Misconfigured("turnledger needs PostgreSQL 15 or later")
            if tx.plain.value("SHOW server_encoding") != "UTF8":
                raise Misconfigured("the database must be created with ENCODING 'UTF8'")
            if tx.plain.value("SELECT current_setting('turnledger.distributed', true) = 'on'"):
                tx.plain.run("SET LOCAL citus.multi_shard_modify_mode = 'sequential'")
            yield tx
            tx.flush()
    except psycopg.errors.InsufficientPrivilege as error:
        raise Misconfigured(
            f"{error.diag.message_primary}: the role must own the database and have CREATEROLE"
        ) from error
    except (psycopg.Error, exc.DBAPIError) as error:
        if is_outage(error):
            raise unavailable(error) from error
        raise


def between_debits[T](tx: Tx, change: Callable[[], T]) -> T:
    """Make a change that locks tables, at a moment when no debit is under way.

    A request for a lock holds up everyone behind it. So if a long reader is in the way, this
    soon gives up, undoes what it did, lets the debits through, and tries again.
    """
    deadline, pause = time.monotonic() + _PATIENCE_SECONDS, 0.25
    while time.monotonic() < deadline:
        tx.plain.run("SAVEPOINT attempt; SET LOCAL lock_timeout = '400ms'")
        try:
            # Every debit starts with its wallet, so none straddles the change.
            tx.plain.run("LOCK TABLE wallets IN EXCLUSIVE MODE")
            return change()
        except (psycopg.Error, exc.DBAPIError) as error:
            if not isinstance(cause_of(error), _BLOCKED):
                raise
        tx.plain.command("ROLLBACK TO SAVEPOINT attempt")
        if pause == 1:
            log.warning("Waiting for a long read, such as `reconcile` or pg_dump, to finish.")
        time.sleep(pause := min(2 * pause, 8))
    raise Unavailable("a long transaction kept the tables busy for half an hour; nothing changed")
