"""The price book: all staff read it, and operators add to it."""

from collections.abc import Sequence
from datetime import UTC, datetime, time

from flask import render_template

from engine.core.periods import utcnow
from engine.metering import uncharged
from engine.pricing import listing
from engine.pricing.listing import Listed, Priced, PriceState
from engine.usage.counts import LABELS
from portal import form_values
from portal.actions import prices as actions
from portal.context import price_book, runtime
from portal.web.access import across_tenants, actor, asked, field, for_staff, form_of
from portal.web.formats import day
from portal.web.listing import numbered_from
from portal.web.staff.admin.blueprint import blueprint, operator

_ROWS_A_PAGE = 25
_SECTIONS = {
    "current": [PriceState.IN_FORCE],
    "scheduled": [PriceState.SCHEDULED],
    "past": [PriceState.PAST, PriceState.WITHDRAWN],
}


@blueprint.get("/prices")
@for_staff()
def prices() -> str:
    now, text = utcnow(), (asked("q") or "")[:600]
    with across_tenants(read_only=True) as tx:
        book = price_book(tx)
        found = listing.search(tx, book, text, now) if text else listing.own_prices(tx, book, now)
        pages = {
            name: numbered_from(
                [e for e in found if e.state in states], _ROWS_A_PAGE, f"{name}_page"
            )
            for name, states in _SECTIONS.items()
        }
        shown = [each.row for page in pages.values() for each in page.rows]
        return render_template(
            "staff/prices.html",
            book=book,
            now=now,
            pages=pages,
            rates=listing.standard_rates(tx, shown, now),
            billed_as=listing.billed_as(tx, book, text, now) if text else [],
            meters=numbered_from(listing.meters(tx, book, now), _ROWS_A_PAGE, "meters_page"),
            exchange=numbered_from(listing.exchange_rates(tx, book, now), 10, "exchange_page"),
            labels=LABELS,
            uncharged=uncharged.recent(tx, now),
        )


@blueprint.post(
    "/<any(prices, meters, exchange_rates):table>/<int(max=2147483647):price_id>/withdraw"
)
@operator
@form_of("admin.prices")
def withdraw_price(table: str, price_id: int) -> str:
    actions.withdraw(actor(), table, price_id)
    return "The scheduled price is withdrawn."


def _added[Row: Priced](start: datetime, listed: Sequence[Listed[Row]]) -> str:
    """What a price that starts then now means, among the others of its model or meter."""
    ours = max(listed, key=lambda each: each.row.id)
    said = f"The price is scheduled for {day(start)}."
    if ours.state != PriceState.SCHEDULED:
        early = ": a first price also covers the time before its date" if start > utcnow() else ""
        said = f"The price is in force now{early}."
    scheduled = (each.row.effective_from for each in listed if each.state == PriceState.SCHEDULED)
    if later := [at for at in scheduled if at > start]:
        said += f" Another replaces it on {day(min(later))}, unless you withdraw that one."
    return said


def _price_added(provider: str, model: str, start: datetime) -> str:
    with across_tenants(read_only=True) as tx:
        own = listing.own_prices(tx, price_book(tx), utcnow())
    name = provider.lower(), model.lower()
    return _added(start, [each for each in own if (each.row.provider, each.row.model) == name])


def _decimal(name: str) -> str:
    return form_values.decimal(field(name), name, runtime().deployment.currency)


def _start() -> datetime | None:
    """Today, like an empty field, means now."""
    typed = field("effective_from")
    first = form_values.day(typed, "effective_from") if typed else None
    return datetime.combine(first, time(), UTC) if first and first != utcnow().date() else None


@blueprint.post("/prices")
@operator
@form_of("admin.prices")
def add_price() -> str:
    kinds = ["input", "output", *(kind for kind in ("cache_read", "cache_write") if field(kind))]
    rates = {kind: _decimal(kind) for kind in kinds}
    name = field("provider"), field("model")
    start = actions.add_price(actor(), *name, rates, _start(), flat=bool(field("flat")))
    return _price_added(*name, start)


@blueprint.post("/prices/same-as")
@operator
@form_of("admin.prices")
def add_same_as() -> str:
    same_as = field("same_as_provider"), field("same_as_model")
    name = field("alias_provider"), field("alias")
    return _price_added(*name, actions.add_same_as(actor(), *name, same_as, _start()))


@blueprint.post("/meters")
@operator
@form_of("admin.prices")
def add_meter() -> str:
    name = field("event_type")
    start = actions.add_meter(actor(), name, _decimal("unit_price"), _start())
    with across_tenants(read_only=True) as tx:
        meters = listing.meters(tx, price_book(tx), utcnow())
    return _added(start, [each for each in meters if each.row.event_type == name.lower()])


@blueprint.post("/exchange-rates")
@operator
@form_of("admin.prices")
def add_exchange_rate() -> str:
    start = actions.add_exchange_rate(actor(), _decimal("per_usd"), _start())
    with across_tenants(read_only=True) as tx:
        return _added(start, listing.exchange_rates(tx, price_book(tx), utcnow()))
