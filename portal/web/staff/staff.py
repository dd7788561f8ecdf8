"""Support's pages: why was this customer charged, or refused? They only read."""

import re
from contextlib import suppress

from flask import Blueprint, render_template
from sqlalchemy import select

from engine.core.database import Tx
from engine.core.models.tenants import Tenant
from engine.core.paging import Window, page_of
from engine.core.periods import utcnow
from engine.core.plain_sql import columns
from engine.errors import Unavailable
from engine.invoicing import invoices
from engine.metering import refusals
from engine.metering.holds import Hold, UnpaidTurn
from engine.payments import topups as topup_rows
from engine.stripe_api.account import calling_stripe
from engine.tenants import tenants, wallets
from portal.accounts import search
from portal.context import runtime
from portal.web.access import Access, across_tenants, asked, for_staff, for_tenant, window

blueprint = Blueprint("staff", __name__, url_prefix="/staff")

_SHOWN = 50


def named(tx: Tx, keys: set[int]) -> dict[int, Tenant]:
    return tenants.by_keys(tx, keys)


def _payment_behind(text: str) -> str:
    """Refunds and disputes are Stripe's to know; each names the payment that we store."""
    if re.fullmatch(r"(re|pyr|dp|du)_\w+", text, re.ASCII):
        api = runtime().stripe_account.api
        with suppress(Unavailable), calling_stripe():
            found = (api.disputes if text[0] == "d" else api.refunds).retrieve(text)
            return found.payment_intent or text
    return text


@blueprint.get("/")
@for_staff()
def home() -> str:
    if query := asked("q"):
        text = _payment_behind(query[:255])
        with across_tenants(read_only=True) as tx:
            hits = search.search(tx, text)
            tenants = named(tx, {hit.tenant for hit in hits})
        return render_template("staff/search.html", hits=hits, tenants=tenants)

    # The list runs A to Z, so "older" is later in the alphabet.
    view = window()
    with across_tenants(read_only=True) as tx:
        listed = select(Tenant).order_by(Tenant.id.desc() if view.newer else Tenant.id)
        if view.cursor:
            listed = listed.where(
                Tenant.id < view.cursor if view.newer else Tenant.id > view.cursor
            )
        found = list(tx.scalars(listed.limit(view.limit + 1)))
        page = page_of(found, view, lambda tenant: tenant.id)
        keys = [tenant.key for tenant in page.rows]
        rows = tx.plain.rows(
            "SELECT tenant, postpaid, suspended, balance FROM wallets WHERE tenant = ANY (%s)",
            [keys],
        )
        unsent = tx.plain.select(
            invoices.Collection,
            "WHERE next_attempt_at IS NOT NULL AND problem IS NOT NULL LIMIT 10",
        )
        unreachable = tx.plain.column(
            """SELECT tenant FROM wallets WHERE postpaid
               AND tenant IN (SELECT tenant FROM tenants WHERE email IS NULL) LIMIT 10"""
        )
        tenants = named(tx, {*unreachable, *(each.tenant for each in unsent)})
    return render_template(
        "staff/home.html",
        page=page,
        wallets={row.tenant: row for row in rows},
        unsent=unsent,
        unreachable=set(unreachable) - {each.tenant for each in unsent},
        tenants=tenants,
    )


@blueprint.get("/tenants/<tenant>")
@for_staff()
@for_tenant()
def tenant(access: Access) -> str:
    now, event_id = utcnow(), asked("event_id")
    params = {"tenant": access.key, "event_id": event_id}
    mine = "WHERE tenant = %(tenant)s" + (" AND event_id = %(event_id)s" if event_id else "")
    with access.read() as tx:
        return render_template(
            "staff/tenant.html",
            now=now,
            wallet=wallets.standing(tx, access.key, now),
            holds=tx.plain.select(
                Hold,
                f"{mine} AND expires_at IS NOT NULL ORDER BY expires_at DESC LIMIT {_SHOWN}",
                params,
            ),
            unpaid=tx.plain.select(UnpaidTurn, f"{mine} ORDER BY place LIMIT {_SHOWN}", params),
            refusals=tx.plain.select(
                refusals.Refusal, f"{mine} ORDER BY n DESC LIMIT {_SHOWN}", params
            ),
            topups=topup_rows.page(tx, access.key, Window(10)).rows,
            customer=tx.plain.value(
                "SELECT stripe_id FROM stripe_customers WHERE tenant = %(tenant)s", params
            ),
        )


@blueprint.get("/holds")
@for_staff()
def unreported_holds() -> str:
    expired = "FROM holds WHERE expires_at <= now()"
    with across_tenants(read_only=True) as tx:
        rows = tx.plain.tuples(
            f"SELECT {columns(Hold)} {expired} ORDER BY expires_at DESC LIMIT 100"
        )
        [(count, amount)] = tx.plain.tuples(f"SELECT count(*), coalesce(sum(amount), 0) {expired}")
        holds = [Hold(*row) for row in rows]
        tenants = named(tx, {hold.tenant for hold in holds})
    return render_template(
        "staff/holds.html", holds=holds, tenants=tenants, count=count, amount=amount
    )
