"""The price book: models, meters and exchange rates."""

from collections.abc import Callable
from datetime import UTC, datetime, time

from flask import render_template

from engine.core.database import Tx
from engine.core.periods import utcnow
from engine.core.validation import check_name
from engine.pricing import changes, tiers
from engine.pricing.book import Edition, ExchangeRate, Meter, Price, versions_of
from portal.context import runtime
from portal.web import form_values
from portal.web.access import (
    across_tenants,
    asked,
    field,
    for_staff,
    form_of,
    record,
)
from portal.web.staff.admin.blueprint import blueprint, operator


@blueprint.get("/prices")
@for_staff()
def prices() -> str:
    query = (asked("q") or "").lower()
    with across_tenants(read_only=True) as tx:
        book = Edition(tx, 0)
        which = "strpos(provider || ' ' || model, %(q)s) > 0" if query else "source = 'operator'"
        found = tx.plain.select(
            Price, f"WHERE {which} ORDER BY provider, model, id DESC LIMIT 100", {"q": query}
        )
        versions = versions_of(tx, found)
        meters = tx.plain.select(Meter, "ORDER BY event_type, effective_from DESC")
        exchange = tx.plain.select(ExchangeRate, "ORDER BY effective_from DESC LIMIT 10")
    now = utcnow()
    rows = [
        (v.price, v.rates(max(now, v.effective_from).astimezone(UTC), tiers.STANDARD, 0).card)
        for v in versions
    ]
    return render_template(
        "staff/prices.html", book=book, rows=rows, meters=meters, exchange=exchange
    )


def _decimal(name: str) -> str:
    return form_values.decimal(field(name), name, runtime().deployment.currency)


def _add(what: str, detail: str, add: Callable[[Tx, datetime | None], datetime]) -> str:
    day = (
        form_values.day(field("effective_from"), "effective_from")
        if field("effective_from")
        else None
    )
    start = datetime.combine(day, time(), UTC) if day and day != utcnow().date() else None
    with across_tenants() as tx:
        start = add(tx, start)
        record(tx, f"{what} added", f"{detail} from {start.isoformat()}")
    changes.wait_until_in_force(start)
    return f"The {what} is added."


@blueprint.post("/prices")
@operator
@form_of("admin.prices")
def add_price() -> str:
    provider, model = (check_name(field(name), name) for name in ("provider", "model"))
    kinds = ["input", "output", *(kind for kind in ("cache_read", "cache_write") if field(kind))]
    rates = {kind: _decimal(kind) for kind in kinds}
    return _add(
        "price",
        f"{provider} {model} {rates}",
        lambda tx, at: changes.add_price(tx, provider, model, rates, at),
    )


@blueprint.post("/meters")
@operator
@form_of("admin.prices")
def add_meter() -> str:
    name, price = check_name(field("event_type"), "event_type"), _decimal("unit_price")
    return _add("meter", f"{name} {price}", lambda tx, at: changes.add_meter(tx, name, price, at))


@blueprint.post("/exchange-rates")
@operator
@form_of("admin.prices")
def add_exchange_rate() -> str:
    rate = _decimal("per_usd")
    return _add("exchange rate", rate, lambda tx, at: changes.add_exchange_rate(tx, rate, at))
