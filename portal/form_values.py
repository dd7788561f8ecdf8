"""Amounts and dates as people type them. What could mean two things is asked about."""

import re
import unicodedata
from datetime import date, datetime

from babel.numbers import get_currency_symbol
from dateutil import parser

from engine.errors import Invalid
from engine.money import UNIT, Currency, Nanos, format_amount, parse_amount

_GROUPED = re.compile(r"[1-9][0-9]{0,2}(_[0-9]{3})+|[1-9][0-9]?(_[0-9]{2})+_[0-9]{3}")


def decimal(text: str, field: str, currency: Currency) -> str:
    """A typed sum, such as `$1,000.50` or `20,50`, as a plain decimal string."""
    label = field.replace("_", " ")
    typed = unicodedata.normalize("NFKC", text[:100]).strip()
    symbol = get_currency_symbol(currency.code, "en_US")
    marks = "|".join(map(re.escape, (currency.code, f"US{symbol}", symbol, symbol[-1])))
    bare = re.sub(rf"^({marks})\s*|\s*({marks})$", "", typed, flags=re.IGNORECASE)
    if not re.fullmatch(r"[0-9.,'’ ]*[0-9][.,]?", bare) or len(text) > 100:
        raise Invalid(
            f"the {label} must be a sum in {currency.code}, such as 25 or 1,000.50", field
        )

    whole, fraction = bare, ""
    if last := re.search(r"([.,])([0-9]*)$", bare):
        head = bare[: last.start()]
        could_group = len(last[2]) == 3 and re.fullmatch(r"[1-9][0-9]{0,2}", head)
        groups = last[1] in head or (
            could_group and (currency.step == UNIT or (typed.startswith("$") and last[1] == ","))
        )
        if could_group and not groups:
            small = f"{head}.{last[2]}0" if int(last[2]) else head
            question = f"is {bare} meant as {head}{last[2]} or as {small}? Type the one you mean"
            raise Invalid(question, field)
        if not groups:
            whole, fraction = head or "0", last[2]
    separators = set(re.findall(r"[^0-9]", whole))
    if separators and (
        len(separators) > 1 or not _GROUPED.fullmatch(re.sub(r"[^0-9]", "_", whole))
    ):
        raise Invalid(f"the separators in {bare} are unclear; type it without them", field)
    return re.sub(r"[^0-9]", "", whole) + (f".{fraction}" if fraction else "")


def amount(text: str, field: str, currency: Currency) -> Nanos:
    return parse_amount(decimal(text, field, currency), field)


def typed_amount(nanos: Nanos | None) -> str:
    """A saved amount as a field shows it. Three decimals could be thousands, so it gets four."""
    text = "" if nanos is None else format_amount(nanos)
    return f"{text}0" if re.fullmatch(r"[1-9][0-9]{0,2}\.[0-9]{3}", text) else text


def day(text: str, field: str) -> date:
    """A whole date in any common spelling, unless day and month could be swapped."""
    text = text.strip()
    year_first = bool(re.match(r"[0-9]{4}", text))
    try:
        # Two different defaults expose a part that was left out.
        readings = {
            parser.parse(
                text[:50], default=default, dayfirst=first and not year_first, ignoretz=True
            ).date()
            for default, first in [(datetime.min, False), (datetime.max, True)]  # noqa: DTZ901
        }
    except ValueError, OverflowError:
        readings = set()
    if len(readings) != 1:
        raise Invalid(f"“{text[:50]}” is not clearly one date; write it like 2026-11-30", field)
    return readings.pop()
