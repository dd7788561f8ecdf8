"""Reports across all tenants."""

from typing import Annotated, Any

from msgspec import Meta, Struct, defstruct
from msgspec.structs import astuple

from engine.core.periods import parse_month, utcnow
from engine.money import format_amount
from engine.month_end import report
from engine.month_end.report import Figures
from portal.api import schemas
from portal.api.operations import Call, operation
from portal.context import runtime


class MonthQuery(schemas.Paging, kw_only=True):
    month: Annotated[str, Meta(description="A month in UTC.", examples=["2026-12"])]


_AMOUNTS = [(name, schemas.Amount) for name in report.NAMES]
MonthEndRow: Any = defstruct("MonthEndRow", [("tenant", str), *_AMOUNTS])
MonthEndTotal: Any = defstruct("MonthEndTotal", _AMOUNTS)


class MonthEnd(Struct):
    """`total` covers every page. Once `ended` is true, the figures never change."""

    month: str
    ended: bool
    total: MonthEndTotal
    data: list[MonthEndRow]
    next: str | None


def _amounts(figures: Figures) -> list[str]:
    return [format_amount(amount) for amount in astuple(figures)]


@operation("GET /reports/month-end", "manage", MonthQuery, {200: MonthEnd}, whole_deployment=True)
def get_month_end(_: Call, query: MonthQuery) -> tuple[int, Any]:
    """Get each tenant's credit and receivables over a month, by posting time in UTC."""
    month = parse_month(query.month, "month")
    with runtime().reports.transaction(staff=True, read_only=True, snapshot=True) as tx:
        found = report.of_month(tx, month, utcnow())
    rest = [name for name in found.tenants if name > (query.cursor or "")]
    rows = [MonthEndRow(name, *_amounts(found.tenants[name])) for name in rest[: query.limit]]
    cursor = rows[-1].tenant if len(rest) > len(rows) else None
    return 200, MonthEnd(
        f"{month:%Y-%m}", found.ended, MonthEndTotal(*_amounts(found.total)), rows, cursor
    )
