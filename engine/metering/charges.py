"""The charge for a turn, an estimate or a meter event, and the worst case for a hold."""

import math
from datetime import datetime
from fractions import Fraction

from msgspec import Struct
from msgspec.structs import replace

from engine.core.database import Tx
from engine.errors import Invalid
from engine.metering.requests import HoldRequest, Report
from engine.metering.usage_rows import NewUsage
from engine.money import EXACT, MAX_NANOS, UNIT, Nanos, ceil_div
from engine.pricing import cost
from engine.pricing.book import Edition
from engine.pricing.rate_cards import Card, Markup
from engine.pricing.versions import ModelPrices, Version
from engine.usage import tiers
from engine.usage.counts import LABELS, Counts

BYTES_PER_TOKEN = 4


class HeldFor(Struct, gc=False, omit_defaults=True):
    """What a turn's hold, live or expired, says about it."""

    amount: Nanos
    provider: str
    model: str
    tier: str
    max_input_tokens: int
    user: str | None
    # Set for an unpaid turn of release 0.1.0, which knew no libraries' spellings of a name.
    literal_names: bool = False


def price(
    tx: Tx, book: Edition, card: Card, report: Report, hold: HeldFor | None, at: datetime
) -> NewUsage:
    """The usage row for a report that occurred at `at`, in UTC.

    What the report counts and its model has no rate for is added to `report.uncharged`.
    """
    if report.unreadable:
        raise Invalid(report.unreadable, "usage")
    user = report.user or (hold.user if hold else None)
    row = NewUsage(report.event_id, report.item, at, user, report.tags, False, 0, report.provider)
    if report.units is not None:
        meter = book.meter(report.item, at)
        row.meter_id, row.units = meter.id, report.units
        row.unit_price = card.meters.get(report.item, meter.value)
        numerator, denominator = row.unit_price.as_integer_ratio()
        row.charge = ceil_div(report.units * numerator * UNIT, denominator)
        _storable(row.charge, "units")
        return row

    counts, markup = report.counts, card.markup
    if counts is not None and counts.reported_usd is not None:
        row.input, row.cache_read, row.cache_write, row.output = counts.main
        row.reported_usd, row.per_usd = counts.reported_usd, book.per_usd(at)
        exact = EXACT.multiply(counts.reported_usd, row.per_usd or 1)
        row.cost = math.ceil(exact.scaleb(9, EXACT))
        if card.models and (prices := book.model(tx, report.provider or "", report.item)):
            # With no rates on the row, this tells the database whose markup applies.
            version = prices.version(at)
            row.price_id, markup = version.price_id, card.markup_of(version)
    else:
        row.cost, markup = _cost(tx, book, card, report, hold, row)
    row.markup, row.charge = markup.value, markup.on(row.cost)
    if counts is None:
        row.estimated, row.minimum = True, card.minimum
        row.prompt_bytes, row.completion_bytes = report.prompt_bytes, report.completion_bytes
        row.charge = max(row.charge, card.minimum)
        if row.cap is not None:
            row.charge = min(row.charge, row.cap)
    elif row.cost == 0:
        row.charge = row.minimum = card.minimum
    _storable(max(row.cost, row.charge), "usage")
    return row


def worst_case(
    tx: Tx, book: Edition, card: Card, hold: HoldRequest, now: datetime, end: datetime
) -> Nanos:
    """The most that tokens within the hold's bounds can be charged while it lives."""
    prices = _prices(tx, book, hold.provider, hold.model, None)
    changes = [r.effective_from for r in book.exchange_rates if now < r.effective_from <= end]
    most = 0
    tier = hold.service_tier or tiers.STANDARD
    for rates in set(prices.rates_within(now, end, tier, hold.max_input_tokens)):
        exact = cost.of_bounds(rates, hold.max_input_tokens, hold.max_output_tokens)
        if rates.usd and book.per_usd(now):
            exact *= max(Fraction(book.per_usd(at) or 1) for at in (now, *changes))
        most = max(most, card.markup_of(book.version_of(rates)).on(cost.to_nanos(exact)))
    return _storable(max(most, card.minimum), "max_output_tokens")


def _cost(
    tx: Tx, book: Edition, card: Card, report: Report, hold: HeldFor | None, row: NewUsage
) -> tuple[Nanos, Markup]:
    """What the provider charges, and the markup on it. Notes the counts and rates on the row."""
    at, provider = row.occurred_at, report.provider or ""
    tier = report.tier or (hold.tier if hold else tiers.STANDARD)
    version = _prices(tx, book, provider, report.item, hold).version(at)
    counts = report.counts or _estimate(report, hold, version, at)
    others = [
        (model, _prices(tx, book, provider, model, hold, advisor=True).version(at), its_counts)
        for model, its_counts in counts.other_models.items()
    ] if counts.other_models else ()  # fmt: skip
    found = cost.of_counts(book, version, _with_tools(counts, report), at, tier, others)
    amount, markup = cost.to_nanos(found.exact), card.markup_of(version)

    if report.counts is not None:
        if not amount:
            cost.check_measured(found, counts, report.item)
    elif hold is not None:
        # The hold limits what is estimated. Tool calls are counted, and no hold includes them.
        tools = found.exact - cost.of_counts(book, version, counts, at, tier).exact
        row.cap = max(hold.amount, card.minimum) + markup.on(cost.to_nanos(tools))
    row.input, row.cache_read, row.cache_write, row.output = counts.main
    row.rate_id, row.per_usd, row.extras = found.rates.id, found.per_usd, found.extras
    if found.unrated:
        report.uncharged += tuple(LABELS[kind] for kind in found.unrated)
    return amount, markup


def _estimate(report: Report, hold: HeldFor | None, version: Version, at: datetime) -> Counts:
    bound = hold.max_input_tokens if hold else 0
    rates = version.rates(at, tiers.STANDARD, 0)
    if not rates.by_token:
        measured = cost.MEASURE_PER_TOKEN.items() if bound else ()
        return Counts(parts={kind: bound * each for kind, each in measured if kind in rates.scaled})
    if report.prompt_bytes is not None:
        bound = ceil_div(report.prompt_bytes, BYTES_PER_TOKEN)
    return Counts(bound, 0, 0, ceil_div(report.completion_bytes or 0, BYTES_PER_TOKEN))


def _with_tools(counts: Counts, report: Report) -> Counts:
    """Where the usage object counts a tool too, both count the same calls."""
    if not report.tools:
        return counts
    parts = counts.parts or {}
    tools = {kind: max(calls, parts.get(kind, 0)) for kind, calls in report.tools.items()}
    return replace(counts, parts=parts | tools)


def _prices(
    tx: Tx, book: Edition, provider: str, model: str, hold: HeldFor | None, *, advisor: bool = False
) -> ModelPrices:
    """A reply often names a model other than the one that was asked for and held."""
    found = book.model(tx, provider, model)
    if hold is not None and (found is None or found.respelled):
        held = book.model(tx, hold.provider, hold.model)
        # The operator's price for a deployment outranks the list price of the model behind it.
        priced_apart = held and held.own and not advisor and not (found and found.own)
        if found is None or hold.literal_names or priced_apart:
            found = held or found
    if found is None:
        raise book.no_price(tx, provider, model)
    return found


def _storable(amount: Nanos, field: str) -> Nanos:
    if amount > MAX_NANOS:
        raise Invalid(f"{field} comes to an amount too large to store", field)
    return amount
