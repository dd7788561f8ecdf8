"""Finding a tenant's usage rows, and their totals."""

from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any

import msgspec

from engine.core import ids
from engine.core.database import Tx
from engine.core.models.invoices import Invoice, Line
from engine.core.models.tenants import Tenant
from engine.core.paging import Page, Window, page_of
from engine.core.periods import DAY, next_month, start_of
from engine.core.plain_sql import columns
from engine.errors import Invalid, NotFound
from engine.metering.usage_rows import Usage
from engine.money import Nanos
from engine.pricing.cost import Extra
from engine.reporting import rollups

FIRST_DAY, LAST_DAY = date(2000, 1, 1), date(2999, 12, 31)
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)


@dataclass(frozen=True, slots=True)
class Claim:
    """The rows of one invoice line: those of its month and item, numbered in this range."""

    after: int
    upto: int
    unit_price: Decimal | None
    count: int
    amount: Nanos


@dataclass(frozen=True, slots=True)
class Filter:
    """Dates are the tenant's, both included. `item` is a model or, if `metered`, a meter."""

    start: date | None = None
    end: date | None = None
    item: str | None = None
    metered: bool | None = None
    user: str | None = None
    tag: str | None = None
    estimated: bool | None = None
    late: bool | None = None
    postpaid: bool | None = None
    event_id: str | None = None
    claim: Claim | None = None

    def params(self, tenant: Tenant) -> dict[str, Any]:
        start, end = (
            min(max(d, FIRST_DAY), LAST_DAY)
            for d in (self.start or FIRST_DAY, self.end or LAST_DAY)
        )
        claim = self.claim or Claim(0, 0, None, 0, 0)
        return {name: getattr(self, name) for name in self.__slots__ if name != "claim"} | {
            "tenant": tenant.key,
            "start": start,
            "end": end,
            "since": start_of(start, tenant.zone),
            "until": start_of(end + DAY, tenant.zone),
            "after": claim.after,
            "upto": claim.upto,
            "unit_price": claim.unit_price,
        }

    def source(self) -> tuple[str, str]:
        """SQL from FROM to the end of WHERE, with the rows as `u`; and the alias to order by."""
        lead = "g" if self.tag is not None and self.event_id is None else "u"
        tables = "usage_events u"
        where = [f"{lead}.occurred_at >= %(since)s AND {lead}.occurred_at < %(until)s"]
        if lead == "g":
            tables = f"usage_tags g JOIN {tables} ON u.tenant = g.tenant AND u.id = g.id"
            where.append("g.tenant = %(tenant)s AND g.tag = %(tag)s")
        elif self.tag is not None:
            where.append("%(tag)s = ANY (u.tags)")
        for value, column in [(self.item, "item"), (self.event_id, "event_id")]:
            if value is not None:
                where.append(f"u.{column} = %({column})s")
        if self.user is not None:
            where.append("u.end_user = %(user)s")
        for wanted, condition in [
            (self.metered, "u.meter_id IS NOT NULL"),
            (self.estimated, "u.estimated"),
            (self.late, "u.late"),
            (self.postpaid, "u.accrual_id IS NOT NULL"),
        ]:
            if wanted is not None:
                where.append(condition if wanted else f"NOT {condition}")
        if self.claim is not None:
            where.append("u.id + 0 > %(after)s AND u.id + 0 <= %(upto)s")
            where.append("u.unit_price IS NOT DISTINCT FROM %(unit_price)s")
        return f"{tables} WHERE u.tenant = %(tenant)s AND {' AND '.join(where)}", lead


def item_of(model: str | None, meter: str | None) -> tuple[str | None, bool | None]:
    """A filter's `item` and `metered`."""
    if model is not None and meter is not None:
        raise Invalid("filter by a model or by a meter, not both", "meter")
    if meter is not None:
        return meter.strip().lower(), True
    return (model.strip(), False) if model is not None else (None, None)


def of_line(previous: Invoice | None, invoice: Invoice, line: Line) -> Filter:
    late = previous is not None and line.month <= previous.period
    after = previous.cutoff if previous and late else 0
    return Filter(
        start=line.month,
        end=next_month(line.month) - DAY,
        item=line.item,
        metered=line.metered,
        late=late or None,
        postpaid=True,
        claim=Claim(after, invoice.cutoff, line.unit_price, line.count, line.amount),
    )


@dataclass(frozen=True, slots=True)
class Totals:
    count: int
    charge: Nanos
    first_day: date | None = None
    last_day: date | None = None


def totals(tx: Tx, tenant: Tenant, wanted: Filter) -> Totals:
    if wanted.claim is not None:
        return Totals(wanted.claim.count, wanted.claim.amount)
    if wanted.event_id is not None:
        rows = wanted.source()[0]
        sql = f"SELECT count(*), coalesce(sum(charge), 0), min(day), max(day) FROM {rows}"
    else:
        facet, value = {
            (False, False): ("all", "''"),
            (True, False): ("user", "%(user)s"),
            (False, True): ("tag", "%(tag)s"),
            (True, True): ("user_tag", rollups.user_and_tag("%(user)s::text", "%(tag)s::text")),
        }[wanted.user is not None, wanted.tag is not None]
        where = ["day BETWEEN %(start)s AND %(end)s", f"value = (SELECT {value})"]
        for name in ("item", "metered", "estimated", "late", "postpaid"):
            if getattr(wanted, name) is not None:
                where.append(f"{name} = %({name})s")
        sql = f"""SELECT coalesce(sum(count), 0), coalesce(sum(charge), 0), min(day), max(day)
                  FROM {rollups.facts(facet)} WHERE {" AND ".join(where)}"""
    return Totals(*tx.plain.tuples(sql, wanted.params(tenant))[0])


def page(tx: Tx, tenant: Tenant, wanted: Filter, window: Window) -> Page[Usage]:
    """By when the usage occurred."""
    source, lead = wanted.source()
    params = wanted.params(tenant) | {"limit": window.limit + 1}
    if key := window.key(2):
        params |= {"at": EPOCH + key[0] * MICROSECOND, "id": key[1]}
        source += f""" AND {lead}.occurred_at {window.beyond}= %(at)s
                       AND ({lead}.occurred_at, {lead}.id) {window.beyond} (%(at)s, %(id)s)"""
    rows = tx.plain.tuples(
        f"""SELECT {columns(Usage, "u")} FROM {source}
            ORDER BY {lead}.occurred_at {window.order}, {lead}.id {window.order} LIMIT %(limit)s""",
        params,
    )
    found = [_typed(Usage(*row)) for row in rows]
    return page_of(found, window, lambda u: f"{(u.occurred_at - EPOCH) // MICROSECOND}_{u.id}")


def page_with_totals(
    tx: Tx, tenant: Tenant, wanted: Filter, window: Window
) -> tuple[Page[Usage], Totals]:
    """The totals tell which days hold matches, so a rare match is not searched for in all."""
    total = totals(tx, tenant, wanted)
    if not total.count:
        return Page([]), total
    if total.first_day:
        wanted = replace(wanted, start=total.first_day, end=total.last_day)
    return page(tx, tenant, wanted, window), total


def items(tx: Tx, tenant: Tenant) -> list[tuple[str, bool]]:
    """The models and meters that the tenant has used, with whether each is a meter."""
    return tx.plain.tuples(
        f"""SELECT DISTINCT item, metered FROM {rollups.facts("all")} WHERE value = ''
            ORDER BY 1, 2 LIMIT 500""",
        {"tenant": tenant.key},
    )


def by_numbers(tx: Tx, tenant: int, numbers: list[int]) -> dict[int, Usage]:
    rows = tx.plain.select(
        Usage, "WHERE tenant = %s AND id = ANY (%s::bigint[])", [tenant, numbers]
    )
    return {row.id: _typed(row) for row in rows}


def get(tx: Tx, tenant: int, usage_id: str) -> Usage:
    number = ids.number(usage_id, ids.USAGE, tenant)
    if number is None or not (found := by_numbers(tx, tenant, [number])):
        raise NotFound("there is no such usage row")
    return found[number]


def _typed(row: Usage) -> Usage:
    row.extras = msgspec.convert(row.extras, list[Extra]) if row.extras else None
    return row
