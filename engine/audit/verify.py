"""`verify`: the books against themselves. Charges are recomputed in SQL, apart from the Python
that made them.

Rows are append-only and checked up to the wallet's last number, so short transactions see
consistent books while ingest goes on.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool

from sqlalchemy import select

from engine.core import ids
from engine.core.database import Database, Tx
from engine.core.models.tenants import Tenant
from engine.core.pacing import giving_way
from engine.money import format_amount
from engine.pricing.sale_prices import EXTRA_LINES, EXTRA_RATE, exchange
from engine.reporting import digest

CHUNK = 50_000
_TENANTS_AT_ONCE = 2

_COST = f"""ceil(1000 * CASE WHEN u.rate_id IS NULL
    THEN u.reported_usd * coalesce(u.per_usd, 1) * 1000000
    ELSE (u.input * r.input + u.cache_read * r.cache_read + u.cache_write * r.cache_write
          + u.output * r.output) * {exchange("r")}
        + CASE WHEN u.extras IS NULL THEN 0 ELSE (
            SELECT sum(x.count * {EXTRA_RATE} * {exchange("xr")})
            FROM {EXTRA_LINES}) END
    END)"""

# A fault starts with the prefix of the id that names its row. OFFSET 0 has it worked out once.
_IN_RANGE = "tenant = %(tenant)s::int AND id > %(after)s::bigint AND id <= %(upto)s::bigint"
_ROWS = f"""
    WITH entries AS (
        SELECT id, seq, kind, usage_id, topup_id, amount, balance_after,
               lag(seq, 1, %(seq)s::bigint) OVER in_order AS seq_before,
               lag(balance_after, 1, %(balance)s::bigint) OVER in_order AS balance_before
        FROM ledger_entries WHERE {_IN_RANGE} WINDOW in_order AS (ORDER BY id)
    ), checked AS (
        SELECT coalesce(u.id, e.id) AS id, CASE WHEN u.accrual_id > 0 THEN u.charge END AS accrued,
          CASE
            WHEN e.seq <> e.seq_before + 1 THEN 'led follows a gap in the sequence'
            WHEN e.balance_after <> e.balance_before::numeric + e.amount
                THEN 'led has a balance that does not follow from the entry before'
            WHEN u.id IS NULL THEN CASE WHEN e.kind = 'usage' THEN 'led has no usage row'
                WHEN e.topup_id IS NULL THEN 'led has no payment' END
            WHEN u.accrual_id IS NOT NULL AND e.id IS NOT NULL THEN 'use is debited and accrued'
            WHEN u.accrual_id IS NULL AND e.id IS NULL THEN 'use has no ledger entry'
            WHEN u.accrual_id IS NULL
                AND (u.entry_id = e.id AND e.usage_id = u.id AND e.kind = 'usage') IS NOT TRUE
                THEN 'use and its ledger entry do not link to each other'
            WHEN e.amount <> -u.charge THEN 'use and its ledger entry differ in amount'
            WHEN e.balance_after < 0 THEN 'led takes the balance below zero'
            WHEN u.meter_id IS NOT NULL THEN CASE WHEN (
                u.charge = ceil(u.units * u.unit_price * 1000000000) AND u.unit_price =
                    (SELECT unit_price FROM meters WHERE id = u.meter_id AND event_type = u.item)
                ) IS NOT TRUE THEN 'use has a charge that its meter does not give' END
            WHEN (u.cost = {_COST}) IS NOT TRUE THEN 'use has a cost that its counts do not give'
            WHEN (u.markup = (%(markups)s::numeric[])[width_bucket(u.recorded_at, %(pins)s::timestamptz[])]
                AND (u.minimum IS NULL OR u.minimum =
                    (%(minimums)s::bigint[])[width_bucket(u.recorded_at, %(pins)s::timestamptz[])])
                ) IS NOT TRUE THEN 'use has a markup or minimum that was not pinned at its time'
            WHEN (u.charge > 0 AND u.charge = CASE
                    WHEN u.estimated THEN least(greatest(ceil(u.cost * u.markup), u.minimum), u.cap)
                    WHEN u.cost = 0 THEN u.minimum
                    ELSE ceil(u.cost * u.markup) END
                ) IS NOT TRUE THEN 'use has a charge that its cost does not give'
          END AS fault
        FROM (SELECT * FROM usage_events WHERE {_IN_RANGE} ORDER BY id) u
        FULL JOIN entries e ON e.id = u.id
        LEFT JOIN price_rates r ON r.id = u.rate_id OFFSET 0
    )
    SELECT count(*), coalesce(sum(accrued), 0), count(accrued),
           min(id) FILTER (WHERE fault IS NOT NULL),
           (array_agg(fault ORDER BY id) FILTER (WHERE fault IS NOT NULL))[1],
           (SELECT ARRAY[seq, balance_after] FROM ledger_entries WHERE {_IN_RANGE}
            ORDER BY id DESC LIMIT 1),
           (SELECT count(*) FROM accruals WHERE {_IN_RANGE})
    FROM checked"""

# One statement, so the wallet and the highest numbers are from the same moment.
_WALLET = """
    SELECT balance, last_id, last_seq, accrued, greatest(
               (SELECT max(id) FROM usage_events WHERE tenant = %(tenant)s::int AND id > 0),
               (SELECT max(id) FROM ledger_entries WHERE tenant = %(tenant)s::int)),
           least((SELECT min(id) FROM usage_events WHERE tenant = %(tenant)s::int AND id <= 0),
                 (SELECT min(id) FROM ledger_entries WHERE tenant = %(tenant)s::int AND id <= 0))
    FROM wallets WHERE tenant = %(tenant)s::int"""

_PAYMENTS = """
    SELECT coalesce(t.id, e.topup_id), CASE
        WHEN p.topup_id IS NULL THEN 'is credited without a payment'
        WHEN e.topup_id IS NULL THEN 'is paid but not credited'
        WHEN p.paid + p.discount - p.tax <> t.amount THEN 'was not paid in its face value'
        ELSE 'has ledger entries that do not match its payment and reversals' END
    FROM (SELECT * FROM topups WHERE tenant = %(tenant)s::int) t
    LEFT JOIN (SELECT * FROM payments WHERE tenant = %(tenant)s::int) p ON p.topup_id = t.id
    FULL JOIN (
        SELECT coalesce(topup_id, '') AS topup_id, sum(amount) AS net,
               sum(amount) FILTER (WHERE kind = 'topup') AS credit
        FROM ledger_entries WHERE tenant = %(tenant)s::int AND topup_id IS NOT NULL GROUP BY 1
    ) e ON e.topup_id = t.id
    WHERE (p.topup_id IS NOT NULL OR e.topup_id IS NOT NULL) AND (
        p.paid + p.discount - p.tax = t.amount AND e.credit = t.amount
        AND e.net = t.amount - t.refunded - t.disputed AND e.net BETWEEN 0 AND t.amount
    ) IS NOT TRUE LIMIT 1"""


@dataclass(frozen=True, slots=True)
class Fault:
    """The first thing wrong in a tenant's books."""

    tenant: str
    row: str
    problem: str

    def __str__(self) -> str:
        return f"{self.tenant}: {self.row} {self.problem}"


def size(database: Database) -> int:
    """About how many rows there are to check."""
    with database.transaction(read_only=True, staff=True) as tx:
        return int(tx.plain.value("SELECT coalesce(sum(last_id), 0) FROM wallets"))


def verify(
    database: Database,
    only: Tenant | None = None,
    progress: Callable[[int], object] = lambda rows: None,
) -> Iterator[Fault]:
    with database.transaction(read_only=True, staff=True) as tx:
        tenants = [only] if only else tx.scalars(select(Tenant).order_by(Tenant.id)).all()
    one_at_a_time = threading.Lock()

    def advance(rows: int) -> None:
        with one_at_a_time:
            progress(rows)

    with ThreadPool(_TENANTS_AT_ONCE) as pool:
        faults = pool.imap(lambda each: _first_fault(database, each.key, advance), tenants)
        for tenant, found in zip(tenants, faults, strict=True):
            if found:
                yield Fault(tenant.id, *found)


def _first_fault(
    database: Database, tenant: int, progress: Callable[[int], object]
) -> tuple[str, str] | None:
    def read() -> AbstractContextManager[Tx]:
        return database.transaction(read_only=True, staff=True, by_key=True)

    key = {"tenant": tenant}
    with read() as tx:
        wallet = tx.plain.tuples(_WALLET, key, hot=True)
        unpaid = tx.plain.tuples(_PAYMENTS, key, hot=True)
        [(pins, markups, minimums)] = tx.plain.tuples(
            """SELECT array_agg(pinned_at ORDER BY pinned_at)::text,
                      array_agg(markup ORDER BY pinned_at)::text,
                      array_agg(minimum ORDER BY pinned_at)::text FROM markups""",
            hot=True,
        )
    if not wallet:
        return "the wallet", "is missing"
    [(balance, last_id, last_seq, accrued, highest, lowest)] = wallet
    if lowest is not None or (highest or 0) > last_id:
        return f"row {highest if lowest is None else lowest}", "was never posted to the wallet"

    params = key | {"pins": pins, "markups": markups, "minimums": minimums}
    seq = ledger_balance = total_accrued = 0
    sealed = digest.Seal()
    for after in range(0, highest or 0, CHUNK):
        upto = min(after + CHUNK, last_id)
        with giving_way(read()) as tx:
            [(rows, chunk_accrued, postpaid, number, fault, last, accruals)] = tx.plain.tuples(
                _ROWS,
                params | {"after": after, "upto": upto, "seq": seq, "balance": ledger_balance},
                hot=True,
            )
            if fault:
                return ids.public(fault[:3], tenant, number), fault[4:]
            if accruals != postpaid:
                return f"rows {after + 1} to {upto}", "do not match their accruals"
            seq, ledger_balance = last or (seq, ledger_balance)
            sealed, broken = _check_seals(tx, tenant, sealed, seq)
            if broken:
                entry = ids.public(ids.ENTRY, tenant, sealed.entry_id)
                return f"the ledger up to {entry}", "no longer has the digest that was sealed"
        total_accrued += chunk_accrued
        progress(rows)

    if unpaid:
        return unpaid[0][0], unpaid[0][1]
    if (balance, last_seq) != (ledger_balance, seq):
        return "the wallet", (
            f"holds {format_amount(balance)} after {last_seq} entries, "
            f"but its ledger comes to {format_amount(ledger_balance)} after {seq}"
        )
    if accrued != total_accrued:
        return "the wallet", (
            f"has accrued {format_amount(accrued)}, "
            f"but its postpaid usage comes to {format_amount(total_accrued)}"
        )
    return None


def _check_seals(tx: Tx, tenant: int, start: digest.Seal, seq: int) -> tuple[digest.Seal, bool]:
    """Recompute the seals after `start`. Returns the last one reached, and whether it is broken."""
    if seq < start.seq + digest.BLOCK:
        return start, False
    rest = "WHERE tenant = %s AND seq > %s AND seq <= %s ORDER BY seq"
    stored = tx.plain.select(digest.Seal, rest, [tenant, start.seq, seq])
    for kept, fresh in zip(stored, digest.chain(tx, tenant, start, seq), strict=False):
        if kept != fresh:
            return fresh, True
        start = fresh
    return start, False
