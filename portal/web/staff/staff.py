"""The staff's first page, the tenants, and support's view of one. They only read."""

from contextlib import AbstractContextManager
from functools import partial

from flask import Blueprint, render_template

from engine.core.database import Tx
from engine.core.paging import Window
from engine.core.periods import month_of, parse_month, previous_month, utcnow
from engine.errors import Invalid
from engine.invoicing import invoices
from engine.payments import topups
from engine.reporting import business, revenue, unsettled
from engine.stripe_api import customers, records
from engine.tenants import tenants, wallets
from portal.context import absolute, price_book, runtime
from portal.support import attention, first_steps, search
from portal.web import amounts, charts
from portal.web.access import Access, across_tenants, asked, for_staff, for_tenant
from portal.web.listing import numbered

blueprint = Blueprint("staff", __name__, url_prefix="/staff")

_TOP_TENANTS = 8


def snapshot() -> AbstractContextManager[Tx]:
    return runtime().reports.transaction(staff=True, read_only=True, snapshot=True)


def _search(query: str) -> str:
    text = records.payment_behind(runtime().stripe_account, query[:255])
    with across_tenants(read_only=True) as tx:
        page = numbered(partial(search.search, tx, text), 25)
        named = tenants.by_keys(tx, {hit.tenant_key for hit in page.rows if hit.tenant_key})
    return render_template("staff/search.html", page=page, tenants=named)


@blueprint.get("/")
@for_staff()
def home() -> str:
    if query := asked("q"):
        return _search(query)
    now = utcnow()
    month, money = month_of(now.date()), amounts.notation(runtime().deployment.currency)
    with snapshot() as tx:
        reader = revenue.RevenueReader(tx)
        months = {parse_month(row.key): row for row in reader.by_month()}
        accounts = business.Accounts(tx, reader, month)
        return render_template(
            "staff/home.html",
            concerns=numbered(partial(attention.concerns, tx, now, money.money_text), 8),
            this_month=months.get(month),
            last_month=months.get(previous_month(month)),
            month=month,
            chart=charts.of_revenue(months, month) if months else None,
            steps=None if months else first_steps.progress(tx),
            base_url=absolute(""),
            unspent=revenue.unspent_credit(tx),
            debts=accounts.debts,
            accounts=accounts.largest(_TOP_TENANTS),
        )


@blueprint.get("/tenants")
@for_staff()
def tenant_list() -> str:
    sort = asked("sort") or "id"
    order, descending = sort.removeprefix("-"), sort.startswith("-")
    if order not in business.ORDERS:
        raise Invalid(f"tenants can be sorted by {', '.join(business.ORDERS)}", "sort")
    month = month_of(utcnow().date())
    with snapshot() as tx:
        accounts = business.Accounts(tx, revenue.RevenueReader(tx), month)
        page = numbered(partial(accounts.listed, order, descending), 50)
    return render_template("staff/tenants.html", page=page, sort=sort)


@blueprint.get("/tenants/<tenant>")
@for_staff()
@for_tenant()
def tenant(access: Access) -> str:
    now = utcnow()
    with access.read() as tx:
        which = tx, access.key, asked("event_id")
        return render_template(
            "staff/tenant.html",
            now=now,
            wallet=wallets.standing(tx, access.key, now),
            owing=[each for each in invoices.standings(tx, access.key, now) if each.owed],
            refusals=numbered(partial(unsettled.refusals, *which), 25, "refusals_page"),
            holds=numbered(partial(unsettled.holds, *which), 10, "holds_page"),
            unpaid=numbered(partial(unsettled.unpaid_turns, *which), 10, "unpaid_page"),
            topups=topups.page(tx, access.key, Window(5)).rows,
            customer=customers.stored(tx, access.key),
            cards=[(name, name) for name in price_book(tx).cards],
        )


@blueprint.get("/holds")
@for_staff()
def unreported_holds() -> str:
    now = utcnow()
    with across_tenants(read_only=True) as tx:
        page = numbered(partial(unsettled.unreported_holds, tx, now), 50)
        count, amount = unsettled.unreported_total(tx, now)
        named = tenants.by_keys(tx, {hold.tenant_key for hold in page.rows})
    return render_template("staff/holds.html", page=page, tenants=named, count=count, amount=amount)
