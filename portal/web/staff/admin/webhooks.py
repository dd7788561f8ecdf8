"""Webhook endpoints, and the log of deliveries."""

from flask import Response, make_response, render_template

from engine.core.paging import page_of
from portal.notifications import outbox
from portal.web.access import (
    across_tenants,
    field,
    form_of,
    record,
    window,
)
from portal.web.staff.admin.blueprint import blueprint, operator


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
