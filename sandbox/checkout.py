"""Checkout sessions."""

import stripe

from sandbox import customers, payments, settings, shapes
from sandbox.store import Object, Objects, Refusal, now
from sandbox.webhooks import emit


def create(objects: Objects, origin: str, params: Object) -> Object:
    lines = params.get("line_items") or []
    if params.get("mode") != "payment" or "success_url" not in params or not lines:
        raise Refusal("The stand-in needs mode=payment, success_url and line_items")
    if not all("unit_amount" in line.get("price_data", ()) for line in lines):
        raise Refusal("The stand-in needs price_data with a unit_amount", param="line_items")
    price = lines[0]["price_data"]
    managed = params.get("managed_payments", {}).get("enabled", True)
    if managed and "tax_code" not in price.get("product_data", ()):
        raise Refusal(
            "Managed Payments, which is on by default, needs a tax code for each product. To turn "
            "it off for this session, pass managed_payments[enabled]=false."
        )
    if customer := params.get("customer"):
        objects.get("customer", customer)
    subtotal = sum(line["price_data"]["unit_amount"] * line.get("quantity", 1) for line in lines)
    customers.check_discounts(objects, params.get("discounts", []), customer)
    discount = customers.amount_off(objects, params.get("discounts", []), subtotal)

    default_tax = settings.controls(objects)["default_tax"]
    taxed = params.get("automatic_tax", {}).get("enabled", default_tax is not None)
    inclusive = price.get("tax_behavior", default_tax) == "inclusive"
    rate, net = payments.TAX_PERCENT, subtotal - discount
    tax = net * rate // (100 + rate if inclusive else 100) if taxed else 0
    if total := net + (0 if inclusive else tax):
        payments.check_amount(objects, total, price["currency"])

    copied = (
        "customer",
        "client_reference_id",
        "metadata",
        "success_url",
        "cancel_url",
        "discounts",
    )
    session = shapes.make(
        stripe.checkout.Session,
        "cs_test",
        **{name: params[name] for name in copied if name in params},
        mode="payment",
        status="open",
        payment_status="unpaid",
        payment_method_types=["card"],
        currency=lines[0]["price_data"]["currency"],
        amount_subtotal=subtotal,
        amount_total=total,
        total_details={"amount_discount": discount, "amount_shipping": 0, "amount_tax": tax},
        expires_at=params.get("expires_at", now() + 86_400),
        adaptive_pricing=params.get("adaptive_pricing", {"enabled": True}),
        _intent=params.get("payment_intent_data", {}),
    )
    session["automatic_tax"]["enabled"] = taxed
    return objects.put(session | {"url": f"{origin}/pay/{session['id']}"})


def expire(objects: Objects, session: Object) -> Object:
    if session["status"] != "open":
        raise Refusal("Only an open Checkout Session can be expired")
    session |= {"status": "expired", "url": None}
    emit(objects, "checkout.session.expired", session)
    return session


def pay(objects: Objects, origin: str, session: Object, number: str) -> str | None:
    """Returns what to tell the buyer if the payment did not go through."""
    if not session["amount_total"]:
        session |= {"status": "complete", "payment_status": "no_payment_required", "url": None}
        customers.redeem(objects, session["discounts"] or [])
        emit(objects, "checkout.session.completed", session)
        return None
    if number not in payments.METHODS:
        return "Your card number is incorrect. Use one of the test numbers."

    if session["payment_intent"] is None:
        wanted = {"amount": session["amount_total"], "currency": session["currency"]}
        created = payments.create_intent(
            objects, origin, wanted | session["_intent"] | {"customer": session["customer"]}
        )
        session["payment_intent"] = created["id"]
    intent = objects.get("payment_intent", session["payment_intent"]) | {"_session": session["id"]}
    saved = (
        session["customer"]
        if intent["setup_future_usage"] and number != payments.DECLINED
        else None
    )
    card = {"brand": "visa", "last4": number[-4:], "exp_month": 12, "exp_year": 2099}
    method = shapes.make(
        stripe.PaymentMethod, "pm", type="card", card=card, customer=saved, _number=number
    )
    intent["payment_method"] = objects.put(method)["id"]

    if number == payments.DECLINED:
        objects.put(session)
        return str(payments.decline(objects, intent, "card_declined")["message"])
    customers.redeem(objects, session["discounts"] or [])
    paid = number != payments.DELAYED
    session |= {"status": "complete", "payment_status": "paid" if paid else "unpaid", "url": None}
    if paid:
        payments.succeed(objects, origin, intent)
    else:
        emit(objects, "payment_intent.processing", intent | {"status": "processing"})
    emit(objects, "checkout.session.completed", session)
    if number in (payments.DISPUTED, payments.INQUIRY):
        payments.open_dispute(objects, intent, inquiry=number == payments.INQUIRY)
    return None


def finish_delayed(objects: Objects, origin: str, intent: Object, *, succeeds: bool) -> Object:
    if intent["status"] != "processing":
        raise Refusal("That payment is not pending")
    session = objects.get("checkout.session", intent["_session"])
    if succeeds:
        payments.succeed(objects, origin, intent)
        emit(
            objects,
            "checkout.session.async_payment_succeeded",
            session | {"payment_status": "paid"},
        )
    else:
        payments.decline(objects, intent, "insufficient_funds")
        emit(objects, "checkout.session.async_payment_failed", session)
    return intent
