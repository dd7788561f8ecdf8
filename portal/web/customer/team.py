"""A tenant's people and read-only keys."""

from flask import Blueprint, Response, make_response, render_template, request

from portal.accounts import keys
from portal.actions import keys as key_actions
from portal.api.problems import Forbidden
from portal.web import people
from portal.web.access import Access, actor, anyone, field, for_tenant, form_of, window

blueprint = Blueprint("team", __name__, url_prefix="/t/<tenant>/team")


def _render(access: Access, new_key: str | None = None) -> str:
    with access.read() as tx:
        found = keys.page(tx, window(), access.tenant)
    return render_template(
        "tenant/team.html", page=found, new_key=new_key, **people.listing(access.tenant)
    )


@blueprint.before_request
def _no_changes_by_portal_link() -> None:
    """A portal link lasts an hour and names nobody, so it cannot hand out or take away access."""
    if request.method == "POST" and (who := anyone()) and who.user_id is None:
        raise Forbidden("a portal link cannot change who has access; sign in with an account")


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
    return people.withdraw(access.tenant)


@blueprint.post("/members/<int(max=2147483647):user_id>")
@for_tenant("owner", "operator")
@form_of("team.page")
def change(access: Access, user_id: int) -> str | Response:
    return people.change(access.tenant, user_id)


@blueprint.post("/keys")
@for_tenant("owner")
@form_of("team.page")
def create_key(access: Access) -> Response:
    secret = key_actions.create(
        actor(), field("name"), ["read"], access.tenant.id, by_customer=True
    )
    return make_response(_render(access, secret))


@blueprint.post("/keys/<key_id>/revoke")
@for_tenant("owner")
@form_of("team.page")
def revoke_key(access: Access, key_id: str) -> str:
    key = key_actions.revoke(actor(), key_id, access.tenant)
    return f"{key.name} is revoked. It stops working within five seconds."
