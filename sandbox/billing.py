"""Customers, promotion codes and invoices."""

import stripe

from sandbox import shapes
from sandbox.store import Object, Objects, Refusal, now
from sandbox.webhooks import emit


def _pick(params: Object, *names: str) -> Object:
    return {name: params[name] for name in names if name in params}


def save_customer(objects: Objects, params: Object, customer: Object | None = None) -> Object:
    customer = customer or shapes.make(stripe.Customer, "cus")
    return objects.put(customer | _pick(params, "name", "email", "metadata"))


def create_coupon(objects: Objects, params: Object) -> Object:
    if ("amount_off" in params) == ("percent_off" in params):
        raise Refusal("Give one of amount_off and percent_off")
    fields = _pick(params, "amount_off", "percent_off", "currency", "name")
    return objects.put(shapes.make(stripe.Coupon, "co", valid=True, duration="once", **fields))


def create_promotion_code(objects: Objects, params: Object) -> Object:
    objects.get("coupon", params["promotion"].get("coupon", ""))
    code = shapes.make(stripe.PromotionCode, "promo", active=True, promotion=params["promotion"])
    return objects.put(code | {"code": params.get("code", code["id"][-8:]).upper()})


def create_invoice(objects: Objects, params: Object) -> Object:
    customer = objects.get("customer", params.get("customer", ""))
    method = params.get("collection_method", "charge_automatically")
    if method == "send_invoice" and "days_until_due" not in params:
        raise Refusal("An invoice that is sent needs days_until_due", param="days_until_due")
    if method == "send_invoice" and not customer["email"]:
        raise Refusal("An invoice can be sent only to a customer with an email address")
    invoice = shapes.make(
        stripe.Invoice,
        "in",
        **_pick(params, "customer", "currency", "metadata", "auto_advance", "description"),
        status="draft",
        billing_reason="manual",
        subscription=None,
        collection_method=method,
        customer_email=customer["email"],
        due_date=now() + params["days_until_due"] * 86_400 if method == "send_invoice" else None,
    )
    return objects.put(invoice)


def _draft(objects: Objects, invoice_id: str) -> Object:
    invoice = objects.get("invoice", invoice_id)
    if invoice["status"] != "draft":
        raise Refusal("Only a draft invoice can be changed", code="invoice_not_editable")
    return invoice


def _add_up(objects: Objects, invoice: Object) -> None:
    items = objects.list("invoiceitem", {"invoice": invoice["id"]})
    total = sum(item["amount"] for item in items)
    invoice["lines"]["data"] = [item | {"object": "line_item"} for item in items]
    objects.put(
        invoice | dict.fromkeys(("subtotal", "total", "amount_due", "amount_remaining"), total)
    )


def create_item(objects: Objects, params: Object) -> Object:
    invoice = _draft(objects, params["invoice"]) if "invoice" in params else None
    fields = _pick(params, "customer", "invoice", "amount", "currency", "description", "metadata")
    item = objects.put(shapes.make(stripe.InvoiceItem, "ii", date=now(), quantity=1, **fields))
    if invoice:
        _add_up(objects, invoice)
    return item


def delete(objects: Objects, item: Object) -> Object:
    """A draft invoice, or an item of one."""
    invoice_id = item["id"] if item["object"] == "invoice" else item["invoice"]
    invoice = _draft(objects, invoice_id) if invoice_id else None
    objects.delete(item["object"], item["id"])
    if invoice and item["object"] == "invoiceitem":
        _add_up(objects, invoice)
    return {"id": item["id"], "object": item["object"], "deleted": True}


def finalize(objects: Objects, origin: str, invoice: Object) -> Object:
    invoice = _draft(objects, invoice["id"])
    invoice["status_transitions"]["finalized_at"] = now()
    url, number = f"{origin}/invoices/{invoice['id']}", invoice["id"][-8:].upper()
    invoice |= {"status": "open", "hosted_invoice_url": url, "number": number}
    emit(objects, "invoice.finalized", invoice)
    return invoice


def act(objects: Objects, invoice: Object, event: str) -> Object:
    """What can happen to an open invoice, named by its event."""
    if invoice["status"] != "open":
        raise Refusal(f"This invoice is {invoice['status']}, not open")
    tried = {"attempted": True, "attempt_count": invoice["attempt_count"] + 1}
    paid = {"status": "paid", "amount_paid": invoice["amount_due"], "amount_remaining": 0}
    changes: dict[str, Object] = {
        "sent": {},
        "paid": tried | paid,
        "payment_failed": tried,
        "voided": {"status": "void"},
    }
    invoice |= changes[event]
    emit(objects, f"invoice.{event}", invoice)
    return invoice
