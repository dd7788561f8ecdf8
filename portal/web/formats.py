"""How templates show money, times and links."""

import json
import re
import zlib
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import cache
from typing import Any
from urllib.parse import urlencode

from babel.numbers import get_currency_symbol
from flask import Flask, current_app, g, request, url_for
from jinja2 import StrictUndefined
from lucide.jinja import lucide
from markupsafe import Markup, escape

from engine.core.periods import DAY, next_month
from engine.errors import Unavailable
from engine.money import UNIT, Currency, Nanos, format_amount, plain
from portal.accounts import branding
from portal.context import runtime
from portal.form_values import typed_amount


@dataclass(frozen=True, slots=True)
class _Notation:
    """How a currency is written. `cent` is its smallest coin."""

    symbol: str
    cent: Nanos

    def digits(self, sign: str, whole: int, fraction: str) -> str:
        """With thousands separators, and at least the usual decimals."""
        fraction = fraction.rstrip("0").ljust(0 if self.cent == UNIT else 2, "0")
        return f"{sign}{self.symbol}{whole:,}{'.' if fraction else ''}{fraction}"

    def exact(self, nanos: Nanos, signed: bool = False) -> str:
        whole, fraction = divmod(abs(nanos), UNIT)
        return self.digits(
            "−" if nanos < 0 else "+" if signed and nanos else "", whole, f"{fraction:09}"
        )

    def rounded(self, nanos: Nanos, detailed_below_cents: int = 1) -> Nanos:
        """To the cent; or, below the given size, to the first four digits that matter."""
        size, step = abs(nanos), self.cent
        if size < detailed_below_cents * step:
            step = min(step, 10 ** max(len(str(size)) - 4, 0))
        rounded = (size + step // 2) // step * step
        return rounded if nanos >= 0 else -rounded

    def text(self, nanos: Nanos) -> str:
        return self.exact(self.rounded(nanos))

    def html(self, shown: Nanos, nanos: Nanos, signed: bool) -> Markup:
        hover = "" if shown == nanos else f' title="Exactly {self.exact(nanos, signed)}"'
        return Markup(f'<span class="money"{hover}>{self.exact(shown, signed)}</span>')


@cache
def _notation_of(currency: Currency) -> _Notation:
    symbol = get_currency_symbol(currency.code, "en_US")
    return _Notation(symbol + ("\N{NO-BREAK SPACE}" if symbol[-1].isalpha() else ""), currency.step)


def _notation() -> _Notation:
    return _notation_of(runtime().deployment.currency)


def exact_text(nanos: Nanos, signed: bool = False) -> str:
    return _notation().exact(nanos, signed)


def money_text(nanos: Nanos) -> str:
    return _notation().text(nanos)


def money(nanos: Nanos, signed: bool = False) -> Markup:
    """A total or a balance: to the cent, unless it is less than one. Exact on hover."""
    notation = _notation()
    return notation.html(notation.rounded(nanos), nanos, signed)


def charge(nanos: Nanos, signed: bool = False) -> Markup:
    """One call's charge. Most are a few cents, so up to ten of those it keeps four digits."""
    notation = _notation()
    return notation.html(notation.rounded(nanos, 10), nanos, signed)


def exact(nanos: Nanos, signed: bool = False) -> Markup:
    """Every digit, for a detail page."""
    return _notation().html(nanos, nanos, signed)


def tick_text(nanos: Nanos, step: Nanos) -> str:
    """A mark on a chart's axis. Whole steps need no cents."""
    return (
        exact_text(nanos).partition(".")[0] if step % UNIT == 0 or not nanos else exact_text(nanos)
    )


def tip_lines(amounts: list[Nanos], openings: list[Markup]) -> Markup:
    """A line of a chart's tooltip for each amount. A chart has some 500, too many for a template."""
    notation = _notation()
    lines = zip(openings, amounts, strict=True)
    return Markup("".join(f"{tag}{notation.text(n)}</i>" for tag, n in lines if n))


def roughly(nanos: Nanos) -> Nanos:
    """For a rate, which is no one's money: to the cent, or to two figures below that."""
    return round(nanos, -min(7, max(len(str(nanos)) - 2, 0)))


def price(value: Decimal | int) -> str:
    whole, _, fraction = plain(value).lstrip("-").partition(".")
    return _notation().digits("−" if value < 0 else "", int(whole), fraction)


@cache
def icon(name: str) -> Markup:
    """One of Lucide's icons. It is decoration, so there must be words beside it."""
    return Markup(lucide(name, size=16, **{"class": "icon", "aria-hidden": "true"}))


def clip(text: str) -> Markup:
    """Someone's text in a cell. Only what is longer than most names and emails is ever cut short."""
    safe = escape(text)
    mark = f'class="clip" title="{safe}"' if len(text) > 28 else 'class="whole"'
    return Markup(f"<span {mark}>{safe}</span>")


def labelled_cells(rows: Markup, headings: list[tuple[str, str]]) -> Markup:
    """Give each cell its column's heading, which it shows when a phone makes the row a card."""
    marks = [
        f' data-label="{escape(text)}"' + (" data-corner" if "corner" in classes.split() else "")
        for text, classes in headings
    ]
    column = 0

    def mark(tag: re.Match[str]) -> str:
        nonlocal column
        column = 0 if tag[0] == "<tr" else column + 1
        return tag[0] + (marks[column - 1] if 0 < column <= len(marks) else "")

    # A cell with only spaces is made empty, so that a card can leave it out.
    # Users' text has been escaped by now, so every match is one of the template's own tags.
    return Markup(re.sub(r"<t[rdh]\b", mark, re.sub(r">\s+</td>", "></td>", str(rows))))


def moment(value: datetime, seconds: bool = False) -> Markup:
    """In the time zone of the tenant in view, and otherwise in UTC."""
    local = value.astimezone(g.access.tenant.zone if "access" in g else UTC)
    text = f"{day(local)}, {local:%H:%M}" + (f":{local:%S %Z}" if seconds else "")
    return Markup(f'<time datetime="{local.isoformat(timespec="seconds")}">{escape(text)}</time>')


def day(value: date) -> str:
    return f"{value.day} {value:%b %Y}"


def days_to(first: date, last: date) -> str:
    """A run of days, without repeating what its ends share."""
    if first == last:
        return day(last)
    if first.year != last.year:
        return f"{day(first)} – {day(last)}"
    return f"{first.day}{'' if first.month == last.month else first.strftime(' %b')} – {day(last)}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def span(value: timedelta) -> str:
    seconds = value.total_seconds()
    for unit, size in [("day", 86_400), ("hour", 3600), ("minute", 60), ("second", 1)]:
        if (count := int(seconds // size)) > 0:
            return counted(count, unit)
    return "under a second"


def share(part: int, whole: int) -> str:
    if not whole:
        return "–"
    return "<0.1%" if 0 < part / whole < 0.0005 else f"{part / whole:.1%}"


def as_json(body: dict[str, Any]) -> str:
    """An example to copy, with a line for each field."""
    fields = (f"    {json.dumps(name)}: {json.dumps(value)}" for name, value in body.items())
    return "{\n" + ",\n".join(fields) + "}"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "?", "!")) else ".")


def here(endpoint: str | None = None, **changes: Any) -> str:
    """This page's address, or another's with this query, from the first page, with changes."""
    query = {k: v for k, v in request.args.items() if not k.endswith(("before", "after", "page"))}
    query |= changes
    endpoint = endpoint or g.get("page_endpoint") or request.endpoint or ""
    # A refused form shows its page under the form's own address, which may have more segments.
    expects = current_app.url_map.is_endpoint_expecting
    path = url_for(
        endpoint, **{k: v for k, v in (request.view_args or {}).items() if expects(endpoint, k)}
    )
    return path + (f"?{text}" if (text := urlencode({k: v for k, v in query.items() if v})) else "")


def brand() -> branding.Brand:
    if "brand" not in g:
        try:
            with runtime().portal.transaction(read_only=True) as tx:
                g.brand = branding.load(tx)
        except Unavailable:
            g.brand = branding.Brand()
    found: branding.Brand = g.brand
    return found


def brand_version() -> str:
    return f"{zlib.crc32(brand().colour.encode() + (brand().logo or b'')):x}"


def install(app: Flask) -> None:
    jinja = app.jinja_env
    jinja.undefined = StrictUndefined
    jinja.trim_blocks = jinja.lstrip_blocks = True
    jinja.filters.update(
        money=money,
        money_text=money_text,
        charge=charge,
        exact=exact,
        exact_text=exact_text,
        plain_amount=format_amount,
        typed_amount=typed_amount,
        labelled_cells=labelled_cells,
        price=price,
        moment=moment,
        day=day,
        days_to=days_to,
        iso_day=date.fromisoformat,
        as_json=as_json,
        counted=counted,
        tick_text=tick_text,
        tip_lines=tip_lines,
        month=lambda value: f"{value:%B %Y}",
        period=lambda value: f"{value:%Y-%m}",
        span=span,
        share=share,
        number=lambda value: f"{value:,}",
        sentence=sentence,
        roughly=roughly,
        last_day=lambda month: next_month(month) - DAY,
        zip_with=lambda first, second: list(zip(first, second, strict=True)),
    )
    jinja.globals.update(
        here=here, clip=clip, icon=icon, brand=brand, brand_version=brand_version, runtime=runtime
    )
