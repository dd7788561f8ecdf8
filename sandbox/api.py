"""Stripe's HTTP API: authentication, idempotency, planted failures, and the routes."""

import importlib
import json
from collections.abc import Callable
from dataclasses import dataclass

from flask import Blueprint, Response, request

from sandbox import billing, payments, shapes
from sandbox.store import Object, Objects, Refusal, Store
from sandbox.webhooks import Courier, controls, public

_SERVER_ERROR = Refusal("The stand-in was told to fail this call.", 500, type="api_error")


@dataclass(frozen=True, slots=True)
class Call:
    """`item` is the object that the path names, if it names one."""

    objects: Objects
    origin: str
    params: Object
    item: Object


Handler = Callable[[Call], Object]

# Path, the object's kind, and the start of the names of its parameter types in the SDK.
_RESOURCES = {
    "checkout/sessions": ("checkout.session", "checkout.Session"),
    "payment_intents": ("payment_intent", "PaymentIntent"),
    "payment_methods": ("payment_method", "PaymentMethod"),
    "charges": ("charge", "Charge"),
    "refunds": ("refund", "Refund"),
    "disputes": ("dispute", "Dispute"),
    "customers": ("customer", "Customer"),
    "coupons": ("coupon", "Coupon"),
    "promotion_codes": ("promotion_code", "PromotionCode"),
    "invoices": ("invoice", "Invoice"),
    "invoiceitems": ("invoiceitem", "InvoiceItem"),
    "events": ("event", "Event"),
}
_WRITES: list[tuple[str, str, str, Handler]] = [
    (
        "checkout/sessions",
        "",
        "Create",
        lambda c: payments.create_session(c.objects, c.origin, c.params),
    ),
    (
        "checkout/sessions",
        "/<id>/expire",
        "Expire",
        lambda c: payments.expire_session(c.objects, c.item),
    ),
    (
        "payment_intents",
        "",
        "Create",
        lambda c: payments.create_intent(c.objects, c.origin, c.params),
    ),
    (
        "payment_intents",
        "/<id>/confirm",
        "Confirm",
        lambda c: payments.confirm_intent(c.objects, c.origin, c.item),
    ),
    (
        "payment_intents",
        "/<id>/cancel",
        "Cancel",
        lambda c: payments.cancel_intent(c.objects, c.item),
    ),
    ("refunds", "", "Create", lambda c: payments.create_refund(c.objects, c.params)),
    ("customers", "", "Create", lambda c: billing.save_customer(c.objects, c.params)),
    ("customers", "/<id>", "Update", lambda c: billing.save_customer(c.objects, c.params, c.item)),
    ("coupons", "", "Create", lambda c: billing.create_coupon(c.objects, c.params)),
    ("promotion_codes", "", "Create", lambda c: billing.create_promotion_code(c.objects, c.params)),
    ("invoices", "", "Create", lambda c: billing.create_invoice(c.objects, c.params)),
    ("invoices", "/<id>", "Delete", lambda c: billing.delete(c.objects, c.item)),
    (
        "invoices",
        "/<id>/finalize",
        "FinalizeInvoice",
        lambda c: billing.finalize(c.objects, c.origin, c.item),
    ),
    ("invoices", "/<id>/send", "SendInvoice", lambda c: billing.act(c.objects, c.item, "sent")),
    ("invoices", "/<id>/pay", "Pay", lambda c: billing.act(c.objects, c.item, "paid")),
    ("invoices", "/<id>/void", "VoidInvoice", lambda c: billing.act(c.objects, c.item, "voided")),
    ("invoiceitems", "", "Create", lambda c: billing.create_item(c.objects, c.params)),
    ("invoiceitems", "/<id>", "Delete", lambda c: billing.delete(c.objects, c.item)),
]
_FILTERS = ("customer", "payment_intent", "charge", "invoice", "status", "code", "active", "email")


def _retrieve(call: Call) -> Object:
    if "latest_charge" in call.params.get("expand", ()) and call.item.get("latest_charge"):
        return call.item | {"latest_charge": call.objects.get("charge", call.item["latest_charge"])}
    return call.item


def _lister(kind: str) -> Handler:
    def handle(call: Call) -> Object:
        params, limit = call.params, call.params.get("limit", 10)
        if not 1 <= limit <= 100:
            raise Refusal("limit must be from 1 to 100", param="limit")
        created = params.get("created")
        found = call.objects.list(
            kind,
            {name: params[name] for name in _FILTERS if name in params},
            after=params.get("starting_after"),
            since=created.get("gte", 0) if isinstance(created, dict) else 0,
            types=[params["type"]] if "type" in params else params.get("types"),
            limit=limit + 1,
        )
        data = [public(item) for item in found[:limit]]
        return {"object": "list", "url": request.path, "has_more": len(found) > limit, "data": data}

    return handle


def require_test_key() -> None:
    login = request.authorization
    key = (login.token or login.username or "") if login else ""
    if not key.startswith("sk_test_"):
        raise Refusal("The stand-in accepts any key that starts with sk_test_.", 401)


def reply(status: int, body: Object) -> Response:
    headers = {"Stripe-Should-Retry": "false"} if status >= 500 else {}
    return Response(json.dumps(public(body)), status, headers, content_type="application/json")


def _planted_failure(objects: Objects) -> str | None:
    """ "before" or "after" if the controls ask for this call to fail."""
    rules = controls(objects)
    for failure in rules["failures"]:
        if failure["times"] > 0 and failure["call"] in f"{request.method} {request.path}":
            failure["times"] -= 1
            objects.put(rules)
            return str(failure["when"])
    return None


def _execute(objects: Objects, handler: Handler, call: Call) -> tuple[int, Object]:
    """Run a call at most once for its idempotency key. A stored 500 is replayed like the rest."""
    key = request.headers.get("Idempotency-Key") if request.method == "POST" else None
    fingerprint = [request.path, call.params]
    if key and (stored := objects.find("idempotency_key", f"key {key}")):
        if stored["request"] != fingerprint:
            raise Refusal("This key was used with other parameters.", type="idempotency_error")
        return stored["status"], stored["body"]

    failure = _planted_failure(objects)
    status, body = _SERVER_ERROR.status, _SERVER_ERROR.body
    if failure != "before":
        try:
            result = 200, handler(call)
        except Refusal as refusal:
            if refusal.status != 402:
                raise
            result = refusal.status, refusal.body
        if failure is None:
            status, body = result
    if key:
        outcome = {"request": fingerprint, "status": status, "body": body}
        objects.put({"id": f"key {key}", "object": "idempotency_key"} | outcome)
    return status, body


def blueprint(store: Store, courier: Courier) -> Blueprint:
    api = Blueprint("api", __name__, url_prefix="/v1")
    api.before_request(require_test_key)

    def add(resource: str, suffix: str, action: str, handler: Handler) -> None:
        kind, type_name = _RESOURCES[resource]
        package, _, name = f"stripe.params.{type_name}{action}Params".rpartition(".")
        method = {"List": "GET", "Retrieve": "GET", "Delete": "DELETE"}.get(action, "POST")

        def view(id: str | None = None) -> Response:
            definition = getattr(importlib.import_module(package), name)
            params = shapes.read_params(request.values, definition)
            with store.open() as objects:
                item = objects.get(kind, id) if id else {}
                call = Call(objects, request.host_url.rstrip("/"), params, item)
                status, body = _execute(objects, handler, call)
            courier.deliver_soon(objects.events)
            return reply(status, body)

        api.add_url_rule(f"/{resource}{suffix}", name, view, methods=[method])

    for resource, (kind, _) in _RESOURCES.items():
        add(resource, "", "List", _lister(kind))
        add(resource, "/<id>", "Retrieve", _retrieve)
    for write in _WRITES:
        add(*write)
    return api
