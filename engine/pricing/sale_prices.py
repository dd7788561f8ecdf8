"""A stored row's sale prices: the provider's rate, times the exchange rate, times the markup.

A page works them out for one row in Python. Exports and `verify` go through millions of rows, so
the same rule is here in SQL too, for a usage row `u`.
"""

from decimal import Decimal

from engine.money import EXACT
from engine.pricing.rates import Rates
from engine.usage.counts import MAIN


def per_million(
    rates: Rates, kind: str, times: Decimal | None, markup: Decimal, per_usd: Decimal | None
) -> Decimal:
    rate = EXACT.multiply(rates.terms.rate(kind), times or 1)
    return of_cost(rate, markup, per_usd if rates.usd else None)


def of_cost(cost: Decimal, markup: Decimal, per_usd: Decimal | None) -> Decimal:
    return EXACT.multiply(EXACT.multiply(cost, per_usd or 1), markup)


def exchange(rates: str) -> str:
    return f"CASE WHEN {rates}.usd THEN coalesce(u.per_usd, 1) ELSE 1 END"


def sold(rate: str, rates: str) -> str:
    """The sale price for a `rate` of the `price_rates` row named `rates`."""
    return f"trim_scale({rate} * u.markup * {exchange(rates)})"


def _main_rate(kind: str, rates: str) -> str:
    return f"CASE {kind} " + " ".join(f"WHEN '{k}' THEN {rates}.{k}" for k in MAIN) + " END"


# The row's extra lines `x`, each with its own rates `xr` and the row's rates `ur`.
EXTRA_LINES = """
    jsonb_to_recordset(u.extras)
        AS x (kind text, count numeric, rate_id int, within text, model text, times numeric)
    JOIN price_rates xr ON xr.id = x.rate_id
    JOIN price_rates ur ON ur.id = u.rate_id"""
# What the provider charges for a million of `x`, less what the row's counts charge for them.
EXTRA_RATE = f"""(
    coalesce((xr.others ->> x.kind)::numeric, {_main_rate("x.kind", "xr")}) * coalesce(x.times, 1)
    - coalesce({_main_rate("x.within", "ur")}, 0))"""
REPORTED = "u.reported_usd * coalesce(u.per_usd, 1) * u.markup"
