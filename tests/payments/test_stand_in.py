"""The stand-in takes what Stripe takes, and answers in Stripe's shapes."""

import json

import pytest
import requests

from tests.harness import SHARED
from tests.payments.helpers import (
    INQUIRY,
    refund,
)


def test_the_stand_in_refuses_what_the_sdk_does_not_define(shop):
    def error(path, **form):
        return shop.stripe.post(path, data=form).json()["error"]

    assert (
        error("/v1/checkout/sessions", **{"payment_method_types[0]": "card"})["param"]
        == "payment_method_types"
    )
    assert (
        error("/v1/checkout/sessions", **{"line_items[0][cost]": "1"})["param"]
        == "line_items[0][cost]"
    )
    assert error("/v1/refunds", amount="lots")["param"] == "amount"
    assert (
        requests.post(
            f"{shop.stripe.url}/v1/refunds", auth=("sk_live_x", ""), timeout=30
        ).status_code
        == 401
    )


@pytest.mark.skipif(not SHARED.exists(), reason="Stripe's samples are not beside the checkout")
def test_the_stand_ins_objects_have_stripes_shapes(shop):
    tenant, api = shop.tenant(email="a@example.com"), shop.stripe_account.api
    refund(shop, shop.top_up(tenant, "5", INQUIRY), 100)
    customer = {"customer": shop.customer(tenant), "currency": "usd"}
    api.invoice_items.create(
        customer | {"amount": 100, "invoice": api.invoices.create(customer).id}
    )

    for kind, sample in json.loads((SHARED / "data" / "stripe-objects.json").read_text()).items():
        path = "checkout/sessions" if kind == "checkout.session" else f"{kind}s"
        ours = shop.stripe.get(f"/v1/{path}").json()["data"][0]
        assert sample.keys() - ours.keys() == set(), kind
        for name, value in sample.items():
            assert None in (value, ours[name]) or type(ours[name]) is type(value), (kind, name)
