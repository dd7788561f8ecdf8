"""A tenant's people and read-only keys."""

from flask import Blueprint, Response, make_response, render_template

from portal.accounts import keys
from portal.web import people
from portal.web.access import Access, field, for_tenant, form_of

blueprint = Blueprint("team", __name__, url_prefix="/t/<tenant>/team")


def _render(access: Access, new_key: str | None = None) -> str:
    with access.read() as tx:
        rest = "WHERE tenant = %s AND by_customer AND revoked_at IS NULL ORDER BY created_at"
        live = tx.plain.select(keys.StoredKey, rest, [access.key])
    return render_template(
        "tenant/team.html", keys=live, new_key=new_key, **people.listing(access.key)
    )


@blueprint.get("")
@for_tenant()
def page(access: Access) -> str:
    return _render(access)


@blueprint.post("/invitations")
@for_tenant("owner", "operator")
@form_of("team.page")
def invite(access: Access) -> str:
    return people.invite(access.tenant)


@blueprint.post("/invitations/withdraw")
@for_tenant("owner", "operator")
@form_of("team.page")
def withdraw(access: Access) -> str:
    return people.withdraw(access.key)


@blueprint.post("/members/<int(max=2147483647):user_id>")
@for_tenant("owner", "operator")
@form_of("team.page")
def change(access: Access, user_id: int) -> str:
    return people.change(access.key, user_id)


@blueprint.post("/keys")
@for_tenant("owner")
@form_of("team.page")
def create_key(access: Access) -> Response:
    with access.write() as tx:
        secret = keys.create(tx, field("name"), ["read"], access.tenant, by_customer=True)
        access.record(tx, "key created", f"{keys.id_of(secret)} read")
    return make_response(_render(access, secret))


@blueprint.post("/keys/<key_id>/revoke")
@for_tenant("owner")
@form_of("team.page")
def revoke_key(access: Access, key_id: str) -> str:
    with access.write() as tx:
        keys.revoke(tx, key_id, only_customers=True)
        access.record(tx, "key revoked", key_id)
    return "The key is revoked."
