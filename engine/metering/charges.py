"""The charge for a turn, an estimate or a meter event, and the worst case for a hold."""

from datetime import datetime
from decimal import Decimal
from fractions import Fraction

from msgspec import Struct

from engine.core.database import Tx
from engine.errors import Invalid, UnknownModel
from engine.metering.requests import HoldRequest, Report
from engine.metering.usage_rows import NewUsage
from engine.money import MAX_NANOS, UNIT, Nanos, ceil_div
from engine.pricing import tiers
from engine.pricing.book import Edition, ModelPrices
from engine.pricing.counts import MAIN, PART_OF, Counts, Extra
from engine.pricing.rates import Rates

BYTES_PER_TOKEN = 4


class HeldFor(Struct, gc=False):
    """What a turn's hold, live or expired, says about it."""

    amount: Nanos
    provider: str
    model: str
    tier: str
    max_input_tokens: int
    user: str | None


def price(tx: Tx, book: Edition, report: Report, hold: HeldFor | None, at: datetime) -> NewUsage:
    """The usage row for a report that occurred at `at`, in UTC."""
    user = report.user or (hold.user if hold else None)
    row = NewUsage(report.event_id, report.item, at, user, report.tags, False, 0, report.provider)
    if report.units is not None:
        meter = book.meter(report.item, at)
        numerator, denominator = meter.unit_price.as_integer_ratio()
        row.meter_id, row.units, row.unit_price = meter.id, report.units, meter.unit_price
        row.charge = ceil_div(report.units * numerator * UNIT, denominator)
        _storable(row.charge, "units")
        return row

    counts = report.counts or _estimate(report, hold)
    row.input, row.cache_read, row.cache_write, row.output = counts.main
    row.cost = cost = _cost(tx, book, report, counts, hold, row)
    row.markup = book.markup
    row.charge = _marked_up(cost, book)
    if report.counts is None:
        row.estimated, row.minimum = True, book.minimum
        row.prompt_bytes, row.completion_bytes = report.prompt_bytes, report.completion_bytes
        row.charge = max(row.charge, book.minimum)
        if hold is not None:
            row.cap = max(hold.amount, book.minimum)
            row.charge = min(row.charge, row.cap)
    elif cost == 0:
        row.charge = row.minimum = book.minimum
    _storable(max(cost, row.charge), "usage")
    return row


def worst_case(tx: Tx, book: Edition, hold: HoldRequest, now: datetime, end: datetime) -> Nanos:
    """The most that tokens within the hold's bounds can be charged while it lives."""
    prices = _prices(tx, book, hold.provider, hold.model, None)
    changes = [r.effective_from for r in book.exchange_rates if now < r.effective_from <= end]
    cost = 0
    tier = hold.service_tier or tiers.STANDARD
    for rates in set(prices.rates_within(now, end, tier, hold.max_input_tokens)):
        exact: int | Fraction = (
            hold.max_input_tokens * rates.dearest_input
            + hold.max_output_tokens * rates.dearest_output
            + rates.others.get("requests", 0)
        )
        if rates.card.usd:
            exact *= max(Fraction(book.per_usd(at) or 1) for at in (now, *changes))
        cost = max(cost, _to_nanos(exact))
    return _storable(max(_marked_up(cost, book), book.minimum), "max_output_tokens")


def _estimate(report: Report, hold: HeldFor | None) -> Counts:
    if report.prompt_bytes is not None:
        prompt = ceil_div(report.prompt_bytes, BYTES_PER_TOKEN)
    else:
        prompt = hold.max_input_tokens if hold else 0
    return Counts(prompt, 0, 0, ceil_div(report.completion_bytes or 0, BYTES_PER_TOKEN))


def _cost(
    tx: Tx, book: Edition, report: Report, counts: Counts, hold: HeldFor | None, row: NewUsage
) -> Nanos:
    """What the provider charges. Notes on the row which rates it came from."""
    at, provider = row.occurred_at, report.provider or ""
    if counts.reported_usd is not None:
        row.reported_usd, row.per_usd = counts.reported_usd, book.per_usd(at)
        return _to_nanos(Fraction(counts.reported_usd) * Fraction(row.per_usd or 1) * UNIT * UNIT)

    tier = report.tier or (hold.tier if hold else tiers.STANDARD)
    extras: list[Extra] = []

    def of_model(model: str, counts: Counts) -> tuple[Rates, int | Fraction]:
        prompt = counts.input + counts.cache_read + counts.cache_write
        rates = _prices(tx, book, provider, model, hold).version(at).rates(at, tier, prompt)
        main = rates.main
        exact: int | Fraction = (
            counts.input * main[0]
            + counts.cache_read * main[1]
            + counts.cache_write * main[2]
            + counts.output * main[3]
        )
        per_usd: Decimal | None = book.per_usd(at) if rates.card.usd else None
        if rates.others:
            for kind, count in ({"requests": 1} | (counts.parts or {})).items():
                if kind in rates.others:
                    within = PART_OF.get(kind)
                    replaced = main[MAIN.index(within)] if within else 0
                    exact += count * (rates.others[kind] - replaced)
                    extras.append(Extra(kind, count, rates.card.id, within))
        if per_usd is not None:
            row.per_usd = per_usd
            exact *= Fraction(per_usd)
        return rates, exact

    rates, total = of_model(report.item, counts)
    row.rate_id = rates.card.id
    for model, other in counts.other_models.items() if counts.other_models else ():
        first = len(extras)
        rates, exact = of_model(model, other)
        total += exact
        # The row's own counts are the main model's, so another model's stand whole in extras.
        left = dict(zip(MAIN, other.main, strict=True))
        for part in extras[first:]:
            if part.within:
                left[part.within] -= part.count
            part.within, part.model = None, model
        extras[first:first] = [
            Extra(kind, count, rates.card.id, None, model) for kind, count in left.items() if count
        ]
    row.extras = extras or None
    return _to_nanos(total)


def _prices(tx: Tx, book: Edition, provider: str, model: str, hold: HeldFor | None) -> ModelPrices:
    found = book.model(tx, provider, model)
    if found is None and hold is not None:
        found = book.model(tx, hold.provider, hold.model)
    if found is None:
        raise UnknownModel(
            f"there is no price for the model {model} from {provider}; add one with POST /v1/prices",
            "model",
        )
    return found


def _to_nanos(exact: int | Fraction) -> Nanos:
    return ceil_div(exact.numerator, exact.denominator * UNIT)


def _marked_up(cost: Nanos, book: Edition) -> Nanos:
    return ceil_div(cost * book.markup_ratio[0], book.markup_ratio[1])


def _storable(amount: Nanos, field: str) -> Nanos:
    if amount > MAX_NANOS:
        raise Invalid(f"{field} comes to an amount too large to store", field)
    return amount
