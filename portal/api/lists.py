"""The operator's lists of tenants, prices and meters, and withdrawing a scheduled price."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from engine.core.models.prices import Meter, Price
from engine.core.paging import Window
from engine.core.periods import utcnow
from engine.errors import NotFound
from engine.metering.requests import Request
from engine.money import plain
from engine.pricing import listing
from engine.pricing.listing import Listed, Priced, PriceState
from engine.reporting import business
from portal.actions import prices
from portal.api import read, schemas
from portal.api.operations import Call, operation
from portal.api.schemas import Amount, Listing
from portal.context import price_book


class PriceQuery(schemas.Paging):
    source: Annotated[
        Literal["operator", "catalogue"], Meta(description="Your own prices, or the catalogue's.")
    ] = "operator"


class ListedPrice(Struct):
    """`per_million` is for a short prompt on the standard tier, and is null with `same_as`."""

    id: int
    provider: str
    model: str
    per_million: dict[str, Amount] | None
    currency: str
    same_as: schemas.SameAs | None
    effective_from: datetime
    state: PriceState


class ListedMeter(Struct):
    id: int
    event_type: str
    unit_price: Amount
    effective_from: datetime
    state: PriceState


class Withdrawn(Struct):
    withdrawn: bool


def _latest_first[Row: Priced](
    found: Sequence[Listed[Row]], query: schemas.Paging
) -> tuple[list[Listed[Row]], str | None]:
    before = Window(query.limit, query.cursor).key(1)
    rest = [each for each in found if before is None or each.row.id < before[0]]
    shown = sorted(rest, key=lambda each: -each.row.id)[: query.limit]
    return shown, str(shown[-1].row.id) if len(rest) > len(shown) else None


@operation(
    "GET /tenants", "manage", schemas.Paging, {200: Listing[schemas.Tenant]}, whole_deployment=True
)
def list_tenants(call: Call, query: schemas.Paging) -> tuple[int, Any]:
    """List tenants, by id."""
    with call.actor.within(None) as tx:
        found = business.tenants_after(tx, query.cursor, query.limit + 1)
        shown = read.tenant_views(tx, found[: query.limit])
    return 200, Listing(shown, shown[-1].id if len(found) > len(shown) else None)


@operation("GET /prices", "manage", PriceQuery, {200: Listing[ListedPrice]}, whole_deployment=True)
def list_prices(call: Call, query: PriceQuery) -> tuple[int, Any]:
    """List prices, the latest added first."""
    now, every = (
        utcnow(),
        listing.own_prices if query.source == "operator" else listing.catalogue_prices,
    )
    with call.actor.within(None) as tx:
        book = price_book(tx)
        shown, cursor = _latest_first(every(tx, book, now), query)
        standard = listing.standard_rates(tx, [each.row for each in shown], now)

    def view(price: Price, state: PriceState) -> ListedPrice:
        rates, same_as = standard.get(price.id), None
        if price.same_as_provider and price.same_as_model:
            same_as = schemas.SameAs(price.same_as_provider, price.same_as_model)
        return ListedPrice(
            price.id,
            price.provider,
            price.model,
            {kind: plain(rate) for kind, rate in rates.terms.every_rate().items()}
            if rates
            else None,
            "USD" if price.source == "catalogue" else book.currency.code,
            same_as,
            price.effective_from,
            state,
        )

    return 200, Listing([view(each.row, each.state) for each in shown], cursor)


@operation(
    "GET /meters", "manage", schemas.Paging, {200: Listing[ListedMeter]}, whole_deployment=True
)
def list_meters(call: Call, query: schemas.Paging) -> tuple[int, Any]:
    """List each meter's prices, the latest added first."""
    with call.actor.within(None) as tx:
        shown, cursor = _latest_first(listing.meters(tx, price_book(tx), utcnow()), query)
    meters = [
        ListedMeter(
            m.row.id, m.row.event_type, plain(m.row.unit_price), m.row.effective_from, m.state
        )
        for m in shown
    ]
    return 200, Listing(meters, cursor)


def _withdraw(call: Call, table: str) -> tuple[int, Any]:
    number = call.path["id"]
    if not (number.isascii() and number.isdigit() and len(number) < 10):
        raise NotFound("there is no such price")
    prices.withdraw(call.actor, table, int(number))
    return 200, Withdrawn(True)


_GIVES = {200: Withdrawn, 409: schemas.Problem}


@operation("DELETE /prices/{id}", "manage", Request, _GIVES, whole_deployment=True)
def withdraw_price(call: Call, _: Request) -> tuple[int, Any]:
    """Withdraw a scheduled price."""
    return _withdraw(call, Price.__tablename__)


@operation("DELETE /meters/{id}", "manage", Request, _GIVES, whole_deployment=True)
def withdraw_meter_price(call: Call, _: Request) -> tuple[int, Any]:
    """Withdraw a meter's scheduled price."""
    return _withdraw(call, Meter.__tablename__)
