"""A process that dies around any call to Stripe leaves each trial, invoice and plan to land once."""

import pytest

from engine.payments import stripe_events
from tests.payments.helpers import ask, kinds, subscribe, time_passes
from tests.selling.helpers import is_sound, killed

pytestmark = pytest.mark.slow

CONNECTED = """
from dataclasses import replace
from engine.payments import plans, purchases
from engine.tenants import tenants
from portal import runtime, settings

here = runtime.Runtime(replace(settings.load(), stand_in_url=arguments[0]))
account = here.stripe_account
"""
BUYS = f"""{CONNECTED}
with here.payments.transaction() as tx:
    tenant = tenants.get(tx, arguments[1])
purchase = purchases.Purchase(5 * 10**9, True, arguments[2], idempotency_key="k")
purchases.start(account, tenant, purchase, str)
"""


@pytest.mark.parametrize("code", ["TRIAL5", ""])
def test_a_top_up_by_invoice(shop, code):
    for kills in range(20):
        tenant, place = (
            shop.tenant(email="a@example.com"),
            (kills // 2 + 1, ["before", "after"][kills % 2]),
        )
        died = killed(shop, *place, shop.stripe.url, tenant.id, code, program=BUYS)
        shop.control("forget-keys")
        time_passes(shop)
        if kills % 4 < 2:
            stripe_events.sweep(shop.stripe_account, {"at": 2**40})

        topup = ask(shop, tenant, "5", "k", method="invoice", promotion_code=code or None).json()
        shop.pay(topup["checkout_url"])

        theirs = shop.stripe_account.api.invoices.list({"customer": shop.customer(tenant)}).data
        assert (kinds(shop, tenant), [i.status for i in theirs]) == ([("topup", "5.00")], ["paid"])
        if not died:
            break
    assert (died, kills >= 8, is_sound(shop)) == (False, True, True)


def test_a_plans_invoice(shop):
    shop.control("controls", drop=1)
    for kills in range(1, 20):
        tenant, memo = shop.tenant(), stripe_events.sweep(shop.stripe_account)
        invoice = subscribe(shop, shop.customer(tenant)).latest_invoice
        credits = f"{CONNECTED}plans.credit(account, arguments[1])"
        died = killed(shop, kills, "after any call", shop.stripe.url, invoice, program=credits)

        stripe_events.sweep(shop.stripe_account, memo)

        assert kinds(shop, tenant) == [("topup", "25.00")]
        if not died:
            break
    assert (died, kills >= 7, is_sound(shop)) == (False, True, True)
