"""Long reads give way to debits."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from engine.core.database import Tx

# An idle worker commits about ten times a second. Large batches of turns take fifty or more.
BUSY_WRITES_A_SECOND = 40
REST_PER_SECOND_OF_WORK = 4

# Each transaction that writes takes the next id. Unlike the position in the WAL, every service
# lets any role read that. A replica takes no debits, so there is nothing to give way to.
_WRITES = """
    SELECT CASE WHEN pg_is_in_recovery() THEN 0
                ELSE pg_snapshot_xmax(pg_current_snapshot())::text::bigint END"""


@contextmanager
def giving_way(transaction: AbstractContextManager[Tx]) -> Iterator[Tx]:
    """One chunk of a long read. If the server wrote heavily meanwhile, a rest follows it."""
    with transaction as tx:
        started, before = time.monotonic(), tx.plain.value(_WRITES, hot=True)
        yield tx
        after = tx.plain.queue(_WRITES)
    writes, took = after.rows[0][0] - before, time.monotonic() - started
    if writes > BUSY_WRITES_A_SECOND * took:
        time.sleep(REST_PER_SECOND_OF_WORK * took)
