"""Inviting and removing staff, and how they sign in."""

from flask import Response, g, render_template, url_for

from portal.accounts import sso, users
from portal.actions import sso as sso_actions
from portal.context import absolute
from portal.web import people
from portal.web.access import across_tenants, actor, form_of
from portal.web.staff.admin.blueprint import blueprint, operator


@blueprint.get("/people")
@operator
def staff_list() -> str:
    with across_tenants(read_only=True) as tx:
        linked = sso.linked_users(tx)
        not_linked = [user.email for user, _ in users.people(tx, None) if user.id not in linked]
    return render_template(
        "staff/people.html",
        not_linked=not_linked,
        redirect_url=absolute(url_for("sso.finish")),
        **people.listing(None),
    )


@blueprint.post("/people/sso/require")
@operator
@form_of("admin.staff_list")
def require_sso() -> str:
    sso_actions.require(actor(), g.visitor)
    return "Staff must now use single sign-on."


@blueprint.post("/people/sso/optional")
@operator
@form_of("admin.staff_list")
def allow_passwords() -> str:
    sso_actions.make_optional(actor())
    return "Staff who have a password can sign in with it again."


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
def change(user_id: int) -> str | Response:
    return people.change(None, user_id)
