"""The pages that a buyer sees: Checkout, a receipt, an invoice and the customer portal."""

from decimal import Decimal

from babel.numbers import format_currency, get_currency_precision
from flask import Blueprint, abort, redirect, render_template, request
from flask.typing import ResponseReturnValue

from sandbox import checkout, invoices, payments, subscriptions
from sandbox.store import Store, now
from sandbox.webhooks import Courier


def _money(minor: int, currency: str) -> str:
    code = currency.upper()
    places = 2 if code in ("ISK", "UGX") else get_currency_precision(code)
    return format_currency(Decimal(minor).scaleb(-places), code, locale="en_US")


def _number() -> str:
    return "".join(filter(str.isdigit, request.form.get("card_number", "")))


def blueprint(store: Store, courier: Courier) -> Blueprint:
    pages = Blueprint("pages", __name__)
    pages.add_app_template_filter(_money, "money")
    pages.add_app_template_global(payments.METHODS, "methods")  # type: ignore[arg-type]

    @pages.route("/pay/<session_id>", methods=["GET", "POST"])
    def pay(session_id: str) -> ResponseReturnValue:
        error = None
        with store.open() as objects:
            session = objects.get("checkout.session", session_id)
            if session["status"] == "open" and session["expires_at"] <= now():
                checkout.expire(objects, session)
            if session["status"] == "open" and request.method == "POST":
                origin = request.host_url.rstrip("/")
                error = checkout.pay(objects, origin, session, _number())
        courier.deliver_soon(objects.events)
        if session["status"] == "complete" and request.method == "POST":
            return redirect(
                session["success_url"].replace("{CHECKOUT_SESSION_ID}", session_id), 303
            )
        page = render_template("pay.html", item=session, due=session["amount_total"], error=error)
        return page, 402 if error else 200

    @pages.route("/invoices/<invoice_id>", methods=["GET", "POST"])
    def invoice(invoice_id: str) -> ResponseReturnValue:
        error = None
        with store.open() as objects:
            item = objects.get("invoice", invoice_id)
            if not (item["hosted_invoice_url"] or "").endswith(request.full_path.rstrip("?")):
                abort(410)
            if item["status"] in ("open", "uncollectible") and request.method == "POST":
                if payments.METHODS.get(_number(), "").startswith("succeeds"):
                    item = invoices.pay(objects, request.host_url.rstrip("/"), item)
                else:
                    item, error = invoices.fail_payment(objects, item), "Your card was declined."
        courier.deliver_soon(objects.events)
        page = render_template("pay.html", item=item, due=item["amount_due"], error=error)
        return page, 402 if error else 200

    @pages.get("/receipts/<charge_id>")
    def receipt(charge_id: str) -> str:
        with store.open() as objects:
            charge = objects.get("charge", charge_id)
        return render_template("pay.html", item=charge, due=charge["amount"])

    @pages.route("/portal/<session_id>", methods=["GET", "POST"])
    def portal(session_id: str) -> str:
        with store.open() as objects:
            session = objects.get("billing_portal.session", session_id)
            theirs = objects.list("subscription", {"customer": session["customer"]})
            for subscription in theirs:
                if subscription["id"] == request.form.get("cancel"):
                    subscriptions.cancel(objects, subscription)
        courier.deliver_soon(objects.events)
        return render_template("portal.html", item=session, subscriptions=theirs)

    return pages
