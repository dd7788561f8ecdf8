"""The price book: all staff read it, and operators add to it."""

from datetime import UTC, datetime, time

from flask import render_template

from engine.core.periods import utcnow
from engine.metering import uncharged
from engine.pricing import listing
from engine.pricing.book import Edition
from engine.usage.counts import LABELS
from portal.actions import prices as actions
from portal.context import runtime
from portal.web import form_values
from portal.web.access import across_tenants, actor, asked, field, for_staff, form_of
from portal.web.staff.admin.blueprint import blueprint, operator


@blueprint.get("/prices")
@for_staff()
def prices() -> str:
    now = utcnow()
    with across_tenants(read_only=True) as tx:
        return render_template(
            "staff/prices.html",
            book=Edition(tx, 0),
            rows=listing.prices(tx, asked("q") or "", now),
            meters=listing.meters(tx),
            exchange=listing.exchange_rates(tx),
            labels=LABELS,
            uncharged=uncharged.recent(tx, now),
        )


def _decimal(name: str) -> str:
    return form_values.decimal(field(name), name, runtime().deployment.currency)


def _start() -> datetime | None:
    """Today, like an empty field, means now."""
    typed = field("effective_from")
    day = form_values.day(typed, "effective_from") if typed else None
    return datetime.combine(day, time(), UTC) if day and day != utcnow().date() else None


@blueprint.post("/prices")
@operator
@form_of("admin.prices")
def add_price() -> str:
    kinds = ["input", "output", *(kind for kind in ("cache_read", "cache_write") if field(kind))]
    rates = {kind: _decimal(kind) for kind in kinds}
    actions.add_price(
        actor(), field("provider"), field("model"), rates, _start(), flat=bool(field("flat"))
    )
    return "The price is added."


@blueprint.post("/prices/same-as")
@operator
@form_of("admin.prices")
def add_same_as() -> str:
    same_as = field("same_as_provider"), field("same_as_model")
    actions.add_same_as(actor(), field("alias_provider"), field("alias"), same_as, _start())
    return "The price is added."


@blueprint.post("/meters")
@operator
@form_of("admin.prices")
def add_meter() -> str:
    actions.add_meter(actor(), field("event_type"), _decimal("unit_price"), _start())
    return "The meter is added."


@blueprint.post("/exchange-rates")
@operator
@form_of("admin.prices")
def add_exchange_rate() -> str:
    actions.add_exchange_rate(actor(), _decimal("per_usd"), _start())
    return "The exchange rate is added."
