"""Stripe's refusals. Unlike an outage, none is cured by sending the same request again."""

from engine.errors import Invalid, Misconfigured


class StripeRefused(Misconfigured):
    """Only staff can put it right. `detail` is for the customer, and `reason` for staff."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            "Stripe refused this because of how payments are set up here. Trying again will not "
            "help until our staff, who have been told, put it right"
        )
        self.reason = reason

    def __str__(self) -> str:
        return self.reason


class CustomerGone(Invalid):
    """The customer was deleted at Stripe, or never existed."""


class AddressNeeded(Invalid):
    def __init__(self) -> None:
        super().__init__("Stripe needs a billing address to work out the tax on an invoice")
