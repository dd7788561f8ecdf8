"""Adding to the price book. Nothing in it is ever changed or removed."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING

from msgspec.structs import asdict

from engine.core.database import Tx
from engine.core.periods import utcnow
from engine.core.plain_sql import as_json
from engine.errors import Invalid
from engine.money import parse_decimal
from engine.pricing import rates, tiers
from engine.pricing.book import Edition, Price
from engine.pricing.rates import RATE_PLACES, RateCard, Terms

if TYPE_CHECKING:
    from engine.pricing.catalogue import Entry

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


def _open_book(tx: Tx) -> int:
    """Take the book's lock, and tell every process to read it again."""
    version: int = tx.plain.value("UPDATE price_book SET version = version + 1 RETURNING version")
    return version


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


def add_price(
    tx: Tx, provider: str, model: str, per_million: dict[str, str], start: datetime | None = None
) -> datetime:
    """The operator's own provider cost for a model. Returns when it takes effect."""
    provider, model = provider.strip().lower(), model.strip().lower()
    flat = {
        kind: (_above_zero if kind == "input" else parse_decimal)(
            text, f"per_million.{kind}", RATE_PLACES
        )
        for kind, text in per_million.items()
    }
    start = _start(start, Edition(tx, _open_book(tx)).model(tx, provider, model) is None)
    _insert(
        tx, "operator", start, [(provider, model, [model], [rates.terms(flat, tiers.STANDARD)])]
    )
    return start


def add_meter(tx: Tx, event_type: str, unit_price: str, start: datetime | None = None) -> datetime:
    event_type, price = event_type.strip().lower(), _above_zero(unit_price, "unit_price", 18)
    _open_book(tx)
    start = _start(
        start, not tx.plain.value("SELECT 1 FROM meters WHERE event_type = %s", [event_type])
    )
    tx.plain.run(
        "INSERT INTO meters (event_type, unit_price, effective_from) VALUES (%s, %s, %s)",
        [event_type, price, start],
    )
    return start


def add_exchange_rate(tx: Tx, per_usd: str, start: datetime | None = None) -> datetime:
    """What one dollar of catalogue price costs in the deployment's currency."""
    rate = _above_zero(per_usd, "per_usd", 12)
    edition = Edition(tx, _open_book(tx))
    if edition.currency.code == "USD":
        raise Invalid("this deployment bills in USD, so it needs no exchange rate", "per_usd")
    start = _start(start, not edition.exchange_rates)
    tx.plain.run(
        "INSERT INTO exchange_rates (per_usd, effective_from) VALUES (%s, %s)", [rate, start]
    )
    return start


@dataclass(frozen=True, slots=True)
class Change:
    """`before` is empty for a new model. `overridden` says that the operator's price wins."""

    entry: "Entry"
    before: list[Terms]
    overridden: bool


def sync_catalogue(tx: Tx, entries: Iterable["Entry"], *, apply: bool) -> list[Change]:
    """What the catalogue changes. With `apply`, those changes hold from a few seconds on."""
    entries = list(entries)
    if apply:
        _open_book(tx)
    prices = tx.plain.select(Price, "ORDER BY effective_from, id")
    latest = {(p.provider, p.model): p for p in prices if p.source == "catalogue"}
    own = {(p.provider, p.model) for p in prices if p.source == "operator"}
    stored: dict[int, list[Terms]] = {}
    for card in tx.plain.select(RateCard, "WHERE usd ORDER BY id"):
        stored.setdefault(card.price_id, []).append(card.terms())

    changes = []
    for entry in entries:
        price = latest.get((entry.provider, entry.model))
        before = stored[price.id] if price else []
        if entry.names and (price is None or before != entry.cards or price.names != entry.names):
            changes.append(Change(entry, before, (entry.provider, entry.model) in own))
    if apply and changes:
        rows = [(c.entry.provider, c.entry.model, c.entry.names, c.entry.cards) for c in changes]
        _insert(tx, "catalogue", utcnow() + SYNC_LEAD if latest else utcnow(), rows)
    return changes


def _insert(
    tx: Tx, source: str, start: datetime, rows: list[tuple[str, str, list[str], list[Terms]]]
) -> None:
    inserted = tx.plain.tuples(
        """INSERT INTO prices (provider, model, names, source, effective_from)
           SELECT provider, model, names, %s, %s FROM json_populate_recordset(NULL::prices, %s)
           RETURNING provider, model, id""",
        [source, start, as_json([{"provider": p, "model": m, "names": n} for p, m, n, _ in rows])],
    )
    ids = {(provider, model): price_id for provider, model, price_id in inserted}
    cards = [
        asdict(card) | {"price_id": ids[provider, model], "usd": source == "catalogue"}
        for provider, model, _, terms in rows
        for card in terms
    ]
    names = ", ".join(cards[0])
    tx.plain.run(
        f"""INSERT INTO price_rates ({names})
            SELECT {names} FROM json_populate_recordset(NULL::price_rates, %s)""",
        [as_json(cards)],
    )
