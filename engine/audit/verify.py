"""`verify`: the books against themselves. Charges are recomputed in SQL, apart from the Python
that made them.

Rows are append-only and checked up to the wallet's last number, so short transactions see
consistent books while ingest goes on.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count
from multiprocessing.pool import ThreadPool
from typing import NamedTuple

from sqlalchemy import func, select

from engine.audit import given_credit
from engine.core import ids
from engine.core.database import Database, Tx
from engine.core.models.tenants import Tenant, Wallet
from engine.core.pacing import giving_way
from engine.money import Nanos, format_amount
from engine.pricing import rate_cards
from engine.pricing.sale_prices import EXTRA_LINES, EXTRA_RATE, exchange
from engine.reporting import digest

CHUNK = 50_000
_TENANTS_AT_ONCE = 2
_TENANTS_TOGETHER = 50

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
                u.charge = ceil(u.units * u.unit_price * 1000000000) AND u.unit_price = coalesce(
                    (c.meters ->> u.item)::numeric,
                    (SELECT unit_price FROM meters WHERE id = u.meter_id AND event_type = u.item))
                ) IS NOT TRUE THEN 'use has a charge that its meter does not give' END
            WHEN (u.cost = {_COST}) IS NOT TRUE THEN 'use has a cost that its counts do not give'
            WHEN (u.markup = CASE WHEN c.models = '{{}}' THEN c.markup ELSE coalesce((c.models ->> (
                    SELECT provider || ' ' || model FROM prices
                    WHERE id = coalesce(r.price_id, u.price_id)))::numeric, c.markup) END
                AND coalesce(u.minimum, c.minimum) = c.minimum
                ) IS NOT TRUE THEN 'use has a markup or minimum that was not pinned at its time'
            WHEN (u.charge > 0 AND u.charge = CASE
                    WHEN u.estimated THEN least(greatest(ceil(u.cost * u.markup), u.minimum), u.cap)
                    WHEN u.cost = 0 THEN u.minimum
                    ELSE ceil(u.cost * u.markup) END
                ) IS NOT TRUE THEN 'use has a charge that its cost does not give'
          END AS fault
        FROM (SELECT * FROM usage_events WHERE {_IN_RANGE} ORDER BY id) u
        FULL JOIN entries e ON e.id = u.id
        LEFT JOIN price_rates r ON r.id = u.rate_id
        LEFT JOIN rate_cards c ON c.id = (%(cards)s::int[])[
            width_bucket(coalesce(u.reported_at, u.recorded_at), %(since)s::timestamptz[])]
        OFFSET 0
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
    SELECT balance, last_id, last_seq, accrued, greatest(0,
               (SELECT max(id) FROM usage_events WHERE tenant = %(tenant)s::int AND id > 0),
               (SELECT max(id) FROM ledger_entries WHERE tenant = %(tenant)s::int)),
           least((SELECT min(id) FROM usage_events WHERE tenant = %(tenant)s::int AND id <= 0),
                 (SELECT min(id) FROM ledger_entries WHERE tenant = %(tenant)s::int AND id <= 0))
    FROM wallets WHERE tenant = %(tenant)s::int"""

_NEXT = """
    SELECT least(
        (SELECT min(id) FROM usage_events WHERE tenant = %(tenant)s::int AND id > %(after)s::bigint),
        (SELECT min(id) FROM ledger_entries WHERE tenant = %(tenant)s::int AND id > %(after)s::bigint))"""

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


class Position(NamedTuple):
    """How far a tenant's books are known to be sound, and what they come to there."""

    checked_id: int = 0
    seq: int = 0
    balance: Nanos = 0
    accrued: Nanos = 0


class Checked(NamedTuple):
    """`whole` says that the end was reached, and that the wallet agrees with it."""

    position: Position
    whole: bool = False
    fault: Fault | None = None


def verify(
    database: Database,
    only: Tenant | None = None,
    progress: Callable[[int], object] = lambda rows: None,
) -> Iterator[Fault]:
    sized = select(Tenant, func.coalesce(Wallet.last_id, 0)).outerjoin(
        Wallet, Wallet.tenant_key == Tenant.key
    )
    with database.transaction(read_only=True, staff=True) as tx:
        found = tx.execute(
            sized.where(Tenant.key == only.key) if only else sized.order_by(Tenant.id)
        ).all()
    one_at_a_time = threading.Lock()

    def advance(rows: int) -> None:
        with one_at_a_time:
            progress(rows)

    def check_all(group: list[Tenant]) -> list[Checked]:
        if len(group) == 1:
            return [check(database, group[0], Position(), None, advance)]
        with _reading(database) as tx:
            return [
                _check(lambda: nullcontext(tx), books, Position(), None, advance)
                for books in _open_books(tx, group, full_pass=True)
            ]

    with ThreadPool(_TENANTS_AT_ONCE) as pool:
        for results in pool.imap(check_all, _groups(found)):
            yield from (checked.fault for checked in results if checked.fault)


def _groups(sized: Iterable[tuple[Tenant, int]]) -> Iterator[list[Tenant]]:
    """Small tenants share a transaction, which costs as much as checking one of them."""
    group: list[Tenant] = []
    rows = 0
    for tenant, size in sized:
        if group and (rows + size > CHUNK or len(group) == _TENANTS_TOGETHER):
            yield group
            group, rows = [], 0
        group.append(tenant)
        rows += size
    if group:
        yield group


def _reading(database: Database) -> AbstractContextManager[Tx]:
    return giving_way(database.transaction(read_only=True, staff=True, by_key=True))


def check(
    database: Database,
    tenant: Tenant,
    at: Position,
    max_chunks: int | None,
    progress: Callable[[int], object] = lambda rows: None,
) -> Checked:
    """Go on from a position, to the first fault, the end, or the last chunk allowed."""
    with _reading(database) as tx:
        [books] = _open_books(tx, [tenant], full_pass=not at.checked_id)
    return _check(partial(_reading, database), books, at, max_chunks, progress)


class _Books(NamedTuple):
    """What is read of a tenant before its rows. The faults are ids with their problems."""

    tenant: Tenant
    wallet: list[tuple[Nanos, int, int, Nanos, int, int | None]]
    payment_faults: list[tuple[str, str]]
    credit_faults: list[tuple[str, str]]
    cards: rate_cards.Timeline


def _open_books(tx: Tx, tenants: list[Tenant], *, full_pass: bool) -> list[_Books]:
    # A correction can have a million rows, so they are read once in each full pass.
    statements = (_WALLET, _PAYMENTS, *(given_credit.CHECKS if full_pass else ()))
    asked = [[tx.plain.queue(each, {"tenant": t.key}) for each in statements] for t in tenants]
    # After the wallets, so that the cards cover every row up to their last numbers.
    cards = rate_cards.timelines(tx, [tenant.key for tenant in tenants])
    return [
        _Books(t, wallet.rows, paid.rows, [f for each in given for f in each.rows], cards[t.key])
        for t, (wallet, paid, *given) in zip(tenants, asked, strict=True)
    ]


def _check(
    read: Callable[[], AbstractContextManager[Tx]],
    books: _Books,
    at: Position,
    max_chunks: int | None,
    progress: Callable[[int], object],
) -> Checked:
    tenant, wallet, payment_faults, credit_faults, cards = books

    def fault(row: str, problem: str) -> Checked:
        return Checked(at, fault=Fault(tenant.id, row, problem))

    key = {"tenant": tenant.key}
    if not wallet:
        return fault("the wallet", "is missing")
    if credit_faults:
        return fault(*credit_faults[0])
    [(balance, last_id, last_seq, accrued, highest, lowest)] = wallet
    if lowest is not None or highest > last_id:
        return fault(
            f"row {highest if lowest is None else lowest}", "was never posted to the wallet"
        )

    terms = key | {"since": [since for since, _ in cards], "cards": [card for _, card in cards]}
    for _ in count() if max_chunks is None else range(max_chunks):
        if at.checked_id >= highest:
            break
        with read() as tx:
            # Numbers have gaps, so each of several chunks starts at the next one in use.
            first = at.checked_id + 1
            if last_id - first >= CHUNK:
                first = tx.plain.value(_NEXT, key | {"after": at.checked_id}, hot=True) or highest
            span = {"after": at.checked_id, "upto": min(first + CHUNK - 1, last_id)}
            [(rows, chunk_accrued, postpaid, number, found, last, accruals)] = tx.plain.tuples(
                _ROWS, terms | span | {"seq": at.seq, "balance": at.balance}, hot=True
            )
            if found:
                return fault(ids.public(found[:3], tenant.key, number), found[4:])
            if accruals != postpaid:
                return fault(f"rows {first} to {span['upto']}", "do not match their accruals")
            seq, ledger_balance = last or (at.seq, at.balance)
            if broken := _broken_seal(tx, tenant.key, at.seq, seq):
                entry = ids.public(ids.ENTRY, tenant.key, broken.entry_id)
                return fault(
                    f"the ledger up to {entry}", "no longer has the digest that was sealed"
                )
        at = Position(span["upto"], seq, ledger_balance, at.accrued + chunk_accrued)
        progress(rows)
    if at.checked_id < highest:
        return Checked(at)

    if payment_faults:
        return fault(*payment_faults[0])
    if (balance, last_seq) != (at.balance, at.seq):
        return fault(
            "the wallet",
            f"holds {format_amount(balance)} after {last_seq} entries, "
            f"but its ledger comes to {format_amount(at.balance)} after {at.seq}",
        )
    if accrued != at.accrued:
        return fault(
            "the wallet",
            f"has accrued {format_amount(accrued)}, "
            f"but its postpaid usage comes to {format_amount(at.accrued)}",
        )
    return Checked(at, whole=True)


def _broken_seal(tx: Tx, tenant_key: int, after: int, upto: int) -> digest.Seal | None:
    """Recompute the seals of the entries in this span, from the last one that was checked."""
    if after // digest.BLOCK == upto // digest.BLOCK:
        return None
    start = digest.seal_before(tx, tenant_key, after)
    stored = digest.stored(tx, tenant_key, start.seq, upto)
    pairs = zip(stored, digest.chain(tx, tenant_key, start, upto), strict=False)
    return next((fresh for kept, fresh in pairs if kept != fresh), None)
