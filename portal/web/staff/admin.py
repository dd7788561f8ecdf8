"""The operator's settings. Nothing here moves money."""

from collections.abc import Callable
from datetime import UTC, datetime, time

from flask import Blueprint, Response, make_response, render_template, request

from engine.core.database import Tx
from engine.core.paging import page_of
from engine.core.periods import utcnow
from engine.core.validation import check_name
from engine.errors import Invalid
from engine.pricing import changes, tiers
from engine.pricing.book import Edition, ExchangeRate, Meter, Price, versions_of
from engine.tenants import tenants
from portal.accounts import branding, keys
from portal.context import runtime
from portal.notifications import outbox
from portal.web import form_values, people
from portal.web.access import (
    Access,
    across_tenants,
    asked,
    field,
    for_staff,
    for_tenant,
    form_of,
    record,
    see,
    window,
)
from portal.web.formats import brand
from portal.web.staff.staff import named

blueprint = Blueprint("admin", __name__, url_prefix="/staff")
operator = for_staff("operator")


@blueprint.get("/new-tenant")
@operator
def new_tenant() -> str:
    return render_template("staff/new_tenant.html")


@blueprint.post("/new-tenant")
@operator
@form_of("admin.new_tenant")
def create_tenant() -> Response:
    with across_tenants() as tx:
        tenant, created = tenants.create(
            tx,
            field("id"),
            field("name"),
            postpaid=field("billing") == "postpaid",
            timezone=field("timezone") or "UTC",
            email=field("email") or None,
        )
        if created:
            record(tx, "tenant created", field("billing"), tenant.key)
    return see("staff.tenant", tenant=tenant.id)


@blueprint.post("/tenants/<tenant>/details")
@operator
@for_tenant()
@form_of("staff.tenant")
def change_tenant(access: Access) -> str:
    if field("billing") not in ("prepaid", "postpaid"):
        raise Invalid("billing must be prepaid or postpaid", "billing")
    with access.write() as tx:
        tenants.set_postpaid(tx, access.tenant, field("billing") == "postpaid")
        tenants.rename(tx, access.tenant, field("name"))
        tenants.set_email(tx, access.tenant, field("email"))
        access.record(tx, "tenant changed", ", ".join(map(field, ("name", "billing", "email"))))
    return "Saved."


@blueprint.post("/tenants/<tenant>/suspension")
@operator
@for_tenant()
@form_of("staff.tenant")
def suspend(access: Access) -> str:
    suspended = field("suspended") == "yes"
    with access.write() as tx:
        tenants.set_suspended(tx, access.tenant, suspended)
        access.record(tx, "tenant suspended" if suspended else "tenant resumed")
    return "New holds are refused." if suspended else "The tenant is active again."


def _keys(new_key: str | None = None) -> str:
    view = window()
    beyond = f"AND (created_at, id) {view.beyond} (SELECT created_at, id FROM api_keys WHERE id = %(id)s)"
    with across_tenants(read_only=True) as tx:
        found = tx.plain.select(
            keys.StoredKey,
            f"""WHERE revoked_at IS NULL {beyond if view.cursor else ""}
                ORDER BY created_at {view.order}, id {view.order} LIMIT {view.limit + 1:d}""",
            {"id": view.cursor},
        )
        names = named(tx, {key.tenant for key in found if key.tenant})
    page = page_of(found, view, lambda key: key.id)
    return render_template("staff/keys.html", page=page, tenants=names, new_key=new_key)


@blueprint.get("/keys")
@operator
def key_list() -> str:
    return _keys()


@blueprint.post("/keys")
@operator
@form_of("admin.key_list")
def create_key() -> Response:
    scopes = request.form.getlist("scope")
    with across_tenants() as tx:
        tenant = tenants.get(tx, field("tenant")) if field("tenant") else None
        secret = keys.create(tx, field("name"), scopes, tenant)
        record(
            tx,
            "key created",
            f"{keys.id_of(secret)} {' '.join(scopes)}",
            tenant.key if tenant else None,
        )
    return make_response(_keys(secret))


@blueprint.post("/keys/<key_id>/revoke")
@operator
@form_of("admin.key_list")
def revoke_key(key_id: str) -> str:
    with across_tenants() as tx:
        keys.revoke(tx, key_id)
        record(tx, "key revoked", key_id)
    return "The key is revoked. It stops working within five seconds."


@blueprint.get("/prices")
@for_staff()
def prices() -> str:
    query = (asked("q") or "").lower()
    with across_tenants(read_only=True) as tx:
        book = Edition(tx, 0)
        which = "strpos(provider || ' ' || model, %(q)s) > 0" if query else "source = 'operator'"
        found = tx.plain.select(
            Price, f"WHERE {which} ORDER BY provider, model, id DESC LIMIT 100", {"q": query}
        )
        versions = versions_of(tx, found)
        meters = tx.plain.select(Meter, "ORDER BY event_type, effective_from DESC")
        exchange = tx.plain.select(ExchangeRate, "ORDER BY effective_from DESC LIMIT 10")
    now = utcnow()
    rows = [
        (v.price, v.rates(max(now, v.effective_from).astimezone(UTC), tiers.STANDARD, 0).card)
        for v in versions
    ]
    return render_template(
        "staff/prices.html", book=book, rows=rows, meters=meters, exchange=exchange
    )


def _decimal(name: str) -> str:
    return form_values.decimal(field(name), name, runtime().deployment.currency)


def _add(what: str, detail: str, add: Callable[[Tx, datetime | None], datetime]) -> str:
    day = (
        form_values.day(field("effective_from"), "effective_from")
        if field("effective_from")
        else None
    )
    start = datetime.combine(day, time(), UTC) if day and day != utcnow().date() else None
    with across_tenants() as tx:
        start = add(tx, start)
        record(tx, f"{what} added", f"{detail} from {start.isoformat()}")
    changes.wait_until_in_force(start)
    return f"The {what} is added."


@blueprint.post("/prices")
@operator
@form_of("admin.prices")
def add_price() -> str:
    provider, model = (check_name(field(name), name) for name in ("provider", "model"))
    kinds = ["input", "output", *(kind for kind in ("cache_read", "cache_write") if field(kind))]
    rates = {kind: _decimal(kind) for kind in kinds}
    return _add(
        "price",
        f"{provider} {model} {rates}",
        lambda tx, at: changes.add_price(tx, provider, model, rates, at),
    )


@blueprint.post("/meters")
@operator
@form_of("admin.prices")
def add_meter() -> str:
    name, price = check_name(field("event_type"), "event_type"), _decimal("unit_price")
    return _add("meter", f"{name} {price}", lambda tx, at: changes.add_meter(tx, name, price, at))


@blueprint.post("/exchange-rates")
@operator
@form_of("admin.prices")
def add_exchange_rate() -> str:
    rate = _decimal("per_usd")
    return _add("exchange rate", rate, lambda tx, at: changes.add_exchange_rate(tx, rate, at))


@blueprint.get("/people")
@operator
def staff_list() -> str:
    return render_template("staff/people.html", **people.listing(None))


@blueprint.post("/people/invitations")
@operator
@form_of("admin.staff_list")
def invite() -> str:
    return people.invite(None)


@blueprint.post("/people/invitations/withdraw")
@operator
@form_of("admin.staff_list")
def withdraw() -> str:
    return people.withdraw(None)


@blueprint.post("/people/<int(max=2147483647):user_id>")
@operator
@form_of("admin.staff_list")
def change(user_id: int) -> str:
    return people.change(None, user_id)


def _webhooks(new: outbox.Endpoint | None = None) -> str:
    view = window()
    beyond = f"WHERE id {view.beyond} {key[0]:d}" if (key := view.key(1)) else ""
    with across_tenants(read_only=True) as tx:
        endpoints = {e.id: e for e in tx.plain.select(outbox.Endpoint, "ORDER BY created_at")}
        found = tx.plain.select(
            outbox.Message, f"{beyond} ORDER BY id {view.order} LIMIT {view.limit + 1:d}"
        )
    page = page_of(found, view, lambda message: str(message.id))
    return render_template("staff/webhooks.html", endpoints=endpoints, page=page, new=new)


@blueprint.get("/webhooks")
@operator
def webhooks() -> str:
    return _webhooks()


@blueprint.post("/webhooks")
@operator
@form_of("admin.webhooks")
def add_endpoint() -> Response:
    with across_tenants() as tx:
        endpoint = outbox.add_endpoint(tx, field("url"))
        record(tx, "webhook endpoint added", endpoint.id)
    return make_response(_webhooks(endpoint))


@blueprint.post("/webhooks/<endpoint_id>/remove")
@operator
@form_of("admin.webhooks")
def remove_endpoint(endpoint_id: str) -> str:
    with across_tenants() as tx:
        tx.plain.run("DELETE FROM webhook_endpoints WHERE id = %s", [endpoint_id])
        record(tx, "webhook endpoint removed", endpoint_id)
    return "The endpoint is removed."


@blueprint.get("/branding")
@operator
def look() -> str:
    return render_template("staff/branding.html")


@blueprint.post("/branding")
@operator
@form_of("admin.look")
def change_look() -> str:
    upload = request.files["logo"].read() if "logo" in request.files else b""
    logo = branding.as_logo(upload) if upload else None if field("remove_logo") else brand().logo
    with across_tenants() as tx:
        branding.save(tx, field("name"), field("colour"), logo)
        record(tx, "branding changed", field("name"))
    return "Saved."
