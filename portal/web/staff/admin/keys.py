"""The operator's API keys."""

from flask import Response, make_response, render_template, request

from engine.core.paging import page_of
from engine.tenants import tenants
from portal.accounts import keys
from portal.web.access import (
    across_tenants,
    field,
    form_of,
    record,
    window,
)
from portal.web.staff.admin.blueprint import blueprint, operator
from portal.web.staff.staff import named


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
