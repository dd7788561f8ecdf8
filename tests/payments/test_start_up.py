"""`serve` checks its Stripe settings."""

import pytest


@pytest.mark.parametrize(
    ("payments", "variables", "complaint"),
    [
        ("stripe-test", {"STRIPE_KEY": "sk_test_x"}, "WEBHOOK_SECRET"),
        (
            "stripe-test",
            {"STRIPE_KEY": "sk_live_x", "STRIPE_WEBHOOK_SECRET": "whsec_x"},
            "a test key",
        ),
        (
            "stripe-live",
            {"STRIPE_KEY": "sk_test_x", "STRIPE_WEBHOOK_SECRET": "whsec_x"},
            "a live key",
        ),
    ],
)
def test_serve_refuses_to_start_without_a_secret_or_with_the_other_modes_key(
    new_site, payments, variables, complaint
):
    result = new_site(payments=payments, **variables).cli("serve", "--port", "0", "--no-worker")
    assert (result.returncode, complaint in result.stderr, "sk_live_x" in result.stderr) == (
        1,
        True,
        False,
    )
