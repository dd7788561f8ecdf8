"""Payment intents, refunds and disputes."""

from typing import Any

import stripe

from sandbox import settings, shapes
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
DECLINED, DISPUTED, INQUIRY, NEEDS_AUTHENTICATION, DELAYED = list(METHODS)[1:]
_MAXIMUM = 99_999_999
_FUNDS_HELD = {
    "needs_response",
    "under_review",
    "appeal_needs_response",
    "appeal_under_review",
    "lost",
}
_DISPUTE_CLOSED = {"won", "lost", "warning_closed", "prevented"}
_DISPUTE_OPEN = {"warning_needs_response", "warning_under_review"} | _FUNDS_HELD - {"lost"}


def check_amount(objects: Objects, amount: int, currency: str) -> None:
    if amount < (least := settings.minimum(objects, currency)):
        raise Refusal(
            f"The amount must convert to at least {least} cents.", code="amount_too_small"
        )
    if amount > _MAXIMUM:
        raise Refusal("The amount must have at most eight digits.", code="amount_too_large")


def collect(objects: Objects, origin: str, amount: int, currency: str, customer: str) -> Object:
    """A payment that goes through at once, as an invoice's does."""
    card = {"brand": "visa", "last4": "4242", "exp_month": 12, "exp_year": 2099}
    method = objects.put(shapes.make(stripe.PaymentMethod, "pm", type="card", card=card))
    wanted = {"amount": amount, "currency": currency, "customer": customer}
    intent = shapes.make(stripe.PaymentIntent, "pi", payment_method=method["id"], **wanted)
    return succeed(objects, origin, intent)


def create_intent(objects: Objects, origin: str, params: Object) -> Object:
    check_amount(objects, params["amount"], params["currency"])
    if customer := params.get("customer"):
        objects.get("customer", customer)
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
    method = objects.get("payment_method", intent["payment_method"])
    if method["customer"] is None:
        raise Refusal("That payment method has been detached, and may not be used again")
    number = method["_number"]
    if number in (DECLINED, NEEDS_AUTHENTICATION):
        code = "card_declined" if number == DECLINED else "authentication_required"
        error = decline(objects, intent, code)
        raise Refusal(error["message"], 402, type="card_error", code=code, payment_intent=intent)
    return succeed(objects, origin, intent)


def cancel_intent(objects: Objects, intent: Object) -> Object:
    _expect(intent, "requires_confirmation", "requires_payment_method")
    intent |= {"status": "canceled", "canceled_at": now()}
    emit(objects, "payment_intent.canceled", intent)
    return intent


def start_declining(objects: Objects, method: Object) -> Object:
    return objects.put(method | {"_number": DECLINED})


def _expect(intent: Object, *statuses: str) -> None:
    if intent["status"] not in statuses:
        raise Refusal(
            f"This PaymentIntent has a status of {intent['status']}",
            code="payment_intent_unexpected_state",
        )


def decline(objects: Objects, intent: Object, code: str) -> Object:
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


def succeed(objects: Objects, origin: str, intent: Object) -> Object:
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
