"""What only a stand-in can do: decide how payments turn out, and misbehave on request."""

import msgspec
from flask import Blueprint, Response, request

from sandbox import checkout, invoices, payments, settings, subscriptions
from sandbox.api import reply, require_test_key
from sandbox.store import Object, Objects, Refusal, Store
from sandbox.webhooks import Courier


def _act(objects: Objects, kind: str, object_id: str, action: str) -> Object:
    item, origin = objects.get(kind, object_id), request.host_url.rstrip("/")
    match kind, action:
        case "payment_intent", "succeed" | "fail":
            return checkout.finish_delayed(objects, origin, item, succeeds=action == "succeed")
        case "payment_intent", "dispute" | "inquiry":
            amount = request.values.get("amount", type=int)
            return payments.open_dispute(objects, item, inquiry=action == "inquiry", amount=amount)
        case "payment_method", "decline":
            return payments.start_declining(objects, item)
        case "refund", "fail":
            return payments.fail_refund(objects, item)
        case "dispute", status:
            return payments.move_dispute(objects, item, status)
        case "invoice", "fail":
            return invoices.fail_payment(objects, item)
        case "invoice", "expire-link":
            return invoices.renew_link(objects, origin, item)
        case "customer", "discount":
            return objects.put(item | {"_discounts": [{"coupon": request.values["coupon"]}]})
        case "subscription", "renew" | "fail":
            return subscriptions.renew(objects, origin, item, pays=action == "renew")
    raise Refusal(f"A {kind} has no action {action}", 404)


def blueprint(store: Store, courier: Courier) -> Blueprint:
    routes = Blueprint("controls", __name__, url_prefix="/sandbox")
    routes.before_request(require_test_key)

    @routes.post("/controls")
    def set_controls() -> Response:
        try:
            wanted = msgspec.json.decode(request.get_data() or b"{}", type=settings.Controls)
        except msgspec.MsgspecError as error:
            raise Refusal(str(error)) from None
        with store.open() as objects:
            return reply(200, objects.put(settings.stored(wanted)))

    @routes.post("/flush")
    def flush() -> Response:
        courier.deliver(flush=True)
        return reply(200, {})

    @routes.post("/forget-keys")
    def forget_keys() -> Response:
        with store.open() as objects:
            objects.delete("idempotency_key")
        return reply(200, {})

    @routes.post("/<kind>s/<object_id>/<action>")
    def act(kind: str, object_id: str, action: str) -> Response:
        with store.open() as objects:
            result = _act(objects, kind, object_id, action)
        courier.deliver_soon(objects.events)
        return reply(200, result)

    return routes
