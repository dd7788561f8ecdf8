"""Finding a tenant's usage rows, by when they occurred."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from sqlalchemy import BigInteger, Select, asc, desc, literal, select, tuple_, union_all
from sqlalchemy.orm import aliased

from engine.core import ids
from engine.core.database import Tx
from engine.core.models.books import Usage
from engine.core.models.tenants import Tenant
from engine.core.paging import Page, Window, page_of
from engine.core.queries import among, read_only
from engine.errors import NotFound
from engine.reporting import summary, sums
from engine.reporting.filters import Filter, off_index

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_HOW_CHARGED = (
    *("reported_at", "cost", "markup", "minimum", "per_usd", "reported_usd", "rate_id"),
    *("price_id", "extras", "cap", "prompt_bytes", "completion_bytes", "unit_price"),
)


def in_order(
    tenant: Tenant, wanted: Filter, window: Window, upto: int | None = None
) -> Select[Usage]:
    """The window's rows and one more, of those numbered up to `upto`."""
    direction, limit = asc if window.newer else desc, window.limit + 1
    if wanted.items is not None and len(wanted.items) > 1:
        # Each spelling of a model is a run of its own in the index, so the runs are merged.
        runs = [in_order(tenant, replace(wanted, items=(i,)), window, upto) for i in wanted.items]
        merged = aliased(Usage, union_all(*runs).subquery())
        order = direction(merged.occurred_at), direction(merged.id)
        return select(merged).order_by(*order).limit(limit)

    rows, lead = wanted.matching(tenant), wanted.lead
    if upto is not None:
        rows = rows.where(off_index(Usage.id) <= upto)
    if key := window.key(2):
        at = _EPOCH + key[0] * _MICROSECOND
        row, edge = (
            tuple_(lead.occurred_at, lead.id),
            tuple_(literal(at), literal(key[1], BigInteger)),
        )
        # The index has the time but not the number, so it needs the first condition.
        if window.newer:
            rows = rows.where(lead.occurred_at >= at, row > edge)
        else:
            rows = rows.where(lead.occurred_at <= at, row < edge)
    return rows.order_by(direction(lead.occurred_at), direction(lead.id)).limit(limit)


def by_shortest_index(tx: Tx, tenant: Tenant, wanted: Filter) -> Filter:
    """The same filter, led by its tag only if no other index has fewer rows to go through. The
    rollups know that for this tenant, and the planner only for all tenants together."""
    dates = Filter(wanted.start, wanted.end)
    indexed = ("user", "items", "estimated", "late")
    others = [
        replace(dates, **{name: asked}) for name in indexed if (asked := getattr(wanted, name))
    ]
    if wanted.lead is Usage or not others:
        return wanted

    def count(rows: Filter) -> int:
        return sum(each.events for each in sums.sums(tx, tenant, rows, "day"))

    tagged = count(replace(dates, tag=wanted.tag))
    return replace(wanted, tag_leads=all(tagged <= count(other) for other in others))


def page(tx: Tx, tenant: Tenant, wanted: Filter, window: Window) -> Page[Usage]:
    """The rows come without how their charges were made, which would take as long again to load."""
    rows = in_order(tenant, by_shortest_index(tx, tenant, wanted), window)
    found = read_only(tx, rows, *_HOW_CHARGED)
    return page_of(found, window, lambda row: cursor_at(row.occurred_at, row.id))


def cursor_at(occurred_at: datetime, number: int) -> str:
    return f"{(occurred_at - _EPOCH) // _MICROSECOND}_{number}"


def page_within(
    tx: Tx, tenant: Tenant, wanted: Filter, totals: summary.Totals, window: Window
) -> Page[Usage]:
    """The filter's totals tell which days hold matches, so a rare match is not sought in all."""
    if not totals.count:
        return Page([])
    if totals.days:
        wanted = replace(wanted, start=min(totals.days), end=max(totals.days))
    return page(tx, tenant, wanted, window)


def by_numbers(tx: Tx, tenant_key: int, numbers: Iterable[int]) -> dict[int, Usage]:
    found = select(Usage).where(Usage.tenant_key == tenant_key, among(Usage.id, numbers))
    return {row.id: row for row in tx.scalars(found)}


def get(tx: Tx, tenant_key: int, usage_id: str) -> Usage:
    number = ids.number(usage_id, ids.USAGE, tenant_key)
    if number is None or not (found := by_numbers(tx, tenant_key, [number])):
        raise NotFound("there is no such usage row")
    return found[number]
