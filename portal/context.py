"""What a request can reach."""

from flask import current_app, request, url_for

from engine.core.database import Tx
from engine.pricing.book import Edition, PriceBook
from portal.runtime import Runtime


def runtime() -> Runtime:
    found: Runtime = current_app.extensions["turnledger"]
    return found


def price_book(tx: Tx) -> Edition:
    """The prices as they are now. The process keeps what it has read until they change."""
    prices: PriceBook = current_app.extensions.setdefault("price book", PriceBook())
    return prices.current(tx)


def absolute(path: str) -> str:
    """Only a sandbox, which answers to loopback names alone, takes its address from the request."""
    settings = runtime().settings
    if runtime().deployment.sandbox and settings.public_url is None:
        return request.host_url.rstrip("/") + path
    return settings.base_url + path


def back_to(topup_id: str) -> str:
    """Where Checkout sends the buyer, whether or not they pay."""
    return absolute(url_for("stripe.returned", topup_id=topup_id))
