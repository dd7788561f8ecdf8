"""The calls that the stand-in serves, beyond listing and retrieving."""

from collections.abc import Callable
from dataclasses import dataclass

import stripe

from sandbox import checkout, customers, invoices, payments, shapes, subscriptions
from sandbox.store import Object, Objects


@dataclass(frozen=True, slots=True)
class Call:
    """`item` is the object that the path names, if it names one."""

    objects: Objects
    origin: str
    params: Object
    item: Object


Handler = Callable[[Call], Object]

# Path, the object's kind, and the start of the names of its parameter types in the SDK.
RESOURCES = {
    "billing_portal/sessions": ("billing_portal.session", "billing_portal.Session"),
    "charges": ("charge", "Charge"),
    "checkout/sessions": ("checkout.session", "checkout.Session"),
    "coupons": ("coupon", "Coupon"),
    "credit_notes": ("credit_note", "CreditNote"),
    "customers": ("customer", "Customer"),
    "disputes": ("dispute", "Dispute"),
    "events": ("event", "Event"),
    "invoice_payments": ("invoice_payment", "InvoicePayment"),
    "invoiceitems": ("invoiceitem", "InvoiceItem"),
    "invoices": ("invoice", "Invoice"),
    "payment_intents": ("payment_intent", "PaymentIntent"),
    "payment_methods": ("payment_method", "PaymentMethod"),
    "prices": ("price", "Price"),
    "products": ("product", "Product"),
    "promotion_codes": ("promotion_code", "PromotionCode"),
    "refunds": ("refund", "Refund"),
    "subscriptions": ("subscription", "Subscription"),
    "webhook_endpoints": ("webhook_endpoint", "WebhookEndpoint"),
}


def _lines(call: Call) -> Object:
    lines: Object = call.item["lines"]
    return lines


def _add_endpoint(call: Call) -> Object:
    """It is only recorded. Webhooks go to the `serve` that the stand-in belongs to."""
    return call.objects.put(
        shapes.make(stripe.WebhookEndpoint, "we", status="enabled", **call.params)
    )


def _pay(call: Call) -> Object:
    out_of_band = call.params.get("paid_out_of_band", False)
    return invoices.pay(call.objects, call.origin, call.item, out_of_band=out_of_band)


# For each resource: the method and the rest of the path, the SDK's name for the call, its handler.
ACTIONS: dict[str, list[tuple[str, str, Handler]]] = {
    "billing_portal/sessions": [
        (
            "POST ",
            "Create",
            lambda c: customers.create_portal_session(c.objects, c.origin, c.params),
        ),
    ],
    "checkout/sessions": [
        ("POST ", "Create", lambda c: checkout.create(c.objects, c.origin, c.params)),
        ("POST /<id>/expire", "Expire", lambda c: checkout.expire(c.objects, c.item)),
    ],
    "coupons": [
        ("POST ", "Create", lambda c: customers.create_coupon(c.objects, c.params)),
        ("POST /<id>", "Update", lambda c: c.objects.put(c.item | c.params)),
    ],
    "credit_notes": [
        ("POST ", "Create", lambda c: invoices.create_credit_note(c.objects, c.params)),
        (
            "POST /<id>/void",
            "VoidCreditNote",
            lambda c: invoices.void_credit_note(c.objects, c.item),
        ),
    ],
    "customers": [
        ("POST ", "Create", lambda c: customers.save(c.objects, c.params)),
        ("POST /<id>", "Update", lambda c: customers.save(c.objects, c.params, c.item)),
        ("DELETE /<id>", "Delete", lambda c: customers.delete(c.objects, c.item)),
    ],
    "invoiceitems": [
        ("POST ", "Create", lambda c: invoices.create_item(c.objects, c.params)),
        ("DELETE /<id>", "Delete", lambda c: invoices.delete(c.objects, c.item)),
    ],
    "invoices": [
        ("POST ", "Create", lambda c: invoices.create(c.objects, c.params)),
        ("DELETE /<id>", "Delete", lambda c: invoices.delete(c.objects, c.item)),
        ("GET /<id>/lines", "LineItemList", _lines),
        (
            "POST /<id>/finalize",
            "FinalizeInvoice",
            lambda c: invoices.finalize(c.objects, c.origin, c.item),
        ),
        ("POST /<id>/send", "SendInvoice", lambda c: invoices.send(c.objects, c.item)),
        ("POST /<id>/pay", "Pay", _pay),
        ("POST /<id>/void", "VoidInvoice", lambda c: invoices.void(c.objects, c.item)),
        (
            "POST /<id>/mark_uncollectible",
            "MarkUncollectible",
            lambda c: invoices.mark_uncollectible(c.objects, c.item),
        ),
    ],
    "payment_intents": [
        ("POST ", "Create", lambda c: payments.create_intent(c.objects, c.origin, c.params)),
        (
            "POST /<id>/confirm",
            "Confirm",
            lambda c: payments.confirm_intent(c.objects, c.origin, c.item),
        ),
        ("POST /<id>/cancel", "Cancel", lambda c: payments.cancel_intent(c.objects, c.item)),
    ],
    "payment_methods": [
        ("POST /<id>/attach", "Attach", lambda c: customers.attach(c.objects, c.item, c.params)),
        ("POST /<id>/detach", "Detach", lambda c: customers.detach(c.objects, c.item)),
    ],
    "prices": [
        ("POST ", "Create", lambda c: subscriptions.create_price(c.objects, c.params)),
        ("POST /<id>", "Update", lambda c: subscriptions.update_price(c.objects, c.item, c.params)),
    ],
    "products": [("POST ", "Create", lambda c: subscriptions.create_product(c.objects, c.params))],
    "promotion_codes": [
        ("POST ", "Create", lambda c: customers.create_promotion_code(c.objects, c.params))
    ],
    "refunds": [("POST ", "Create", lambda c: payments.create_refund(c.objects, c.params))],
    "subscriptions": [
        ("POST ", "Create", lambda c: subscriptions.create(c.objects, c.origin, c.params)),
        (
            "POST /<id>",
            "Update",
            lambda c: subscriptions.update(c.objects, c.origin, c.item, c.params),
        ),
        ("DELETE /<id>", "Cancel", lambda c: subscriptions.cancel(c.objects, c.item)),
    ],
    "webhook_endpoints": [("POST ", "Create", _add_endpoint)],
}
