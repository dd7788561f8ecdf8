"""The operator's API keys."""

from flask import Response, make_response, render_template, request

from engine.tenants import tenants
from portal.accounts import keys, users
from portal.actions import keys as key_actions
from portal.web.access import (
    across_tenants,
    actor,
    field,
    form_of,
    window,
)
from portal.web.staff.admin.blueprint import blueprint, operator


def _keys(new_key: str | None = None) -> str:
    with across_tenants(read_only=True) as tx:
        page = keys.page(tx, window())
        names = tenants.by_keys(tx, {key.tenant_key for key in page.rows if key.tenant_key})
        operators = {user.email for user, role in users.people(tx, None) if role == "operator"}
    return render_template(
        "staff/keys.html", page=page, tenants=names, operators=operators, new_key=new_key
    )


@blueprint.get("/keys")
@operator
def key_list() -> str:
    return _keys()


@blueprint.post("/keys")
@operator
@form_of("admin.key_list")
def create_key() -> Response:
    scopes = request.form.getlist("scope")
    secret = key_actions.create(actor(), field("name"), scopes, field("tenant") or None)
    return make_response(_keys(secret))


@blueprint.post("/keys/<key_id>/revoke")
@operator
@form_of("admin.key_list")
def revoke_key(key_id: str) -> str:
    key = key_actions.revoke(actor(), key_id)
    return f"{key.name} is revoked. It stops working within five seconds."
