"""Where Stripe, and buyers coming back from it, arrive. Neither is believed: Stripe is read."""

from contextlib import suppress

from flask import Blueprint, render_template, request
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import BadRequest

from engine.errors import Invalid, NotFound, Unavailable
from engine.payments import settlement, stripe_events
from engine.payments import topups as topup_rows
from engine.tenants import tenants
from portal.context import runtime
from portal.web import access

blueprint = Blueprint("stripe", __name__)


@blueprint.post("/webhooks/stripe")
def webhook() -> ResponseReturnValue:
    account = runtime().stripe_account
    try:
        event = account.verified_event(
            request.get_data(), request.headers.get("Stripe-Signature", "")
        )
    except Invalid as error:
        raise BadRequest(error.detail) from None
    stripe_events.follow(account, event)
    return {"received": True}


@blueprint.get("/checkout/<topup_id>/return")
def returned(topup_id: str) -> ResponseReturnValue:
    with access.across_tenants(read_only=True) as tx:
        if (topup := topup_rows.find(tx, topup_id)) is None:
            raise NotFound("there is no such top-up")
        tenant = tenants.by_key(tx, topup.tenant)
    if topup.status in ("open", "processing"):
        with suppress(Unavailable):
            topup = settlement.settle(runtime().stripe_account, topup_id) or topup
    if (who := access.anyone()) and tenant.key in who.roles:
        return access.see("topups.detail", tenant=tenant.id, topup_id=topup_id)
    return render_template("auth/returned.html", status=topup.status)
