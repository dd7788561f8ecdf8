"""Invoices, from draft to paid, and the revisions and credit notes that can follow."""

import secrets

import stripe

from sandbox import customers, payments, settings, shapes
from sandbox.shapes import pick
from sandbox.store import Object, Objects, Refusal, now
from sandbox.webhooks import emit


def create(objects: Objects, params: Object) -> Object:
    if "from_invoice" in params:
        return _revise(objects, objects.get("invoice", params["from_invoice"]["invoice"]))
    customer = objects.get("customer", params.get("customer", ""))
    method = params.get("collection_method", "charge_automatically")
    if method == "send_invoice" and "days_until_due" not in params:
        raise Refusal("An invoice that is sent needs days_until_due", param="days_until_due")
    if method == "send_invoice" and not customer["email"]:
        raise Refusal("An invoice can be sent only to a customer with an email address")
    discounts = params.get("discounts", customer.get("_discounts")) or []
    customers.check_discounts(objects, discounts, customer["id"])
    invoice = shapes.make(
        stripe.Invoice,
        "in",
        **pick(params, "customer", "metadata", "auto_advance", "description"),
        currency=params.get("currency", "usd"),
        status="draft",
        billing_reason="manual",
        subscription=None,
        collection_method=method,
        customer_email=customer["email"],
        due_date=now() + params["days_until_due"] * 86_400 if method == "send_invoice" else None,
        _discounts=discounts,
    )
    invoice["automatic_tax"]["enabled"] = params.get("automatic_tax", {}).get("enabled", False)
    customers.redeem(objects, discounts)
    return objects.put(invoice)


def _revise(objects: Objects, original: Object) -> Object:
    _expect(original, "open", "uncollectible")
    kept = "customer", "currency", "collection_method", "customer_email", "due_date"
    draft = shapes.make(
        stripe.Invoice,
        "in",
        **pick(original, *kept, "automatic_tax", "billing_reason", "_discounts"),
        status="draft",
        from_invoice={"action": "revision", "invoice": original["id"]},
    )
    objects.put(draft)
    for item in objects.list("invoiceitem", {"invoice": original["id"]}):
        create_item(objects, item | {"invoice": draft["id"]})
    return objects.get("invoice", draft["id"])


def _expect(invoice: Object, *statuses: str) -> None:
    if invoice["status"] not in statuses:
        raise Refusal(f"This invoice is {invoice['status']}, not {' or '.join(statuses)}")


def _draft(objects: Objects, invoice_id: str) -> Object:
    invoice = objects.get("invoice", invoice_id)
    if invoice["status"] != "draft":
        raise Refusal("Only a draft invoice can be changed", code="invoice_not_editable")
    return invoice


def add_up(objects: Objects, invoice: Object, lines: list[Object]) -> Object:
    subtotal = sum(line["amount"] for line in lines)
    off = customers.amount_off(objects, invoice.get("_discounts", []), subtotal)
    taxed = invoice["automatic_tax"]["enabled"]
    tax = (subtotal - off) * payments.TAX_PERCENT // 100 if taxed else 0
    invoice["lines"]["data"] = lines
    invoice |= dict.fromkeys(("total", "amount_due", "amount_remaining"), subtotal - off + tax)
    invoice |= {
        "subtotal": subtotal,
        "total_discount_amounts": [{"amount": off, "discount": "di_1"}] if off else [],
        "total_taxes": [{"amount": tax, "tax_behavior": "exclusive"}] if taxed else [],
    }
    return objects.put(invoice)


def _add_up_items(objects: Objects, invoice: Object) -> None:
    parent = {"type": "invoice_item_details", "subscription_item_details": None}
    lines = [
        shapes.make(
            stripe.InvoiceLineItem, "il", **pick(item, "amount", "description"), parent=parent
        )
        for item in objects.list("invoiceitem", {"invoice": invoice["id"]})
    ]
    add_up(objects, invoice, lines)


def create_item(objects: Objects, params: Object) -> Object:
    invoice = _draft(objects, params["invoice"]) if "invoice" in params else None
    fields = pick(params, "customer", "invoice", "amount", "currency", "description", "metadata")
    item = objects.put(shapes.make(stripe.InvoiceItem, "ii", date=now(), quantity=1, **fields))
    if invoice:
        _add_up_items(objects, invoice)
    return item


def delete(objects: Objects, item: Object) -> Object:
    """A draft invoice, or an item of one."""
    invoice_id = item["id"] if item["object"] == "invoice" else item["invoice"]
    invoice = _draft(objects, invoice_id) if invoice_id else None
    objects.delete(item["object"], item["id"])
    if invoice and item["object"] == "invoiceitem":
        _add_up_items(objects, invoice)
    return {"id": item["id"], "object": item["object"], "deleted": True}


def renew_link(objects: Objects, origin: str, invoice: Object) -> Object:
    """The link that was given out before stops working, as Stripe's do in time."""
    url = f"{origin}/invoices/{invoice['id']}?s={secrets.token_hex(4)}"
    return objects.put(invoice | {"hosted_invoice_url": url})


def finalize(objects: Objects, origin: str, invoice: Object) -> Object:
    """The customer's balance is applied. What is then too small to charge goes back onto it."""
    invoice = _draft(objects, invoice["id"])
    if invoice["automatic_tax"]["enabled"]:
        customers.check_tax_location(objects.get("customer", invoice["customer"]))
    if revised := invoice["from_invoice"]:
        original = objects.get("invoice", revised["invoice"])
        void(objects, original | {"latest_revision": invoice["id"]})
    customer = objects.get("customer", invoice["customer"])
    starting = customer["balance"] or 0
    owed = invoice["total"] + starting
    due = owed if owed >= settings.minimum(objects, invoice["currency"]) else 0
    objects.put(customer | {"balance": owed - due})
    invoice["status_transitions"]["finalized_at"] = now()
    invoice = renew_link(objects, origin, invoice) | {
        "status": "open",
        "number": invoice["id"][-8:].upper(),
        "starting_balance": starting,
        "ending_balance": owed - due,
        "amount_due": due,
        "amount_remaining": due,
    }
    emit(objects, "invoice.finalized", invoice)
    return invoice if due else _mark_paid(objects, invoice)


def _mark_paid(objects: Objects, invoice: Object) -> Object:
    invoice["status_transitions"]["paid_at"] = now()
    invoice |= {"status": "paid", "amount_remaining": 0}
    emit(objects, "invoice.paid", invoice)
    return invoice


def send(objects: Objects, invoice: Object) -> Object:
    _expect(invoice, "open", "paid")
    emit(objects, "invoice.sent", invoice)
    return invoice


def pay(objects: Objects, origin: str, invoice: Object, *, out_of_band: bool = False) -> Object:
    _expect(invoice, "open", "uncollectible")
    due = invoice["amount_due"]
    if out_of_band:
        return _mark_paid(objects, invoice | {"_amount_paid_off_stripe": due})
    intent = payments.collect(objects, origin, due, invoice["currency"], invoice["customer"])
    payment = shapes.make(
        stripe.InvoicePayment,
        "inpay",
        invoice=invoice["id"],
        amount_paid=due,
        amount_requested=due,
        currency=invoice["currency"],
        status="paid",
        payment={"type": "payment_intent", "payment_intent": intent["id"]},
    )
    objects.put(payment)
    return _mark_paid(objects, _attempted(invoice) | {"amount_paid": due})


def _attempted(invoice: Object) -> Object:
    return invoice | {"attempted": True, "attempt_count": invoice["attempt_count"] + 1}


def fail_payment(objects: Objects, invoice: Object) -> Object:
    _expect(invoice, "open", "uncollectible")
    emit(objects, "invoice.payment_failed", invoice := _attempted(invoice))
    return invoice


def void(objects: Objects, invoice: Object) -> Object:
    _expect(invoice, "open", "uncollectible")
    _add_to_balance(
        objects, invoice, invoice["starting_balance"] - (invoice["ending_balance"] or 0)
    )
    emit(objects, "invoice.voided", invoice := invoice | {"status": "void"})
    return invoice


def mark_uncollectible(objects: Objects, invoice: Object) -> Object:
    _expect(invoice, "open")
    emit(objects, "invoice.marked_uncollectible", invoice := invoice | {"status": "uncollectible"})
    return invoice


def _add_to_balance(objects: Objects, invoice: Object, amount: int) -> None:
    if customer := objects.find("customer", invoice["customer"]):
        objects.put(customer | {"balance": (customer["balance"] or 0) + amount})


def create_credit_note(objects: Objects, params: Object) -> Object:
    """Before payment it lowers the amount due. Afterwards it says where the money goes back to."""
    invoice, amount = objects.get("invoice", params["invoice"]), params.get("amount", 0)
    _expect(invoice, "open", "paid", "uncollectible")
    when = "post_payment" if invoice["status"] == "paid" else "pre_payment"
    before = sum(invoice[f"{each}_payment_credit_notes_amount"] for each in ("pre", "post"))
    if not 0 < amount <= invoice["total"] - before:
        raise Refusal("The amount must be within what is left of the invoice", param="amount")
    refunds = []
    if when == "post_payment":
        ways = pick(params, "refund_amount", "credit_amount", "out_of_band_amount")
        if sum(ways.values()) != amount:
            raise Refusal("The refund, credit and out-of-band amounts must add up to the amount")
        _add_to_balance(objects, invoice, -ways.get("credit_amount", 0))
        if back := ways.get("refund_amount"):
            [paid] = objects.list("invoice_payment", {"invoice": invoice["id"]})
            refund = payments.create_refund(objects, paid["payment"] | {"amount": back})
            refunds = [{"type": "refund", "refund": refund["id"], "amount_refunded": back}]
    else:
        invoice["amount_due"] = invoice["amount_remaining"] = invoice["amount_due"] - amount
    invoice[f"{when}_credit_notes_amount"] += amount
    objects.put(invoice)
    note = shapes.make(
        stripe.CreditNote,
        "cn",
        **pick(invoice, "customer", "currency"),
        **{f"{when}_amount": amount},
        invoice=invoice["id"],
        amount=amount,
        total=amount,
        type=when,
        status="issued",
        refunds=refunds,
    )
    emit(objects, "credit_note.created", note)
    if when == "pre_payment" and not invoice["amount_due"]:
        _mark_paid(objects, invoice)
    return note


def void_credit_note(objects: Objects, note: Object) -> Object:
    invoice = objects.get("invoice", note["invoice"])
    _expect(invoice, "open")
    if note["status"] != "issued":
        raise Refusal("That credit note is void already")
    invoice["amount_due"] = invoice["amount_remaining"] = invoice["amount_due"] + note["amount"]
    invoice["pre_payment_credit_notes_amount"] -= note["amount"]
    objects.put(invoice)
    emit(objects, "credit_note.voided", note := note | {"status": "void", "voided_at": now()})
    return note
