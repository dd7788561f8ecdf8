"""What Stripe's objects say that a top-up is worth now."""

from dataclasses import dataclass, replace

from engine.core.models.payments import Purpose, Topup
from engine.money import Nanos
from engine.stripe_api import stripe_invoices
from engine.stripe_api.account import StripeAccount
from engine.stripe_api.objects import TOPUP_TAG, Object, tagged
from engine.stripe_api.records import Records, Reversals, reversals
from engine.stripe_api.stripe_invoices import StripeInvoice

TOO_SMALL = "Stripe does not collect so small an amount."


@dataclass(frozen=True, slots=True)
class Confirmed:
    """The figures of a `Payment`."""

    stripe_id: str
    paid: Nanos
    discount: Nanos = 0
    tax: Nanos = 0
    fee: Nanos = 0


@dataclass(frozen=True, slots=True)
class Reading:
    """`taken_back` is in credit, which differs from money where there was tax or a discount."""

    status: str
    payment: Confirmed | None = None
    taken_back: Reversals = Reversals()  # noqa: RUF009
    problem: str | None = None
    intent: Object | None = None
    invoice: StripeInvoice | None = None


def read(records: Records, topup: Topup) -> Reading:
    """Stripe having no record of a top-up that we hold to be paid reads as open."""
    if not topup.at_stripe:
        return Reading(topup.status, problem=topup.problem)
    if topup.stripe_invoice:
        invoice = stripe_invoices.read(records, topup.stripe_invoice)
        if invoice is None:
            return Reading("open")
        paid_by = {"id": invoice.intent_id} if invoice.intent_id else None
        return replace(
            _of_invoice(records.account, topup, invoice), intent=paid_by, invoice=invoice
        )

    session = records.session(topup.session) if topup.session else None
    intent_id = session["payment_intent"] if session else topup.payment_intent
    intent = records.intent(intent_id) if intent_id else None
    if (source := session or intent) is None:
        return Reading("open")
    status = _session_status(session, intent) if session else _automatic_status(source)
    if status != "paid":
        error = (intent or {}).get("last_payment_error") or {}
        return Reading(status, problem=error.get("message"), intent=intent)
    return replace(_of_payment(records, topup, source, intent), intent=intent)


def _of_payment(records: Records, topup: Topup, source: Object, intent: Object | None) -> Reading:
    if "total_details" in source:
        details = source["total_details"]
        figures = [source["amount_subtotal"], source["amount_total"]]
        figures += [details["amount_discount"], details["amount_tax"]]
    else:
        figures = [source["amount"], source["amount_received"], 0, 0]
    face, paid, discount, tax = (each * records.account.currency.minor for each in figures)
    ours = tagged(source, TOPUP_TAG) == topup.id and source.get("mode", "payment") == "payment"
    wrong = _other_terms(records.account, source) or _other_sums(topup, face, discount, tax, paid)
    if wrong or not ours:
        return _mismatch(wrong or "purpose")
    gone = reversals(records, [intent["id"]] if intent else [])
    payment = Confirmed((intent or source)["id"], paid, discount, tax)
    return Reading("paid", payment, _in_credit(gone, face, paid))


def _of_invoice(account: StripeAccount, topup: Topup, invoice: StripeInvoice) -> Reading:
    if invoice.status != "paid":
        # One that is written off as uncollectible can still be paid.
        return Reading("expired" if invoice.status == "void" else "open")
    wrong, face = _other_terms(account, invoice.source), topup.amount
    # A plan credits what its Price names, whatever the plan costs.
    if topup.purpose != Purpose.PLAN:
        sums = invoice.subtotal, invoice.discount, invoice.tax, invoice.total
        wrong = wrong or _other_sums(topup, *sums)
        if invoice.deferred:
            return Reading("failed", problem=TOO_SMALL)
    if wrong:
        return _mismatch(wrong)
    if (
        0
        < invoice.total
        <= invoice.source["pre_payment_credit_notes_amount"] * account.currency.minor
    ):
        return Reading("expired")

    step = account.currency.step
    tax = invoice.tax * invoice.cash // invoice.total // step * step if invoice.cash else 0
    bought = min(invoice.cash - tax, face)
    payment = Confirmed(invoice.id, bought + tax, face - bought, tax, invoice.cash - tax - bought)
    gone = replace(invoice.reversals, refunded=invoice.reversals.refunded + invoice.credited)
    return Reading("paid", payment, _in_credit(gone, face, invoice.total))


def _other_terms(account: StripeAccount, source: Object) -> str | None:
    if source["livemode"] != account.live:
        return "mode"
    return "currency" if source["currency"] != account.currency.code.lower() else None


def _other_sums(topup: Topup, face: Nanos, discount: Nanos, tax: Nanos, total: Nanos) -> str | None:
    if face != topup.amount or total != face - discount + tax:
        return "amount"
    return "discount" if discount > topup.discount else None


def _mismatch(what: str) -> Reading:
    return Reading("mismatch", problem=f"Stripe shows another {what}.")


def _in_credit(money: Reversals, face: Nanos, price: Nanos) -> Reversals:
    """Credit goes back in the proportion that the money did. A dispute can cover the whole of a
    payment that is partly refunded, so together they stop at the face value."""
    if price <= 0:
        return Reversals()
    by_refund = min(face * money.refunded // price, face)
    in_all = min(face * (money.refunded + money.disputed) // price, face)
    return Reversals(by_refund, in_all - by_refund, money.dispute_open)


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
