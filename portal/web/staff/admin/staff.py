"""Inviting and removing staff."""

from flask import Response, render_template

from portal.web import people
from portal.web.access import (
    form_of,
)
from portal.web.staff.admin.blueprint import blueprint, operator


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
def change(user_id: int) -> str | Response:
    return people.change(None, user_id)
