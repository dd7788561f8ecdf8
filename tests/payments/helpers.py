"""The stand-in's test cards, and what several payment tests do."""

DECLINED, DISPUTED, INQUIRY = "4000000000000002", "4000000000000259", "4000000000001976"
NEEDS_AUTHENTICATION, BANK = "4000002760003184", "000123456789"
SECRET = "whsec_for_tests"


def refund(site, topup, cents=None):
    amount = {"amount": cents} if cents else {}
    return site.stripe_account.api.refunds.create(
        {"payment_intent": topup.payment_intent} | amount
    ).id
