"""Webhook endpoints, and the log of deliveries."""

from flask import Response, make_response, render_template

from engine.tenants import tenants
from portal.actions import webhooks as webhook_actions
from portal.context import runtime
from portal.notifications import endpoints, outbox
from portal.notifications.models import Endpoint
from portal.web.access import (
    across_tenants,
    actor,
    field,
    form_of,
    window,
)
from portal.web.staff.admin.blueprint import blueprint, operator


def _webhooks(new: Endpoint | None = None) -> str:
    with across_tenants(read_only=True) as tx:
        by_id = {endpoint.id: endpoint for endpoint in endpoints.listed(tx)}
        page = outbox.page(tx, window())
        names = tenants.by_keys(tx, {row.tenant_key for row in page.rows if row.tenant_key})
    secret = new and runtime().vault.decrypt(new.secret)
    return render_template(
        "staff/webhooks.html", endpoints=by_id, page=page, tenants=names, secret=secret
    )


@blueprint.get("/webhooks")
@operator
def webhooks() -> str:
    return _webhooks()


@blueprint.post("/webhooks")
@operator
@form_of("admin.webhooks")
def add_endpoint() -> Response:
    return make_response(_webhooks(webhook_actions.add(actor(), field("url"))))


@blueprint.post("/webhooks/<endpoint_id>/remove")
@operator
@form_of("admin.webhooks")
def remove_endpoint(endpoint_id: str) -> str:
    webhook_actions.remove(actor(), endpoint_id)
    return "The endpoint is removed, and what was waiting for it is cancelled."


@blueprint.post("/webhooks/<endpoint_id>/test")
@operator
@form_of("admin.webhooks")
def test_endpoint(endpoint_id: str) -> str:
    webhook_actions.send_test(actor(), endpoint_id)
    return "A test is queued. Its result will show under Deliveries."


@blueprint.post("/webhooks/deliveries/<int(max=9223372036854775807):number>/resend")
@operator
@form_of("admin.webhooks")
def resend(number: int) -> str:
    webhook_actions.resend(actor(), number)
    return "It is queued to be sent again."
