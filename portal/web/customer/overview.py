"""Where the money went, and when it runs out."""

import math
from collections import Counter
from dataclasses import dataclass
from datetime import date, datetime

from flask import Blueprint, render_template

from engine.core.models.tenants import Tenant
from engine.core.periods import DAY, day_of, month_of, previous_month, start_of, utcnow
from engine.invoicing import invoices
from engine.money import Nanos
from engine.payments import auto_topup
from engine.reporting import summary
from engine.reporting.summary import DayOfItem
from engine.tenants import wallets
from portal.web.access import Access, asked, for_tenant

blueprint = Blueprint("overview", __name__, url_prefix="/t/<tenant>")

SPANS = (7, 30, 90)
_SERIES = 5
_RATE_DAYS = 7

Item = tuple[str, bool]


@dataclass(frozen=True, slots=True)
class Chart:
    """`series` are the top items, then None for all the rest. `top` is the axis's end."""

    series: list[tuple[Item | None, Nanos]]
    days: list[tuple[date, list[Nanos]]]
    top: Nanos


def _chart(rows: list[DayOfItem], start: date, end: date) -> Chart:
    by_item: Counter[Item] = Counter()
    for row in rows:
        by_item[row.item, row.metered] += row.charge
    series: list[tuple[Item | None, Nanos]] = list(by_item.most_common(_SERIES))
    place = {item: index for index, (item, _) in enumerate(series)}
    if len(by_item) > _SERIES:
        series.append((None, by_item.total() - sum(amount for _, amount in series)))
    days = {start + n * DAY: [0] * len(series) for n in range((end - start).days + 1)}
    for row in rows:
        days[row.day][place.get((row.item, row.metered), _SERIES)] += row.charge
    peak = max(max(map(sum, days.values())), 10)
    unit = 10 ** (len(str(peak)) - 1)
    top = next(step * unit for step in (1, 2, 3, 4, 5, 6, 8, 10) if step * unit >= peak)
    return Chart(series, list(days.items()), top)


def _daily_rate(rows: list[DayOfItem], tenant: Tenant, now: datetime) -> Nanos:
    """The mean since the first day with usage in the last week, counting at least one day."""
    week = [row for row in rows if row.day > day_of(now, tenant.zone) - _RATE_DAYS * DAY]
    if not week:
        return 0
    elapsed = now - start_of(min(row.day for row in week), tenant.zone)
    return math.ceil(sum(row.charge for row in week) / max(elapsed / DAY, 1))


@blueprint.get("/")
@for_tenant()
def page(access: Access) -> str:
    tenant, now = access.tenant, utcnow()
    days = next((span for span in SPANS if str(span) == asked("days")), 30)
    today = day_of(now, tenant.zone)
    start, users_since = today - (days - 1) * DAY, previous_month(month_of(today))
    with access.read() as tx:
        wallet = wallets.standing(tx, access.key, now)
        rows = summary.by_day_and_item(tx, tenant, start, today)
        top_users = summary.top_users(tx, tenant, users_since, _SERIES + 1)
        rule = auto_topup.rule_of(tx, access.key)
        late = [each for each in invoices.standings(tx, access.key, now) if each.overdue]
    rate = _daily_rate(rows, tenant, now)
    return render_template(
        "tenant/overview.html",
        wallet=wallet,
        chart=_chart(rows, start, today),
        spans=SPANS,
        days=days,
        start=start,
        rate=rate,
        days_left=max(wallet.available - wallet.unpaid, 0) // rate if rate else None,
        top_users=top_users,
        users_since=users_since,
        rule=rule,
        overdue=late[0].invoice.period if late else None,
    )
