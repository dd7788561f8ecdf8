"""What was given back, and why. These pages only read: corrections start at the command line."""

from flask import Blueprint, render_template

from engine.payments import topups
from engine.reporting import corrections
from portal.web.access import Access, for_tenant, window

blueprint = Blueprint("corrections", __name__, url_prefix="/t/<tenant>")


@blueprint.get("/corrections/<correction_id>")
@for_tenant()
def detail(access: Access, correction_id: str) -> str:
    with access.read() as tx:
        correction = corrections.get(tx, access.key, correction_id)
        return render_template(
            "tenant/correction.html",
            correction=correction,
            topup=correction.topup_id and topups.get(tx, access.key, correction.topup_id),
            invoice=corrections.invoice_of(tx, correction),
            page=corrections.rows(tx, correction, window()),
        )
