"""Adding to the price book. Nothing in it is ever changed or removed."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

from msgspec.structs import asdict, replace
from sqlalchemy import insert, select, update

from engine.core.database import Tx
from engine.core.models.price_withdrawals import PriceWithdrawal
from engine.core.models.prices import ExchangeRate, Meter, Price, PriceBookVersion, PriceRates
from engine.core.periods import utcnow
from engine.errors import Conflict, Invalid, NotFound
from engine.money import parse_decimal
from engine.pricing import listing, own_prices, rates
from engine.pricing.book import Edition
from engine.pricing.listing import Listed, PriceState
from engine.pricing.rates import Terms
from engine.pricing.versions import in_force
lazy from engine.pricing.catalogue import Entry

# A change starts this long after it is written, so that it has committed, and every process
# can see it, by the time it applies.
LEAD = timedelta(milliseconds=250)
SYNC_LEAD = timedelta(seconds=3)
# "Now" on the caller's clock is a moment ago on ours.
_CLOCK_SLACK = timedelta(seconds=5)


def wait_until_in_force(start: datetime) -> None:
    """After the commit: let a change that starts at once begin before the caller goes on."""
    remaining = start - utcnow()
    if timedelta() < remaining <= SYNC_LEAD:
        time.sleep(remaining.total_seconds())


def _open_book(tx: Tx) -> Edition:
    """Take the book's lock, and tell every process to read it again."""
    raised = update(PriceBookVersion).values(version=PriceBookVersion.version + 1)
    return Edition(tx, tx.scalars(raised.returning(PriceBookVersion.version)).one())


def _start(requested: datetime | None, first: bool) -> datetime:
    now = utcnow()
    if requested is not None and not 2000 <= requested.year < 3000:
        raise Invalid("effective_from must be in the years 2000 to 2999", "effective_from")
    if first:
        return requested or now
    if requested is not None and requested < now - _CLOCK_SLACK:
        raise Invalid(
            "effective_from is in the past; a price cannot be backdated", "effective_from"
        )
    return max(requested or now, now + LEAD)


def _above_zero(text: str, field: str, places: int) -> Decimal:
    value = parse_decimal(text, field, places)
    if not value:
        raise Invalid(f"{field} must be above zero", field)
    return value


def _name(text: str) -> str:
    return text.strip().lower()


def add_price(
    tx: Tx,
    provider: str,
    model: str,
    per_million: Mapping[str, str],
    start: datetime | None = None,
    *,
    flat: bool = False,
) -> datetime:
    """The operator's own provider cost for a model. Returns when it takes effect."""
    provider, model, given = _name(provider), _name(model), own_prices.parse(per_million)
    book = _open_book(tx)
    known = book.model(tx, provider, model)
    start = _start(start, known is None)
    listed = in_force(known.listed, start) if known and known.listed else None
    per_usd = None
    if book.currency.code == "USD" or book.exchange_rates:
        per_usd = book.per_usd(start) or Decimal(1)
    terms = own_prices.complete(given, listed, start.astimezone(UTC), per_usd, flat=flat)
    _insert(tx, [(_own_price(provider, model, start), terms)])
    return start


def add_same_as(
    tx: Tx, provider: str, model: str, same_as: tuple[str, str], start: datetime | None = None
) -> datetime:
    """Price a deployment or alias as another provider and model, whatever that comes to cost."""
    provider, model = _name(provider), _name(model)
    book = _open_book(tx)
    price = _own_price(provider, model, _start(start, book.model(tx, provider, model) is None))
    price.same_as_provider, price.same_as_model = map(_name, same_as)
    _insert(tx, [(price, [])])
    # This raises, and so undoes the change, if the other model has no price or leads back here.
    Edition(tx, book.version).model(tx, provider, model)
    return price.effective_from


def _own_price(provider: str, model: str, start: datetime) -> Price:
    return Price(
        provider=provider, model=model, names=[model], source="operator", effective_from=start
    )


def add_meter(tx: Tx, event_type: str, unit_price: str, start: datetime | None = None) -> datetime:
    event_type, price = _name(event_type), _above_zero(unit_price, "unit_price", 18)
    start = _start(start, not _open_book(tx).has_meter(event_type))
    tx.add(Meter(event_type=event_type, unit_price=price, effective_from=start))
    return start


def add_exchange_rate(tx: Tx, per_usd: str, start: datetime | None = None) -> datetime:
    """What one dollar of catalogue price costs in the deployment's currency."""
    rate = _above_zero(per_usd, "per_usd", 12)
    book = _open_book(tx)
    if book.currency.code == "USD":
        raise Invalid("this deployment bills in USD, so it needs no exchange rate", "per_usd")
    start = _start(start, not book.exchange_rates)
    tx.add(ExchangeRate(per_usd=rate, effective_from=start))
    return start


def withdraw(tx: Tx, table: str, number: int) -> Price | Meter | ExchangeRate | None:
    """Call off a scheduled row of `table`. Returns it, or None if that was done before."""
    book = _open_book(tx)
    # Like a new price, a withdrawal must reach every process before it matters.
    soon = utcnow() + LEAD
    lists: dict[str, Callable[[Tx, Edition, datetime], Sequence[Listed[Any]]]] = {
        Price.__tablename__: listing.own_prices,
        Meter.__tablename__: listing.meters,
        ExchangeRate.__tablename__: listing.exchange_rates,
    }
    found = next((each for each in lists[table](tx, book, soon) if each.row.id == number), None)
    if found is None:
        raise NotFound("there is no such price")
    if found.state == PriceState.WITHDRAWN:
        return None
    if found.state != PriceState.SCHEDULED:
        raise Conflict("that price has taken effect, so it cannot be withdrawn; add a new one")
    tx.add(PriceWithdrawal(withdrawn_from=table, id=number))
    row: Price | Meter | ExchangeRate = found.row
    return row


@dataclass(frozen=True, slots=True)
class Change:
    """`before` is empty for a new model. `overridden` says that the operator's price wins."""

    entry: Entry
    before: list[Terms]
    overridden: bool

    @property
    def only_adds(self) -> bool:
        """Whether every rate that the model already has stays as it is."""
        return all(
            any(
                old.others.items() <= new.others.items() and replace(new, others=old.others) == old
                for new in self.entry.terms
            )
            for old in self.before
        )


def sync_catalogue(
    tx: Tx, entries: Iterable[Entry], *, apply: bool, only_additions: bool = False
) -> list[Change]:
    """What the catalogue changes. With `apply`, those changes hold from a few seconds on."""
    entries = list(entries)
    if apply:
        _open_book(tx)
    prices = tx.scalars(select(Price).order_by(Price.effective_from, Price.id)).all()
    latest = {(p.provider, p.model): p for p in prices if p.source == "catalogue"}
    own = {(p.provider, p.model) for p in prices if p.source == "operator"}
    stored = rates.by_price(rates.load(tx, PriceRates.usd.is_(True)))

    changes = []
    for entry in entries:
        price = latest.get((entry.provider, entry.model))
        before = [each.terms for each in stored[price.id]] if price else []
        if entry.names and (price is None or before != entry.terms or price.names != entry.names):
            change = Change(entry, before, (entry.provider, entry.model) in own)
            if change.only_adds or not only_additions:
                changes.append(change)
    if apply:
        start = utcnow() + SYNC_LEAD if latest else utcnow()
        _insert(tx, [(_listed_price(c.entry, start), c.entry.terms) for c in changes])
    return changes


def _listed_price(entry: Entry, start: datetime) -> Price:
    return Price(
        provider=entry.provider,
        model=entry.model,
        names=entry.names,
        source="catalogue",
        effective_from=start,
    )


def _insert(tx: Tx, prices: list[tuple[Price, list[Terms]]]) -> None:
    tx.add_all(price for price, _ in prices)
    tx.flush()
    rows = [
        asdict(each) | {"price_id": price.id, "usd": price.source == "catalogue"}
        for price, terms in prices
        for each in terms
    ]
    if rows:
        tx.execute(insert(PriceRates).execution_options(render_nulls=True), rows)
