"""Topping up, which only an owner can start and only Stripe can finish."""

import secrets

from flask import Blueprint, Response, render_template, url_for

from engine.core.periods import utcnow
from engine.core.validation import check_name
from engine.errors import NotFound
from engine.payments import auto_topup, checkout
from engine.payments import topups as topup_rows
from engine.reporting import ledger
from engine.stripe_api.account import calling_stripe
from engine.tenants import wallets
from portal.context import absolute, runtime
from portal.web import form_values
from portal.web.access import Access, field, for_tenant, form_of, go, see, window

blueprint = Blueprint("topups", __name__, url_prefix="/t/<tenant>")

_PRESETS_IN_SMALLEST_PAYMENTS = (20, 50, 200, 1000)


@blueprint.get("/topup")
@for_tenant()
def page(access: Access) -> str:
    with access.read() as tx:
        wallet = wallets.standing(tx, access.key, utcnow())
        history = topup_rows.page(tx, access.key, window(20))
        rule, card = auto_topup.rule_of(tx, access.key), auto_topup.saved_card(tx, access.key)
        charged = auto_topup.charged_this_month(tx, access.tenant, utcnow())
    smallest = runtime().deployment.currency.smallest_payment
    return render_template(
        "tenant/topup.html",
        wallet=wallet,
        page=history,
        rule=rule,
        card=card,
        charged=charged,
        presets=[smallest * times for times in _PRESETS_IN_SMALLEST_PAYMENTS],
        stripe=runtime().stripe_account.settings,
        attempt=secrets.token_hex(16),
    )


@blueprint.post("/topup")
@for_tenant("owner")
@form_of("topups.page")
def start(access: Access) -> Response:
    account = runtime().stripe_account
    amount = form_values.amount(field("amount"), "amount", account.currency)
    choices = f"{amount} {field('promotion_code')[:60]} {bool(field('save_card'))}"
    topup = checkout.start(
        account,
        access.tenant,
        amount,
        lambda topup_id: absolute(url_for("stripe.returned", topup_id=topup_id)),
        # A double click opens one checkout.
        idempotency_key=check_name(
            f"form {field('attempt')[:32] or secrets.token_hex(16)} {choices}", "promotion_code"
        ),
        promotion_code=field("promotion_code"),
        save_card=bool(field("save_card")),
    )
    with access.write() as tx:
        access.record(tx, "top-up started", f"{topup.id} {account.currency.say(amount)}")
    if topup.status == "open" and topup.checkout_url:
        return go(topup.checkout_url)
    return see("topups.detail", topup_id=topup.id)


@blueprint.get("/topups/<topup_id>")
@for_tenant()
def detail(access: Access, topup_id: str) -> str:
    with access.read() as tx:
        topup = topup_rows.get(tx, access.key, topup_id)
        payment, entries = topup_rows.payment(tx, topup), ledger.of_topup(tx, access.key, topup_id)
    return render_template(
        "tenant/topup_detail.html", topup=topup, payment=payment, entries=entries
    )


@blueprint.get("/topups/<topup_id>/receipt")
@for_tenant()
def receipt(access: Access, topup_id: str) -> Response:
    """Stripe's links to receipts expire, so a fresh one is fetched."""
    with access.read() as tx:
        topup = topup_rows.get(tx, access.key, topup_id)
    with calling_stripe():
        url = (
            topup.charge and runtime().stripe_account.api.charges.retrieve(topup.charge).receipt_url
        )
    if not url:
        raise NotFound("this top-up has no receipt")
    return go(url)


@blueprint.post("/auto-topup")
@for_tenant("owner")
@form_of("topups.page")
def enable_auto(access: Access) -> str:
    account = runtime().stripe_account
    amounts = [
        form_values.amount(field(n), n, account.currency)
        for n in ("threshold", "refill", "monthly_cap")
    ]
    auto_topup.enable(account, auto_topup.Rule(access.key, amounts[0], amounts[1], amounts[2]))
    with access.write() as tx:
        detail = "below {}, add {}, up to {} a month".format(*map(account.currency.say, amounts))
        access.record(tx, "auto top-up set", detail)
    return "Auto top-up is on."


@blueprint.post("/auto-topup/off")
@for_tenant("owner")
@form_of("topups.page")
def disable_auto(access: Access) -> str:
    auto_topup.disable(runtime().stripe_account, access.key)
    with access.write() as tx:
        access.record(tx, "auto top-up turned off")
    return "Auto top-up is off."
