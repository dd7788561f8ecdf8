"""The price book as staff see it: what is in force, what is scheduled and what is past."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum, auto

from sqlalchemy import Select, func, or_, select, tuple_

from engine.core.database import Tx
from engine.core.models.prices import ExchangeRate, Meter, Price, PriceRates
from engine.errors import UnknownModel
from engine.pricing import rates
from engine.pricing.book import Edition
from engine.pricing.rates import Rates
from engine.pricing.versions import Version, in_force
from engine.usage import tiers


class PriceState(StrEnum):
    IN_FORCE = auto()
    SCHEDULED = auto()
    PAST = auto()
    WITHDRAWN = auto()


type Priced = Price | Meter | ExchangeRate


@dataclass(frozen=True, slots=True)
class Listed[Row: Priced]:
    row: Row
    state: PriceState


def _by_history[Row: Priced](
    book: Edition, rows: Sequence[Row], name_of: Callable[[Row], Hashable], now: datetime
) -> list[Listed[Row]]:
    """Each row's state among the rows of the same name."""
    histories: dict[Hashable, list[Row]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: (row.effective_from, row.id)):
        if (row.__tablename__, row.id) not in book.withdrawn:
            histories[name_of(row)].append(row)

    def state(row: Row) -> PriceState:
        if (row.__tablename__, row.id) in book.withdrawn:
            return PriceState.WITHDRAWN
        if row is in_force(histories[name_of(row)], now):
            return PriceState.IN_FORCE
        return PriceState.SCHEDULED if row.effective_from > now else PriceState.PAST

    return [Listed(row, state(row)) for row in rows]


def own_prices(tx: Tx, book: Edition, now: datetime) -> list[Listed[Price]]:
    found = select(Price).where(Price.source == "operator")
    return _states(tx, book, tx.scalars(_in_order(found)).all(), now)


def catalogue_prices(tx: Tx, book: Edition, now: datetime) -> list[Listed[Price]]:
    found = select(Price).where(Price.source == "catalogue")
    return _states(tx, book, tx.scalars(_in_order(found)).all(), now)


def search(tx: Tx, book: Edition, text: str, now: datetime) -> list[Listed[Price]]:
    """The prices at which this name would bill, and then those whose names contain the text."""
    billed = [(each.provider, each.model) for each in billed_as(tx, book, text, now)]
    words = func.concat_ws(" ", Price.provider, Price.model, func.array_to_string(Price.names, " "))
    matching = select(Price.provider, Price.model).where(func.strpos(words, text.lower()) > 0)
    name = tuple_(Price.provider, Price.model)
    found = select(Price).where(or_(name.in_(billed), name.in_(matching.correlate(None))))
    listed = _states(tx, book, tx.scalars(_in_order(found)).all(), now)
    return sorted(listed, key=lambda each: (each.row.provider, each.row.model) not in billed)


def billed_as(tx: Tx, book: Edition, text: str, now: datetime) -> list[Price]:
    """The prices in force for a name as an app would send it: a model, with its provider before
    it or else under each provider that has prices. An alias comes with the price that it follows."""
    text = text.strip().lower()
    names = [(provider, text) for provider in providers(tx)]
    if both := re.fullmatch(r"([^\s/:]+)[\s/:]+(.+)", text):
        names.insert(0, (both[1], both[2]))
    ids = []
    for provider, model in names:
        with suppress(UnknownModel):
            if found := book.model(tx, provider, model):
                ids += [found.entry(now).price_id, found.version(now).price_id]
    return list(tx.scalars(_in_order(select(Price).where(Price.id.in_(ids)))))


def providers(tx: Tx, source: str | None = None) -> list[str]:
    named = select(Price.provider).distinct().order_by(Price.provider)
    return list(tx.scalars(named.where(Price.source == source) if source else named))


def _in_order(found: Select[Price]) -> Select[Price]:
    return found.order_by(Price.provider, Price.model, Price.effective_from.desc(), Price.id.desc())


def _states(tx: Tx, book: Edition, rows: Sequence[Price], now: datetime) -> list[Listed[Price]]:
    """Where the operator and the catalogue both price a model, the book says which applies."""
    own = set(tx.scalars(select(Price.model).where(Price.source == "operator")))

    def settled(each: Listed[Price]) -> Listed[Price]:
        price, early = each.row, each.row.effective_from > now
        contested = early if price.source == "operator" else not own.isdisjoint(price.names)
        if each.state == PriceState.IN_FORCE and contested:
            found = book.model(tx, price.provider, price.model)
            if found and found.entry(now).price_id != price.id:
                return Listed(price, PriceState.SCHEDULED if early else PriceState.PAST)
        return each

    by_name = _by_history(book, rows, lambda row: (row.provider, row.model, row.source), now)
    return list(map(settled, by_name))


def standard_rates(tx: Tx, prices: Sequence[Price], now: datetime) -> dict[int, Rates]:
    """For a short prompt on the standard tier, by price. A `same_as` price has none."""
    stored = rates.by_price(rates.load(tx, PriceRates.price_id.in_([p.id for p in prices])))
    return {
        p.id: Version(p.id, p.provider, p.model, p.effective_from, stored[p.id]).rates(
            max(now, p.effective_from).astimezone(UTC), tiers.STANDARD, 0
        )
        for p in prices
        if p.id in stored
    }


def meters(tx: Tx, book: Edition, now: datetime) -> list[Listed[Meter]]:
    order = Meter.event_type, Meter.effective_from.desc(), Meter.id.desc()
    found = tx.scalars(select(Meter).order_by(*order)).all()
    return _by_history(book, found, lambda meter: meter.event_type, now)


def exchange_rates(tx: Tx, book: Edition, now: datetime) -> list[Listed[ExchangeRate]]:
    order = ExchangeRate.effective_from.desc(), ExchangeRate.id.desc()
    return _by_history(book, tx.scalars(select(ExchangeRate).order_by(*order)).all(), type, now)
