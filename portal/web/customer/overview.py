"""What is left or owed, and where the money went."""

import math
from collections.abc import Mapping
from datetime import date, datetime

from flask import Blueprint, render_template

from engine.core.models.tenants import Tenant
from engine.core.periods import DAY, day_of, start_of, utcnow
from engine.invoicing import invoices
from engine.money import Nanos
from engine.payments import auto_topup
from engine.reporting import summary
from engine.reporting.filters import Filter
from portal.web import charts
from portal.web.access import Access, asked, for_tenant
from portal.web.customer import usage_filters

blueprint = Blueprint("overview", __name__, url_prefix="/t/<tenant>")

SPANS = (7, 30, 90)
_RATE_DAYS = 7
_TOP_USERS = charts.NAMED_SERIES + 1


def _daily_rate(days: Mapping[date, Nanos], tenant: Tenant, now: datetime) -> Nanos:
    """The mean since the first day with usage in the last week, counting at least one day."""
    week = [day for day in days if day > day_of(now, tenant.zone) - _RATE_DAYS * DAY]
    if not week:
        return 0
    elapsed = now - start_of(min(week), tenant.zone)
    return math.ceil(sum(days[day] for day in week) / max(elapsed / DAY, 1))


@blueprint.get("/")
@for_tenant()
def page(access: Access) -> str:
    tenant, now = access.tenant, utcnow()
    days = next((span for span in SPANS if str(span) == asked("days")), 30)
    today = day_of(now, tenant.zone)
    start = today - (days - 1) * DAY
    period = Filter(start, today)
    with access.read() as tx:
        auto = auto_topup.standing(tx, tenant, now)
        owing = [each for each in invoices.standings(tx, access.key, now) if each.owed]
        names = usage_filters.names_of(tx, access)
        by_model = summary.Breakdown(tx, tenant, names, period, "model")
        totals, models = by_model.totals(), by_model.ranked()
        chart = charts.of_breakdown(by_model, models, totals.days, start, today)
        users = summary.top_users(tx, tenant, period, _TOP_USERS)
    rate = _daily_rate(totals.days, tenant, now)
    return render_template(
        "tenant/overview.html",
        wallet=auto.wallet,
        auto=auto,
        owing=owing,
        spans=SPANS,
        days=days,
        dates={"from": start, "to": today},
        totals=totals,
        ever_used=bool(names.canonical),
        chart=chart,
        models=models,
        users=users,
        rate=rate,
        days_left=max(auto.wallet.available - auto.wallet.unpaid, 0) // rate if rate else None,
    )
