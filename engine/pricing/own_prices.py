"""The operator's own price, completed from the catalogue's price for the same model."""

from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal

from engine.errors import Invalid
from engine.money import EXACT, parse_decimal
from engine.pricing import rates
from engine.pricing.rates import RATE_PLACES, Terms, is_token
from engine.pricing.versions import Version
from engine.usage import tiers
from engine.usage.counts import LABELS, MEASURES, PART_OF


def parse(per_million: Mapping[str, str]) -> dict[str, Decimal]:
    """A model is priced by the token, or else by a measure such as seconds."""
    if unknown := sorted(per_million.keys() - LABELS.keys()):
        raise Invalid(f"{unknown[0][:100]} is not one of {', '.join(LABELS)}", "per_million")
    given = {
        kind: parse_decimal(text, f"per_million.{kind}", RATE_PLACES)
        for kind, text in per_million.items()
    }
    if any(map(given.get, MEASURES)) and not any(given[kind] for kind in given if is_token(kind)):
        return given
    for kind in ("input", "output"):
        if kind not in given:
            raise Invalid(f"per_million.{kind} is required", f"per_million.{kind}")
    if not given["input"]:
        raise Invalid("per_million.input must be above zero", "per_million.input")
    return given


def complete(
    given: dict[str, Decimal],
    listed: Version | None,
    start: datetime,
    per_usd: Decimal | None,
    *,
    flat: bool,
) -> list[Terms]:
    """Rates that are left out keep the catalogue's proportions, and its fees stay.

    That goes for the rates of other tiers and of long prompts too, unless the price is `flat`.
    Without `per_usd`, a fee in dollars cannot be carried over.
    """
    usual = _usual(listed, start) if listed else []
    base = next((t for t in usual if t.tier == tiers.STANDARD and not t.above_tokens), None)
    if base is None or bool(base.input) != bool(given.get("input")):
        return [rates.terms(given, tiers.STANDARD)]
    return [
        rates.terms(_in_proportion(given, base, each, per_usd), each.tier, each.above_tokens)
        for each in ([base] if flat else usual)
    ]


def _usual(listed: Version, at: datetime) -> list[Terms]:
    """The terms of each tier and size of prompt on that day, outside any peak hours."""
    usual = []
    for on_tier in listed.by_tier.values():
        begun = [r.terms for r in on_tier if r.terms.from_minute is None and r.terms.in_force(at)]
        usual += [terms for terms in reversed(begun) if terms.starts_on == begun[0].starts_on]
    return usual


def _in_proportion(
    given: dict[str, Decimal], base: Terms, listed: Terms, per_usd: Decimal | None
) -> dict[str, Decimal]:
    usual, here = base.every_rate(), listed.every_rate()

    def scaled(own: Decimal, kind: str, of: str) -> Decimal:
        if not usual.get(of) or kind not in here:
            return own
        return rates.per_million(EXACT.divide(EXACT.multiply(own, here[kind]), usual[of]))

    found = {}
    for kind, rate in here.items():
        if is_token(kind):
            found[kind] = scaled(given.get("input", Decimal(0)), kind, "input")
        elif per_usd is not None:
            found[kind] = rates.per_million(EXACT.multiply(rate, per_usd))
    for kind, own in given.items():
        like = kind if usual.get(kind) else PART_OF.get(kind, kind)
        found[kind] = scaled(own, like, like)
    # The smallest input rate, halved for a batch, must not round to nothing.
    found["input"] = found["input"] or given.get("input", Decimal(0))
    return found
