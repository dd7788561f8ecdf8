"""Checkout sessions, payment intents, refunds and disputes."""

from typing import Any

import stripe

from sandbox import shapes
from sandbox.store import Object, Objects, Refusal, new_id, now
from sandbox.webhooks import emit

TAX_PERCENT = 10

# What each test number does.
METHODS = {
    "4242424242424242": "succeeds",
    "4000000000000002": "is declined",
    "4000000000000259": "succeeds, then is disputed",
    "4000000000001976": "succeeds, then draws an inquiry",
    "4000002760003184": "succeeds, but asks for authentication when charged later",
    "000123456789": "is a bank debit that stays pending",
}
_DECLINED, _DISPUTED, _INQUIRY, _NEEDS_AUTHENTICATION, _DELAYED = list(METHODS)[1:]
_MINIMUM, _MAXIMUM = 30, 99_999_999
_FUNDS_HELD = {
    "needs_response",
    "under_review",
    "appeal_needs_response",
    "appeal_under_review",
    "lost",
}
_DISPUTE_CLOSED = {"won", "lost", "warning_closed", "prevented"}
_DISPUTE_OPEN = {"warning_needs_response", "warning_under_review"} | _FUNDS_HELD - {"lost"}


def _check_amount(amount: int) -> None:
    if not _MINIMUM <= amount <= _MAXIMUM:
        raise Refusal("The amount is too small or too large", code="amount_too_small")


def create_session(objects: Objects, origin: str, params: Object) -> Object:
    lines = params.get("line_items") or []
    if params.get("mode") != "payment" or "success_url" not in params or not lines:
        raise Refusal("The stand-in needs mode=payment, success_url and line_items")
    if not all("unit_amount" in line.get("price_data", ()) for line in lines):
        raise Refusal("The stand-in needs price_data with a unit_amount", param="line_items")
    if customer := params.get("customer"):
        objects.get("customer", customer)
    subtotal = sum(line["price_data"]["unit_amount"] * line.get("quantity", 1) for line in lines)
    discount = 0
    for each in params.get("discounts", ()):
        code = objects.get("promotion_code", each.get("promotion_code", ""))
        coupon = objects.get("coupon", code["promotion"]["coupon"])
        off = coupon["amount_off"] or int(subtotal * coupon["percent_off"] / 100)
        discount = min(off, subtotal)
    taxed = params.get("automatic_tax", {}).get("enabled", False)
    tax = (subtotal - discount) * TAX_PERCENT // 100 if taxed else 0
    if total := subtotal - discount + tax:
        _check_amount(total)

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
        _intent=params.get("payment_intent_data", {}),
    )
    session["automatic_tax"]["enabled"] = taxed
    return objects.put(session | {"url": f"{origin}/pay/{session['id']}"})


def expire_session(objects: Objects, session: Object) -> Object:
    if session["status"] != "open":
        raise Refusal("Only an open Checkout Session can be expired")
    session |= {"status": "expired", "url": None}
    emit(objects, "checkout.session.expired", session)
    return session


def pay_session(objects: Objects, origin: str, session: Object, number: str) -> str | None:
    """Returns what to tell the buyer if the payment did not go through."""
    if not session["amount_total"]:
        session |= {"status": "complete", "payment_status": "no_payment_required", "url": None}
        emit(objects, "checkout.session.completed", session)
        return None
    if number not in METHODS:
        return "Your card number is incorrect. Use one of the test numbers."

    if session["payment_intent"] is None:
        wanted = {"amount": session["amount_total"], "currency": session["currency"]}
        created = create_intent(
            objects, origin, wanted | session["_intent"] | {"customer": session["customer"]}
        )
        session["payment_intent"] = created["id"]
    intent = objects.get("payment_intent", session["payment_intent"]) | {"_session": session["id"]}
    saved = session["customer"] if intent["setup_future_usage"] and number != _DECLINED else None
    card = {"brand": "visa", "last4": number[-4:], "exp_month": 12, "exp_year": 2099}
    method = shapes.make(
        stripe.PaymentMethod, "pm", type="card", card=card, customer=saved, _number=number
    )
    intent["payment_method"] = objects.put(method)["id"]

    if number == _DECLINED:
        objects.put(session)
        return str(_decline(objects, intent, "card_declined")["message"])
    paid = number != _DELAYED
    session |= {"status": "complete", "payment_status": "paid" if paid else "unpaid", "url": None}
    if paid:
        _succeed(objects, origin, intent)
    else:
        emit(objects, "payment_intent.processing", intent | {"status": "processing"})
    emit(objects, "checkout.session.completed", session)
    if number in (_DISPUTED, _INQUIRY):
        open_dispute(objects, intent, inquiry=number == _INQUIRY)
    return None


def finish_delayed(objects: Objects, origin: str, intent: Object, *, succeeds: bool) -> Object:
    if intent["status"] != "processing":
        raise Refusal("That payment is not pending")
    session = objects.get("checkout.session", intent["_session"])
    if succeeds:
        _succeed(objects, origin, intent)
        emit(
            objects,
            "checkout.session.async_payment_succeeded",
            session | {"payment_status": "paid"},
        )
    else:
        _decline(objects, intent, "insufficient_funds")
        emit(objects, "checkout.session.async_payment_failed", session)
    return intent


def create_intent(objects: Objects, origin: str, params: Object) -> Object:
    _check_amount(params["amount"])
    if method := params.get("payment_method"):
        owner = objects.get("payment_method", method)["customer"]
        if owner is None or owner != params.get("customer"):
            raise Refusal("That payment method is not attached to this customer")
    copied = (
        "amount",
        "currency",
        "customer",
        "description",
        "metadata",
        "payment_method",
        "setup_future_usage",
    )
    intent = shapes.make(
        stripe.PaymentIntent,
        "pi",
        **{name: params[name] for name in copied if name in params},
        status="requires_confirmation" if method else "requires_payment_method",
        capture_method="automatic",
        confirmation_method="automatic",
        payment_method_types=["card"],
    )
    objects.put(intent)
    return confirm_intent(objects, origin, intent) if params.get("confirm") else intent


def confirm_intent(objects: Objects, origin: str, intent: Object) -> Object:
    _expect(intent, "requires_confirmation")
    number = objects.get("payment_method", intent["payment_method"])["_number"]
    if number in (_DECLINED, _NEEDS_AUTHENTICATION):
        code = "card_declined" if number == _DECLINED else "authentication_required"
        error = _decline(objects, intent, code)
        raise Refusal(error["message"], 402, type="card_error", code=code, payment_intent=intent)
    return _succeed(objects, origin, intent)


def cancel_intent(objects: Objects, intent: Object) -> Object:
    _expect(intent, "requires_confirmation", "requires_payment_method")
    intent |= {"status": "canceled", "canceled_at": now()}
    emit(objects, "payment_intent.canceled", intent)
    return intent


def start_declining(objects: Objects, method: Object) -> Object:
    return objects.put(method | {"_number": _DECLINED})


def _expect(intent: Object, *statuses: str) -> None:
    if intent["status"] not in statuses:
        raise Refusal(
            f"This PaymentIntent has a status of {intent['status']}",
            code="payment_intent_unexpected_state",
        )


def _decline(objects: Objects, intent: Object, code: str) -> Object:
    message = {
        "card_declined": "Your card was declined.",
        "authentication_required": "Your bank asks you to authenticate this payment.",
        "insufficient_funds": "The bank refused the debit.",
    }[code]
    error = {"type": "card_error", "code": code, "message": message}
    intent |= {
        "status": "requires_payment_method",
        "last_payment_error": error,
        "payment_method": None,
    }
    emit(objects, "payment_intent.payment_failed", intent)
    return error


def _succeed(objects: Objects, origin: str, intent: Object) -> Object:
    card = objects.get("payment_method", intent["payment_method"])["card"]
    charge = shapes.make(
        stripe.Charge,
        "ch",
        **{
            name: intent[name]
            for name in ("amount", "currency", "customer", "metadata", "payment_method")
        },
        amount_captured=intent["amount"],
        captured=True,
        paid=True,
        status="succeeded",
        payment_intent=intent["id"],
        payment_method_details={"type": "card", "card": card},
    )
    emit(objects, "charge.succeeded", charge | {"receipt_url": f"{origin}/receipts/{charge['id']}"})
    intent |= {
        "status": "succeeded",
        "amount_received": intent["amount"],
        "latest_charge": charge["id"],
        "last_payment_error": None,
    }
    emit(objects, "payment_intent.succeeded", intent)
    return intent


def _charge_of(objects: Objects, intent: Object) -> Object:
    _expect(intent, "succeeded")
    return objects.get("charge", intent["latest_charge"])


def _about(charge: Object) -> dict[str, Any]:
    return {
        "charge": charge["id"],
        "payment_intent": charge["payment_intent"],
        "currency": charge["currency"],
    }


def create_refund(objects: Objects, params: Object) -> Object:
    if "payment_intent" in params:
        charge = _charge_of(objects, objects.get("payment_intent", params["payment_intent"]))
    elif "charge" in params:
        charge = objects.get("charge", params["charge"])
    else:
        raise Refusal("Give a payment_intent or a charge", code="parameter_missing")
    if any(d["status"] in _FUNDS_HELD for d in objects.list("dispute", {"charge": charge["id"]})):
        raise Refusal("This charge has been charged back", code="charge_disputed")
    left = charge["amount"] - charge["amount_refunded"]
    if not left:
        raise Refusal("This charge has already been refunded", code="charge_already_refunded")
    amount = params.get("amount", left)
    if not 0 < amount <= left:
        raise Refusal(f"The refund must be between 1 and the unrefunded {left}", param="amount")
    refund = shapes.make(
        stripe.Refund,
        "re",
        **_about(charge),
        amount=amount,
        status="succeeded",
        reason=params.get("reason"),
        metadata=params.get("metadata", {}),
    )
    emit(objects, "refund.created", refund)
    charge |= {"amount_refunded": charge["amount_refunded"] + amount, "refunded": amount == left}
    emit(objects, "charge.refunded", charge)
    return refund


def fail_refund(objects: Objects, refund: Object) -> Object:
    if refund["status"] == "failed":
        raise Refusal("That refund has already failed")
    charge = objects.get("charge", refund["charge"])
    objects.put(
        charge
        | {"amount_refunded": charge["amount_refunded"] - refund["amount"], "refunded": False}
    )
    refund |= {"status": "failed", "failure_balance_transaction": new_id("txn")}
    emit(objects, "refund.failed", refund)
    return refund


def open_dispute(
    objects: Objects, intent: Object, *, inquiry: bool = False, amount: int | None = None
) -> Object:
    charge = objects.put(_charge_of(objects, intent) | {"disputed": True})
    dispute = shapes.make(
        stripe.Dispute,
        "dp",
        **_about(charge),
        amount=amount or charge["amount"],
        reason="fraudulent",
    )
    status = "warning_needs_response" if inquiry else "needs_response"
    return _set_status(objects, dispute, status, "created")


def move_dispute(objects: Objects, dispute: Object, status: str) -> Object:
    if dispute["status"] in _DISPUTE_CLOSED or status not in _DISPUTE_CLOSED | _DISPUTE_OPEN:
        raise Refusal(f"A dispute cannot go from {dispute['status']} to {status}")
    return _set_status(
        objects, dispute, status, "closed" if status in _DISPUTE_CLOSED else "updated"
    )


def _set_status(objects: Objects, dispute: Object, status: str, event: str) -> Object:
    moved = (dispute["status"] in _FUNDS_HELD) - (status in _FUNDS_HELD)
    dispute["status"] = status
    if moved:
        entry = {
            "id": new_id("txn"),
            "object": "balance_transaction",
            "amount": moved * dispute["amount"],
        }
        dispute["balance_transactions"].append(entry)
    emit(objects, f"charge.dispute.{event}", dispute)
    if moved:
        emit(objects, f"charge.dispute.funds_{'reinstated' if moved > 0 else 'withdrawn'}", dispute)
    return dispute
