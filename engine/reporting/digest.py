"""A running SHA-256 of a ledger. A customer who keeps one can expose any later rewrite.

Entries are hashed in blocks: each block's digest covers the one before it and its own entries.
The digest after each full block is stored as a seal, so a statement hashes only the latest few.
"""

from collections.abc import Iterator
from typing import NamedTuple

from sqlalchemy import Select, select

from engine.core.database import Tx
from engine.core.models.books import LedgerSeal, Verification

BLOCK = 1000
ALWAYS_HASHED = 5 * BLOCK
MAX_SEALS_PER_RUN = 200


class Seal(NamedTuple):
    """The digest of a ledger up to its entry `seq`."""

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


def stored(tx: Tx, tenant: int, after: int, upto: int) -> list[Seal]:
    """The seals with a `seq` above `after` and up to `upto`, in order."""
    found = _seals(tenant, upto).where(LedgerSeal.seq > after).order_by(LedgerSeal.seq)
    return [Seal(*row) for row in tx.execute(found)]


def seal_before(tx: Tx, tenant: int, seq: int) -> Seal:
    return Seal(
        *tx.execute(_seals(tenant, seq).order_by(LedgerSeal.seq.desc()).limit(1)).first() or ()
    )


def _seals(tenant: int, upto: int) -> Select[int, int, bytes]:
    columns = select(LedgerSeal.seq, LedgerSeal.entry_id, LedgerSeal.digest)
    return columns.where(LedgerSeal.tenant_key == tenant, LedgerSeal.seq <= upto)


def up_to(tx: Tx, tenant: int, seq: int, *, trust_seals: bool = True) -> bytes:
    """Seals spare a statement the hashing of a long ledger's older entries. The worker checks
    them daily, and once it has found a fault in a tenant's books they are not trusted."""
    at_fault = select(Verification.fault).where(Verification.tenant_key == tenant)
    trusted = trust_seals and tx.scalar(at_fault) is None
    start = seal_before(tx, tenant, seq - ALWAYS_HASHED) if trusted else Seal()
    return [start, *chain(tx, tenant, start, seq)][-1].digest


def seal(tx: Tx, tenants: list[int]) -> None:
    """Store the digests of these tenants' newly full blocks."""
    for tenant, last_seq in tx.plain.tuples(
        f"""SELECT tenant, last_seq FROM wallets w
            WHERE tenant = ANY (%s::int[]) AND last_seq >= {BLOCK} AND last_seq - {BLOCK} >=
                coalesce((SELECT max(seq) FROM ledger_seals s WHERE s.tenant = w.tenant), 0)""",
        [tenants],
    ):
        start = seal_before(tx, tenant, last_seq)
        end = min(last_seq // BLOCK * BLOCK, start.seq + MAX_SEALS_PER_RUN * BLOCK)
        for each in chain(tx, tenant, start, end):
            tx.plain.queue(
                """INSERT INTO ledger_seals (tenant, seq, entry_id, digest)
                   VALUES (%s::int, %s::bigint, %s::bigint, %s) ON CONFLICT DO NOTHING""",
                [tenant, each.seq, each.entry_id, each.digest],
            )
