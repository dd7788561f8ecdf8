"""Every state of a top-up has its badge, its sentence and its next step."""

import pytest

from engine.core.models.payments import TopupState
from engine.errors import Problem
from tests.harness import CARD
from tests.payments.helpers import BANK, DISPUTED, fail, fresh, refund, words

PAY, AGAIN = "Continue to payment", "Start a new top-up"
WORDS = {
    "preparing": ("Being prepared", "Nothing has been charged", None),
    "not_started": ("Not started", "could not be set up, and nothing was charged", AGAIN),
    "awaiting_payment": ("Awaiting payment", "This has not been paid yet", PAY),
    "invoiced": ("Invoiced", "$10.00 is added to the wallet when it is paid", "Pay the invoice"),
    "charging": ("Charging", "The saved card is being charged", None),
    "unconfirmed": ("Being confirmed", "do not pay again", None),
    "processing": ("Processing", "The credit arrives when the bank confirms it", None),
    "paid": ("Paid", "$10.00 was added to the wallet", None),
    "partly_refunded": (
        "Partly refunded",
        "$4.00 was taken back out of the wallet. $6.00 of",
        None,
    ),
    "refunded": ("Refunded", "$10.00 was taken back out of the wallet. Nothing of this", None),
    "disputed": ("Disputed", "It comes back if the dispute is withdrawn or fails", None),
    "charged_back": ("Charged back", "$10.00 was taken out of the wallet for good", None),
    "failed": ("Failed", "nothing was credited. The bank refused the debit.", AGAIN),
    "too_small": ("Not collected", "below the least that Stripe collects", AGAIN),
    "expired": ("Expired", "The checkout expired unpaid, and nothing was charged", AGAIN),
    "cancelled": ("Cancelled", "the card was not charged", None),
    "void": ("Void", "there is nothing to pay and nothing was credited", None),
    "mismatch": ("Needs review", "Our staff have been told; do not pay again", None),
}
# These last a moment, or need a fault at Stripe; other tests reach them as a customer would.
SET = {
    "preparing": "session = NULL, checkout_url = NULL",
    "charging": "automatic = true",
    "unconfirmed": "unconfirmed = true",
    "cancelled": "automatic = true, status = 'expired'",
    "mismatch": "status = 'mismatch'",
}


def bring_about(site, tenant, state):
    api, by_invoice = site.stripe_account.api, state in ("invoiced", "void", "too_small")
    if state in ("not_started", "too_small"):
        site.control("controls", minimum=5000) if by_invoice else fail(site, "POST /v1/checkout")
        with pytest.raises(Problem):
            site.start_topup(tenant, "10", by_invoice=by_invoice)
        return
    topup = site.start_topup(tenant, "10", by_invoice=by_invoice)
    cards = {"processing": BANK, "failed": BANK, "disputed": DISPUTED, "charged_back": DISPUTED}
    if state in SET:
        site.sql(f"UPDATE topups SET {SET[state]} WHERE id = %s", [topup.id])
    elif state == "expired":
        api.checkout.sessions.expire(topup.session)
    elif state == "void":
        api.invoices.void_invoice(topup.stripe_invoice)
    elif state not in ("awaiting_payment", "invoiced"):
        site.pay(topup.checkout_url, cards.get(state, CARD))
    intent = (topup := fresh(site, topup)).payment_intent
    if state.endswith("refunded"):
        refund(site, topup, 400 if state == "partly_refunded" else None)
    elif state == "failed":
        site.control(f"payment_intents/{intent}/fail")
    elif state == "charged_back":
        site.control(f"disputes/{api.disputes.list({'payment_intent': intent}).data[0].id}/lost")


@pytest.mark.parametrize("state", list(map(str, TopupState)))
def test_a_top_up_says_what_is_so(shop, state):
    tenant, (badge, sentence, step) = shop.tenant(email="a@example.com"), WORDS[state]
    bring_about(shop, tenant, state)
    [topup], owner = shop.api.all(f"/v1/tenants/{tenant.id}/topups"), shop.browser("owner", tenant)

    page = words(owner.get(f"/t/{tenant.id}/topups/{topup['id']}"))

    assert topup["state"] == state
    assert f"Top-up of $10.00 {badge}" in page
    assert sentence in page
    assert [each for each in (PAY, AGAIN, "Pay the invoice") if each in page] == [step] * bool(step)
    assert badge in words(owner.get(f"/t/{tenant.id}/topup")).partition("History")[2]
