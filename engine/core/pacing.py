"""Long reads give way to debits."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from engine.core.database import Tx

# What about a thousand turns a second write.
BUSY_WAL_BYTES_A_SECOND = 1_000_000
REST_PER_SECOND_OF_WORK = 4

# A replica takes no debits, so there is nothing to give way to.
_WRITTEN = "SELECT CASE WHEN pg_is_in_recovery() THEN 0 ELSE pg_current_wal_lsn() - '0/0' END"


@contextmanager
def giving_way(transaction: AbstractContextManager[Tx]) -> Iterator[Tx]:
    """One chunk of a long read. If the server wrote heavily meanwhile, a rest follows it."""
    with transaction as tx:
        started, before = time.monotonic(), tx.plain.value(_WRITTEN, hot=True)
        yield tx
        written, took = tx.plain.value(_WRITTEN, hot=True) - before, time.monotonic() - started
    if written > BUSY_WAL_BYTES_A_SECOND * took:
        time.sleep(REST_PER_SECOND_OF_WORK * took)
