"""Topping up, which only an owner can start and only Stripe can finish."""

import secrets
from functools import cache

from babel import Locale
from flask import Blueprint, Response, render_template, url_for

from engine.core.models.payments import AutoTopup, TopupState
from engine.core.periods import utcnow
from engine.core.validation import check_name
from engine.errors import Invalid
from engine.money import ceil_div
from engine.payments import auto_topup, purchases, topups
from engine.payments.purchases import Purchase
from engine.reporting import corrections, ledger
from engine.stripe_api import customers
from portal import form_values
from portal.actions import payments
from portal.context import absolute, back_to, runtime
from portal.web import forms
from portal.web.access import Access, actor, field, for_tenant, form_of, go, see, window

blueprint = Blueprint("topups", __name__, url_prefix="/t/<tenant>")

_PRESETS_IN_SMALLEST_PAYMENTS = (20, 50, 200, 1000)


@blueprint.get("/topup")
@for_tenant()
def page(access: Access) -> str:
    with access.read() as tx:
        auto = auto_topup.standing(tx, access.tenant, utcnow())
        history = topups.page(tx, access.key, window(20))
        plan = topups.latest_of_plan(tx, access.key)
    currency, debt = runtime().deployment.currency, purchases.debt(auto.wallet)
    presets = [currency.smallest_payment * times for times in _PRESETS_IN_SMALLEST_PAYMENTS]
    if auto.wallet.postpaid:
        presets = [max(ceil_div(debt, currency.step) * currency.step, currency.smallest_payment)]
    return render_template(
        "tenant/topup.html",
        wallet=auto.wallet,
        debt=debt,
        takes_credit=purchases.takes_credit(auto.wallet),
        page=history,
        auto=auto,
        plan=plan,
        now=utcnow(),
        presets=presets,
        stripe=runtime().stripe_settings(),
        attempt=secrets.token_hex(16),
    )


@blueprint.post("/topup")
@for_tenant("owner")
@form_of("topups.page")
def start(access: Access) -> Response:
    amount = form_values.amount(field("amount"), "amount", runtime().deployment.currency)
    by_invoice, save_card = field("method") == "invoice", bool(field("save_card"))
    code = field("promotion_code")
    # Sending the form again, also after Stripe has failed, comes to the same top-up.
    attempt = field("attempt")[:32] or secrets.token_hex(16)
    key = check_name(
        f"form {attempt} {amount} {code[:60]} {by_invoice} {save_card}", "promotion_code"
    )
    purchase = Purchase(amount, by_invoice, code, save_card, idempotency_key=key)
    topup = payments.start_topup(actor(), access.tenant, purchase, back_to)
    if topup.state == TopupState.AWAITING_PAYMENT and topup.checkout_url:
        return go(topup.checkout_url)
    return see("topups.detail", topup_id=topup.id)


@blueprint.get("/topups/<topup_id>")
@for_tenant()
def detail(access: Access, topup_id: str) -> str:
    with access.read() as tx:
        topup = topups.get(tx, access.key, topup_id)
        payment, entries = topups.payment(tx, topup), ledger.of_topup(tx, access.key, topup_id)
        correction = corrections.of_topups(tx, access.key, [topup_id]).get(topup_id)
    return render_template(
        "tenant/topup_detail.html",
        topup=topup,
        payment=payment,
        entries=entries,
        correction=correction,
    )


@blueprint.get("/topups/<topup_id>/receipt")
@for_tenant()
def receipt(access: Access, topup_id: str) -> Response:
    with access.read() as tx:
        topup = topups.get(tx, access.key, topup_id)
    return go(purchases.payment_link(runtime().stripe_account, topup))


@blueprint.post("/plan")
@for_tenant("owner")
@form_of("topups.page")
def manage_plan(access: Access) -> Response:
    back = absolute(url_for("topups.page"))
    return go(customers.portal_link(runtime().stripe_account, access.tenant, back))


def _as_typed(rule: AutoTopup | None) -> dict[str, str]:
    amounts = (rule.threshold, rule.amount, rule.monthly_cap) if rule else (None,) * 3
    typed = ["" if each is None else form_values.typed_amount(each) for each in amounts]
    return dict(zip(("threshold", "refill", "monthly_cap"), typed, strict=True))


@blueprint.post("/auto-topup")
@for_tenant("owner")
@form_of("topups.page")
def enable_auto(access: Access) -> str:
    with access.read() as tx:
        saved = _as_typed(auto_topup.rule_of(tx, access.key))
    wanted, currency = saved | forms.changed(**saved), runtime().deployment.currency
    if field("was.refill") and not saved["refill"]:
        raise Invalid("auto top-up was turned off after you opened this page")
    amounts = [form_values.amount(text, name, currency) for name, text in wanted.items()]
    payments.set_auto_topup(actor(), access.tenant, *amounts)
    return "Auto top-up is on."


@blueprint.post("/auto-topup/off")
@for_tenant("owner")
@form_of("topups.page")
def disable_auto(access: Access) -> str:
    payments.turn_off_auto_topup(actor(), access.tenant)
    return "Auto top-up is off."


@blueprint.post("/card/remove")
@for_tenant("owner")
@form_of("topups.page")
def remove_card(access: Access) -> str:
    payments.remove_card(actor(), access.tenant)
    return "The card is removed, and auto top-up is off."


@cache
def _countries() -> dict[str, str]:
    # These codes name unions, or places that have no postal addresses of their own.
    not_countries = {"EU", "EZ", "UN", "QO", "XA", "XB", "ZZ", "CP", "CQ", "DG", "EA", "IC"}
    named = Locale("en").territories.items()
    found = [(code, name) for code, name in named if code.isalpha() and code not in not_countries]
    return dict(sorted(found, key=lambda country: country[1]))


@blueprint.get("/billing-address")
@for_tenant("owner")
def address(access: Access) -> str:
    return render_template("tenant/address.html", countries=_countries())


@blueprint.post("/billing-address")
@for_tenant("owner")
@form_of("topups.address")
def set_address(access: Access) -> str:
    if field("country") not in _countries():
        raise Invalid("country must be one from the list", "country")
    required = [check_name(field(name), name) for name in ("line1", "city")]
    optional = [field(name) and check_name(field(name), name) for name in ("state", "postal_code")]
    line1, city, state, postal_code = *required, *optional
    given = customers.Address(line1, city, state, postal_code, field("country"))
    payments.set_address(actor(), access.tenant, given)
    return "The address is saved. Any invoice that was waiting for it is being sent."
