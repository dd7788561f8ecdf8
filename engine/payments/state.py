"""What Stripe's objects say that a top-up is worth now."""

from dataclasses import dataclass, replace

from engine.money import Nanos
from engine.payments.topups import Payment, Topup
from engine.stripe_api.account import (
    TOPUP_TAG,
    Object,
    StripeAccount,
    calling_stripe,
    every,
    tagged,
)

_REFUND_HAS_LEFT = {"pending", "requires_action", "succeeded"}
_DISPUTE_HAS_LEFT = {
    "needs_response",
    "under_review",
    "appeal_needs_response",
    "appeal_under_review",
    "lost",
}


@dataclass(frozen=True, slots=True)
class State:
    status: str
    payment: Payment | None = None
    refunded: Nanos = 0
    disputed: Nanos = 0
    problem: str | None = None
    intent: Object | None = None


def fetch(account: StripeAccount, topup: Topup) -> State:
    api = account.api
    with calling_stripe():
        session = api.checkout.sessions.retrieve(topup.session).to_dict() if topup.session else None
        intent_id = session["payment_intent"] if session else topup.payment_intent
        intent, refunds, disputes = None, [], []
        if intent_id:
            intent = api.payment_intents.retrieve(
                intent_id, {"expand": ["latest_charge"]}
            ).to_dict()
        if intent and intent["status"] == "succeeded":
            refunds = list(every(api.refunds, payment_intent=intent_id))
            disputes = list(every(api.disputes, payment_intent=intent_id))
    return judge(account, topup, session, intent, refunds, disputes)


def judge(
    account: StripeAccount,
    topup: Topup,
    session: Object | None,
    intent: Object | None,
    refunds: list[Object],
    disputes: list[Object],
) -> State:
    source = session or intent
    if source is None:
        return State(topup.status, problem=topup.problem)
    status = _session_status(session, intent) if session else _automatic_status(source)
    error = (intent or {}).get("last_payment_error") or {}
    if status != "paid":
        return State(status, problem=error.get("message"), intent=intent)

    minor = account.currency.minor
    if session:
        details = session["total_details"]
        face, paid = session["amount_subtotal"] * minor, session["amount_total"] * minor
        discount, tax = details["amount_discount"] * minor, details["amount_tax"] * minor
    else:
        face, paid, discount, tax = (
            source["amount"] * minor,
            source["amount_received"] * minor,
            0,
            0,
        )
    for wrong, what in [
        (
            tagged(source, TOPUP_TAG) != topup.id or source.get("mode", "payment") != "payment",
            "purpose",
        ),
        (source["livemode"] != account.live, "mode"),
        (source["currency"] != account.currency.code.lower(), "currency"),
        (face != topup.amount or paid != face - discount + tax, "amount"),
        (discount > topup.discount, "discount"),
    ]:
        if wrong:
            return State("mismatch", problem=f"Stripe shows another {what}.", intent=intent)

    payment = Payment(intent["id"] if intent else source["id"], paid, discount, tax)
    state = State("paid", payment, intent=intent)
    if not paid:
        return state
    refunded = sum(r["amount"] for r in refunds if r["status"] in _REFUND_HAS_LEFT) * minor
    disputed = sum(d["amount"] for d in disputes if _withdrawn(d)) * minor
    # Credit goes back in the proportion that the money did. A dispute can cover the whole of a
    # payment that is partly refunded, so together they stop at the face value.
    by_refund = min(face * refunded // paid, face)
    in_all = min(face * (refunded + disputed) // paid, face)
    return replace(state, refunded=by_refund, disputed=in_all - by_refund)


def _withdrawn(dispute: Object) -> bool:
    if dispute["status"] == "prevented":
        return sum(each["amount"] for each in dispute["balance_transactions"]) < 0
    return dispute["status"] in _DISPUTE_HAS_LEFT


def _session_status(session: Object, intent: Object | None) -> str:
    if session["status"] != "complete":
        return "expired" if session["status"] == "expired" else "open"
    if session["payment_status"] == "paid":
        return "paid"
    if session["payment_status"] == "no_payment_required" and session["amount_total"] == 0:
        return "paid"
    given_up = intent and intent["status"] in ("requires_payment_method", "canceled")
    return "failed" if given_up else "processing"


def _automatic_status(intent: Object) -> str:
    """Nobody is there to authenticate, so a payment that needs its customer has failed."""
    return {
        "succeeded": "paid",
        "requires_confirmation": "open",
        "requires_payment_method": "failed",
        "requires_action": "failed",
        "canceled": "expired",
    }.get(intent["status"], "processing")
