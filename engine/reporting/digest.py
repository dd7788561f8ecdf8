"""A running SHA-256 of a ledger. A customer who keeps one can expose any later rewrite.

Entries are hashed in blocks: each block's digest covers the one before it and its own entries.
The digest after each full block is stored as a seal, so a statement hashes one block at most.
"""

from collections.abc import Iterator

from engine.core.database import Tx
from engine.core.plain_sql import Model

BLOCK = 1000
MAX_SEALS_PER_RUN = 200


class Seal(Model):
    table = "ledger_seals"
    seq: int = 0
    entry_id: int = 0
    digest: bytes = bytes(32)


_BLOCK = """
    SELECT count(*), max(id), sha256(%(before)s::bytea || string_agg(
        int8send(seq) || int8send(id) || int8send(amount) || int8send(balance_after)
        || timestamptz_send(posted_at) || textsend(kind) || '\\x00'::bytea, ''))
    FROM (SELECT * FROM ledger_entries WHERE tenant = %(tenant)s::int AND id > %(after)s::bigint
          ORDER BY id LIMIT %(count)s::bigint) block"""


def chain(tx: Tx, tenant: int, start: Seal, last_seq: int) -> Iterator[Seal]:
    """The digest after each block from `start`, the last of them ending at `last_seq`."""
    while start.seq < last_seq:
        params = {"tenant": tenant, "before": start.digest, "after": start.entry_id}
        count = min(BLOCK, last_seq - start.seq)
        [(found, entry_id, value)] = tx.plain.tuples(_BLOCK, params | {"count": count}, hot=True)
        if not found:
            return
        start = Seal(start.seq + found, entry_id, value)
        yield start


def _seal_before(tx: Tx, tenant: int, seq: int) -> Seal:
    rest = "WHERE tenant = %s AND seq <= %s ORDER BY seq DESC LIMIT 1"
    return tx.plain.find(Seal, rest, [tenant, seq]) or Seal()


def up_to(tx: Tx, tenant: int, seq: int, *, trust_seals: bool = True) -> bytes:
    start = _seal_before(tx, tenant, seq) if trust_seals else Seal()
    return [start, *chain(tx, tenant, start, seq)][-1].digest


def seal(tx: Tx, tenants: list[int]) -> None:
    """Store the digests of these tenants' newly full blocks."""
    for tenant, last_seq in tx.plain.tuples(
        f"""SELECT tenant, last_seq FROM wallets w
            WHERE tenant = ANY (%s::int[]) AND last_seq >= {BLOCK} AND last_seq - {BLOCK} >=
                coalesce((SELECT max(seq) FROM ledger_seals s WHERE s.tenant = w.tenant), 0)""",
        [tenants],
    ):
        start = _seal_before(tx, tenant, last_seq)
        end = min(last_seq // BLOCK * BLOCK, start.seq + MAX_SEALS_PER_RUN * BLOCK)
        for each in chain(tx, tenant, start, end):
            tx.plain.run(
                """INSERT INTO ledger_seals (tenant, seq, entry_id, digest)
                   VALUES (%s::int, %s::bigint, %s::bigint, %s) ON CONFLICT DO NOTHING""",
                [tenant, each.seq, each.entry_id, each.digest],
                hot=True,
            )
