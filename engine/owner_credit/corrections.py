"""Giving back overcharges. Each tenant's correction is recorded in one transaction, as the schema
owner, and then paid; so a run that is killed and started again pays nobody twice."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction

from sqlalchemy import select

from engine.core import deployment, ids
from engine.core.database import Tx
from engine.core.models.corrections import Correction, CorrectionSum
from engine.core.models.payments import Purpose
from engine.core.models.tenants import Tenant, Wallet
from engine.core.periods import DAY, month_of, start_of
from engine.core.plain_sql import as_array
from engine.errors import Conflict, Invalid
from engine.money import Currency, Nanos, ceil_div, format_amount, plain
from engine.owner_credit import covered_topups
from engine.owner_credit.repricing import Repricer, Row
from engine.pricing.book import Edition
from engine.stripe_api.account import StripeAccount
from engine.tenants import alerts, wallets

_ROWS_AT_A_TIME = 5000


@dataclass(frozen=True, slots=True)
class Order:
    """Days are each tenant's own, and both are included. `percent` is how much of each charge to
    give back; without one, the rows are repriced."""

    name: str
    reason: str
    first_day: date
    last_day: date
    percent: Decimal | None
    model: str | None = None
    tag: str | None = None
    event_ids: tuple[str, ...] = ()

    @property
    def terms(self) -> str:
        """All but the tenant, so that one name can be tried on one tenant and then run for all."""
        parts = [
            "reprice" if self.percent is None else f"give back {plain(self.percent)}%",
            f"from {self.first_day} to {self.last_day}",
            self.model and f"model {self.model.lower()}",
            self.tag and f"tag {self.tag}",
            self.event_ids and f"events {', '.join(sorted(set(self.event_ids)))}",
        ]
        return "; ".join(str(part) for part in parts if part)


@dataclass(slots=True)
class Share:
    """What a tenant gets back for its rows of one mode. `sums` are by month and item."""

    id: str
    postpaid: bool
    count: int = 0
    amount: Nanos = 0
    topup_id: str | None = None
    recorded_before: bool = False
    sums: dict[tuple[date, str], list[Nanos]] = field(
        default_factory=lambda: defaultdict(lambda: [0, 0])
    )

    def credit(self, currency: Currency) -> Nanos:
        """Stripe counts whole cents, and the fraction goes to the customer."""
        return (
            self.amount if self.postpaid else ceil_div(self.amount, currency.step) * currency.step
        )


def check(tx: Tx, order: Order) -> None:
    if order.first_day > order.last_day:
        raise Invalid("--from is after --to")
    if order.percent is not None and not 0 < order.percent <= 100:
        raise Invalid("--reduce must be above 0 and at most 100")
    earlier = tx.scalar(select(Correction).where(Correction.name == order.name).limit(1))
    if earlier and (earlier.terms, earlier.reason) != (order.terms, order.reason):
        raise Conflict(
            f"the name {order.name} was used for another correction ({earlier.terms}; "
            f"reason “{earlier.reason}”): repeat that one exactly, or choose a new name"
        )


def _recorded(tx: Tx, tenant: Tenant, order: Order) -> list[Share]:
    theirs = select(Correction).where(
        Correction.tenant_key == tenant.key, Correction.name == order.name
    )
    return [
        Share(c.id, c.postpaid, c.count, c.amount, c.topup_id, recorded_before=True)
        for c in tx.scalars(theirs.order_by(Correction.postpaid))
    ]


def _batches(tx: Tx, tenant: Tenant, order: Order) -> Iterator[list[Row]]:
    """The rows that the order names and that no correction has touched, through a cursor."""
    narrowed = "AND %(tag)s = ANY (tags)" if order.tag else ""
    narrowed += " AND event_id = ANY (%(event_ids)s)" if order.event_ids else ""
    tx.plain.run(
        f"""DECLARE chosen NO SCROLL CURSOR FOR
            SELECT {", ".join(Row._fields)} FROM usage_events u
            WHERE tenant = %(tenant)s AND day BETWEEN %(first)s AND %(last)s
              AND occurred_at BETWEEN %(since)s AND %(until)s {narrowed}
              AND NOT EXISTS (
                  SELECT FROM corrected_rows c WHERE c.tenant = %(tenant)s AND c.usage_id = u.id)""",
        {
            "tenant": tenant.key,
            "first": order.first_day,
            "last": order.last_day,
            # The `day` column decides. These bounds, a day wider, let the index be used.
            "since": start_of(order.first_day - DAY, tenant.zone),
            "until": start_of(order.last_day + 2 * DAY, tenant.zone),
            "tag": order.tag,
            "event_ids": list(order.event_ids),
        },
    )
    while found := tx.plain.tuples(f"FETCH {_ROWS_AT_A_TIME} FROM chosen"):
        yield [Row(*each) for each in found]


def _giving_back(
    tx: Tx, book: Edition, tenant: Tenant, order: Order, now: datetime
) -> Callable[[Row], tuple[Nanos, Nanos]]:
    """For a row: what is given back, and by how much its cost was overstated."""
    card = book.cards[tx.get_one(Wallet, tenant.key).rate_card]
    repricer, model = Repricer(tx, book, card, now), (order.model or "").lower()
    share = None if order.percent is None else Fraction(order.percent) / 100

    def is_chosen(row: Row) -> bool:
        """A model is meant in any of its spellings, as the usage pages show it."""
        if not model or row.item.lower() == model:
            return True
        return bool(
            row.provider and book.canonical(tx, row.provider, row.item, row.occurred_at)[1] == model
        )

    def given(row: Row) -> tuple[Nanos, Nanos]:
        if not is_chosen(row):
            return 0, 0
        if share is not None:
            return ceil_div(row.charge * share.numerator, share.denominator), 0
        charge, cost = repricer.figures(row)
        return row.charge - charge, (row.cost or 0) - cost

    return given


def work_out(
    tx: Tx,
    book: Edition,
    tenant: Tenant,
    order: Order,
    now: datetime,
    progress: Callable[[int], object],
    *,
    apply: bool,
) -> list[Share]:
    """The tenant's shares, which `apply` records. A name is applied to a tenant only once."""
    if before := _recorded(tx, tenant, order):
        return before
    shares = [Share(ids.new(ids.CORRECTION, tenant.key), postpaid) for postpaid in (False, True)]
    given = _giving_back(tx, book, tenant, order, now)
    for batch in _batches(tx, tenant, order):
        links: tuple[dict[int, Nanos], dict[int, Nanos]] = {}, {}
        for row in batch:
            amount, cost = given(row)
            if amount > 0:
                share = shares[postpaid := row.accrual_id is not None]
                share.count, share.amount = share.count + 1, share.amount + amount
                sums = share.sums[month_of(row.day), row.item]
                sums[0], sums[1] = sums[0] + amount, sums[1] + cost
                links[postpaid][row.id] = amount
        for share, rows in zip(shares, links, strict=True):
            if apply and rows:
                tx.plain.run(
                    """INSERT INTO corrected_rows (tenant, correction_id, usage_id, amount)
                       SELECT %s, %s, * FROM unnest(%s::bigint[], %s::bigint[])""",
                    [tenant.key, share.id, as_array(rows), as_array(rows.values())],
                )
        progress(len(batch))

    shares = [share for share in shares if share.count]
    for share in shares:
        if not share.postpaid:
            covered_topups.check_amount(book.currency, share.amount, "what it would get back")
        if apply:
            _record(tx, tenant, order, share)
    return shares


def _record(tx: Tx, tenant: Tenant, order: Order, share: Share) -> None:
    currency, closed_until = deployment.load(tx).currency, None
    if share.postpaid:
        # Under the lock, no invoice is issued between reading this and the commit.
        closed_until = wallets.lock(tx, tenant.key).closed_until
    else:
        topup = covered_topups.add(tx, tenant, Purpose.CORRECTION, share.credit(currency))
        share.topup_id = topup.id
    correction = Correction(
        tenant_key=tenant.key,
        id=share.id,
        name=order.name,
        reason=order.reason,
        terms=order.terms,
        count=share.count,
        amount=share.amount,
        postpaid=share.postpaid,
        topup_id=share.topup_id,
        closed_until=closed_until,
    )
    tx.add(correction)
    tx.flush()
    tx.add_all(
        CorrectionSum(
            tenant_key=tenant.key, correction_id=share.id, month=month, item=item, amount=a, cost=c
        )
        for (month, item), (a, c) in share.sums.items()
    )


def pay(account: StripeAccount, tenant: Tenant, order: Order, share: Share) -> None:
    """Credit a recorded share, unless it goes on an invoice, and tell the customer why."""
    if share.topup_id:
        covered_topups.credit(account, tenant, share.topup_id)
    amount, charges = share.credit(account.currency), "charge" if share.count == 1 else "charges"
    where = "comes off your next invoice" if share.postpaid else "has been added to your wallet"
    with account.database.transaction() as tx:
        alerts.announce(
            tx,
            tenant.key,
            alerts.USAGE_CORRECTED,
            share.id,
            f"We have corrected {share.count:,} {charges}, and {account.currency.say(amount)} "
            f"{where}. The reason: {order.reason}",
            correction_id=share.id,
            amount=format_amount(amount),
        )
