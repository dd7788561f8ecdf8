"""How templates show times, names and links. `amounts` writes money."""

import calendar
import json
import re
import zlib
from datetime import UTC, date, datetime, timedelta
from functools import cache
from typing import Any
from urllib.parse import urlencode

from flask import Flask, current_app, g, request, url_for
from jinja2 import StrictUndefined
from lucide.jinja import lucide
from markupsafe import Markup, escape

from engine.core.periods import DAY, next_month
from engine.errors import Unavailable
from engine.money import Currency, format_amount
from portal.accounts import branding
from portal.context import runtime
from portal.form_values import typed_amount
from portal.web import amounts

# `strftime` takes longer than all the rest of a table's cell.
_MONTHS = list(calendar.month_abbr)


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
    access = g.get("access")
    local = value.astimezone(access.tenant.zone if access else UTC)
    stamp = local.isoformat(timespec="seconds")
    time = f"{stamp[11:19]} {escape(local.tzname())}" if seconds else stamp[11:16]
    return Markup(f'<time datetime="{stamp}">{day(local)}, {time}</time>')


def day(value: date) -> str:
    return f"{value.day} {_MONTHS[value.month]} {value.year}"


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
    page, query = _page_and_query()
    path, query = _path(endpoint) if endpoint else page, query | changes
    return path + (f"?{text}" if (text := urlencode({k: v for k, v in query.items() if v})) else "")


def _page_and_query() -> tuple[str, dict[str, str]]:
    """A page has dozens of links to itself, so these are worked out once."""
    if "here" not in g:
        paging = "before", "after", "page"
        query = {k: v for k, v in request.args.items() if not k.endswith(paging)}
        g.here = _path(g.get("page_endpoint") or request.endpoint or ""), query
    found: tuple[str, dict[str, str]] = g.here
    return found


def _path(endpoint: str) -> str:
    # A refused form shows its page under the form's own address, which may have more segments.
    expects = current_app.url_map.is_endpoint_expecting
    segments = request.view_args or {}
    return url_for(endpoint, **{k: v for k, v in segments.items() if expects(endpoint, k)})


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


def install(app: Flask, currency: Currency) -> None:
    jinja, notation = app.jinja_env, amounts.notation(currency)
    jinja.undefined = StrictUndefined
    jinja.trim_blocks = jinja.lstrip_blocks = True
    jinja.filters.update(
        money=notation.money,
        money_text=notation.money_text,
        charge=notation.charge,
        exact=notation.exact,
        exact_text=notation.exact_text,
        plain_amount=format_amount,
        typed_amount=typed_amount,
        labelled_cells=labelled_cells,
        price=notation.price,
        moment=moment,
        day=day,
        days_to=days_to,
        iso_day=date.fromisoformat,
        as_json=as_json,
        counted=counted,
        tick_text=notation.tick_text,
        month=lambda value: f"{value:%B %Y}",
        period=lambda value: f"{value:%Y-%m}",
        span=span,
        share=share,
        number=lambda value: f"{value:,}",
        sentence=sentence,
        roughly=amounts.roughly,
        last_day=lambda month: next_month(month) - DAY,
        zip_with=lambda first, second: list(zip(first, second, strict=True)),
    )
    jinja.globals.update(
        here=here, clip=clip, icon=icon, brand=brand, brand_version=brand_version, runtime=runtime
    )
