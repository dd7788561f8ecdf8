"""The operator's name, logo and colour."""

from flask import render_template, request

from portal.actions import branding as branding_actions
from portal.web import forms
from portal.web.access import (
    actor,
    field,
    form_of,
)
from portal.web.formats import brand
from portal.web.staff.admin.blueprint import blueprint, operator


@blueprint.get("/branding")
@operator
def look() -> str:
    return render_template("staff/branding.html")


@blueprint.post("/branding")
@operator
@form_of("admin.look")
def change_look() -> str:
    upload = request.files["logo"].read() if "logo" in request.files else b""
    saved = {"name": brand().name, "colour": brand().colour}
    wanted = saved | forms.changed(**saved)
    branding_actions.change(
        actor(), wanted["name"], wanted["colour"], upload, remove_logo=bool(field("remove_logo"))
    )
    return "Saved."
