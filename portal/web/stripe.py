"""Where Stripe, and buyers coming back from it, arrive. Neither is believed: Stripe is read."""

from flask import Blueprint, render_template, request
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import BadRequest

from engine.errors import Invalid, NotFound
from engine.payments import purchases, stripe_events, topups
from engine.tenants import tenants
from portal.context import runtime
from portal.web import access

blueprint = Blueprint("stripe", __name__)


@blueprint.post("/webhooks/stripe")
def webhook() -> ResponseReturnValue:
    account, signature = runtime().stripe_account, request.headers.get("Stripe-Signature", "")
    try:
        event = account.verified_event(request.get_data(), signature)
    except Invalid as error:
        raise BadRequest(error.detail) from None
    stripe_events.follow(account, event)
    return {"received": True}


@blueprint.get("/checkout/<topup_id>/return")
def returned(topup_id: str) -> ResponseReturnValue:
    with access.across_tenants(read_only=True) as tx:
        if (topup := topups.find(tx, topup_id)) is None:
            raise NotFound("there is no such top-up")
        tenant = tenants.by_key(tx, topup.tenant_key)
    topup = purchases.came_back(runtime().stripe_account, topup)
    if topup.return_url:
        return access.go(topup.return_url)
    if (who := access.anyone()) and tenant.key in who.roles:
        return access.see("topups.detail", tenant=tenant.id, topup_id=topup_id)
    return render_template("auth/returned.html", topup=topup)
