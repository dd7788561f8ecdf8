"""How templates show money, times and links."""

import zlib
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import cache
from typing import Any
from urllib.parse import urlencode

from babel.numbers import get_currency_symbol
from flask import Flask, g, request, url_for
from jinja2 import StrictUndefined
from markupsafe import Markup, escape

from engine.core.periods import DAY, next_month
from engine.errors import Unavailable
from engine.money import UNIT, Nanos, format_amount, plain
from portal.accounts import branding
from portal.context import runtime


@cache
def _symbol(code: str) -> str:
    symbol = get_currency_symbol(code, "en_US")
    return symbol + "\N{NO-BREAK SPACE}" if symbol[-1].isalpha() else symbol


def _parts(amount: str, signed: bool) -> tuple[str, str]:
    """The amount down to its cents, and the digits beyond them."""
    currency = runtime().deployment.currency
    sign = "−" if amount.startswith("-") else "+" if signed and amount.strip("0.") else ""
    whole, _, fraction = amount.lstrip("-").partition(".")
    head = f"{sign}{_symbol(currency.code)}{int(whole):,}"
    if currency.step == UNIT:
        return head, f".{fraction}".rstrip("0").rstrip(".")
    return f"{head}.{fraction[:2]:0<2}", fraction[2:]


def money_text(nanos: Nanos) -> str:
    return "".join(_parts(format_amount(nanos), False))


def money(nanos: Nanos, signed: bool = False) -> Markup:
    """Always exact. Digits beyond the cent are quieter, unless they are all there is."""
    head, tail = _parts(format_amount(nanos), signed)
    tag = "b" if abs(nanos) < UNIT // 100 else "i"
    return Markup(f'<span class="money">{escape(head)}<{tag}>{tail}</{tag}></span>')


def roughly(nanos: Nanos) -> Nanos:
    """For a rate, which is no one's money: to the cent, or to two figures below that."""
    return round(nanos, -min(7, max(len(str(nanos)) - 2, 0)))


def price(value: Decimal | int) -> str:
    return "".join(_parts(plain(value), False))


def moment(value: datetime, seconds: bool = False) -> Markup:
    """In the time zone of the tenant in view, and otherwise in UTC."""
    local = value.astimezone(g.access.tenant.zone if "access" in g else UTC)
    text = f"{day(local)}, {local:%H:%M}" + (f":{local:%S %Z}" if seconds else "")
    return Markup(f'<time datetime="{local.isoformat(timespec="seconds")}">{escape(text)}</time>')


def day(value: date) -> str:
    return f"{value.day} {value:%b %Y}"


def span(value: timedelta) -> str:
    seconds = value.total_seconds()
    for unit, size in [("day", 86_400), ("hour", 3600), ("minute", 60), ("second", 1)]:
        if (count := int(seconds // size)) > 0:
            return f"{count:,} {unit}{'s' if count > 1 else ''}"
    return "under a second"


def share(part: int, whole: int) -> str:
    return f"{part / whole:.1%}" if whole else "–"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "?")) else ".")


def here(endpoint: str | None = None, **changes: Any) -> str:
    """This page's address, or another's with this query, from the first page, with changes."""
    query = {k: v for k, v in request.args.items() if k not in ("before", "after")} | changes
    endpoint = endpoint or g.get("page_endpoint") or request.endpoint or ""
    path = url_for(endpoint, **(request.view_args or {}))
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
        plain_amount=format_amount,
        price=price,
        moment=moment,
        day=day,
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
    jinja.globals.update(here=here, brand=brand, brand_version=brand_version, runtime=runtime)
