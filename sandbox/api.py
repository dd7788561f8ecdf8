"""Stripe's HTTP API: authentication, idempotency, planted failures, and the routes."""

import importlib
import json
from collections.abc import Callable

from flask import Blueprint, Response, request

from sandbox import customers, shapes
from sandbox.routes import ACTIONS, RESOURCES, Call, Handler
from sandbox.settings import controls
from sandbox.store import Object, Objects, Refusal, Store
from sandbox.webhooks import Courier, public

_PLANTED = {
    400: Refusal("The stand-in was told to refuse this call."),
    401: Refusal("Invalid API Key provided: sk_test_****dbox", 401),
    403: Refusal("The provided key does not have the required permissions for this endpoint.", 403),
    429: Refusal("Too many requests hit the API too quickly.", 429, code="rate_limit"),
    500: Refusal("The stand-in was told to fail this call.", 500, type="api_error"),
}
_FILTERS = (
    *("customer", "payment_intent", "payment", "charge", "invoice"),
    *("status", "code", "active", "email"),
)
_MAX_EVENT_TYPES = 20


def _expanded(objects: Objects, item: Object, names: list[str]) -> Object:
    if "latest_charge" in names and item.get("latest_charge"):
        item = item | {"latest_charge": objects.get("charge", item["latest_charge"])}
    if "amount_paid_off_stripe" in names:
        item = item | {"amount_paid_off_stripe": item.get("_amount_paid_off_stripe", 0)}
    return item


def _retrieve(call: Call) -> Object:
    return _expanded(call.objects, call.item, call.params.get("expand", []))


def _lister(kind: str) -> Handler:
    def handle(call: Call) -> Object:
        params, limit = call.params, call.params.get("limit", 10)
        if not 1 <= limit <= 100:
            raise Refusal("limit must be from 1 to 100", param="limit")
        if len(params.get("types", ())) > _MAX_EVENT_TYPES:
            raise Refusal(f"Give at most {_MAX_EVENT_TYPES} types", param="types")
        created = params.get("created")
        found = call.objects.list(
            kind,
            {name: params[name] for name in _FILTERS if name in params},
            after=params.get("starting_after"),
            since=created.get("gte", 0) if isinstance(created, dict) else 0,
            types=[params["type"]] if "type" in params else params.get("types"),
            limit=limit + 1,
        )
        names = [name.removeprefix("data.") for name in params.get("expand", ())]
        data = [public(_expanded(call.objects, item, names)) for item in found[:limit]]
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


def _planted_failure(objects: Objects) -> Object | None:
    """The failure, if the controls ask for this call to have one."""
    rules = controls(objects)
    failures: list[Object] = rules["failures"]
    for failure in failures:
        if failure["times"] > 0 and failure["call"] in f"{request.method} {request.path}":
            failure["times"] -= 1
            objects.put(rules)
            return failure
    return None


def _execute(objects: Objects, params: Object, run: Callable[[], Object]) -> tuple[int, Object]:
    """Run a call at most once for its idempotency key. A stored 500 is replayed like the rest."""
    key = request.headers.get("Idempotency-Key") if request.method == "POST" else None
    fingerprint = [request.path, params]
    if key and (stored := objects.find("idempotency_key", f"key {key}")):
        if stored["request"] != fingerprint:
            raise Refusal("This key was used with other parameters.", type="idempotency_error")
        return stored["status"], stored["body"]

    failure = _planted_failure(objects)
    if failure and failure["status"] != 500:
        return failure["status"], _PLANTED[failure["status"]].body
    status, body = 500, _PLANTED[500].body
    if failure is None or failure["when"] == "after":
        try:
            result = 200, run()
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

    def add(resource: str, route: str, action: str, handler: Handler) -> None:
        kind, type_name = RESOURCES[resource]
        package, _, name = f"stripe.params.{type_name}{action}Params".rpartition(".")
        method, _, suffix = route.partition(" ")

        def view(id: str = "") -> Response:
            definition = getattr(importlib.import_module(package), name)
            params = shapes.read_params(request.values, definition)
            with store.open() as objects:

                def run() -> Object:
                    item = customers.test_card(objects, id) or (objects.get(kind, id) if id else {})
                    return handler(Call(objects, request.host_url.rstrip("/"), params, item))

                status, body = _execute(objects, params, run)
            courier.deliver_soon(objects.events)
            return reply(status, body)

        api.add_url_rule(f"/{resource}{suffix}", f"{resource} {action}", view, methods=[method])

    for resource, (kind, _) in RESOURCES.items():
        if kind != "billing_portal.session":  # Stripe never gives one out again.
            add(resource, "GET ", "List", _lister(kind))
            add(resource, "GET /<id>", "Retrieve", _retrieve)
        for action in ACTIONS.get(resource, ()):
            add(resource, *action)
    return api
