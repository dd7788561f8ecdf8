"""The operator's name, logo and colour."""

from flask import render_template, request

from portal.accounts import branding
from portal.web.access import (
    across_tenants,
    field,
    form_of,
    record,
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
    logo = branding.as_logo(upload) if upload else None if field("remove_logo") else brand().logo
    with across_tenants() as tx:
        branding.save(tx, field("name"), field("colour"), logo)
        record(tx, "branding changed", field("name"))
    return "Saved."
