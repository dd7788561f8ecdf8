"""Prices and subscriptions. No clock runs here: a subscription renews when it is told to."""

import stripe

from sandbox import invoices, shapes
from sandbox.shapes import pick
from sandbox.store import Object, Objects, Refusal, now
from sandbox.webhooks import emit

_DAYS = {"day": 1, "week": 7, "month": 30, "year": 365}


def create_product(objects: Objects, params: Object) -> Object:
    fields = pick(params, "name", "metadata")
    return objects.put(shapes.make(stripe.Product, "prod", active=True, **fields))


def create_price(objects: Objects, params: Object) -> Object:
    if ("product" in params) == ("product_data" in params) or "unit_amount" not in params:
        raise Refusal("The stand-in needs a unit_amount, and one of product and product_data")
    if "product" in params:
        product = objects.get("product", params["product"])
    else:
        product = create_product(objects, params["product_data"])
    price = shapes.make(
        stripe.Price,
        "price",
        **pick(params, "currency", "unit_amount", "recurring", "metadata", "nickname"),
        active=True,
        product=product["id"],
        type="recurring" if "recurring" in params else "one_time",
    )
    return objects.put(price)


def update_price(objects: Objects, price: Object, params: Object) -> Object:
    metadata = price["metadata"] | params.get("metadata", {})
    return objects.put(price | pick(params, "nickname", "active") | {"metadata": metadata})


def _items(objects: Objects, wanted: list[Object], before: list[Object]) -> list[Object]:
    items = {item["id"]: item for item in before}
    for each in wanted:
        item = items.get(each.get("id")) or shapes.make(stripe.SubscriptionItem, "si", quantity=1)
        if "price" in each:
            item["price"] = objects.get("price", each["price"])
        if not item["price"].get("recurring"):
            raise Refusal("Each item needs a recurring price", param="items")
        items[item["id"]] = item | pick(each, "quantity")
    if not items:
        raise Refusal("Missing required param: items", param="items", code="parameter_missing")
    return list(items.values())


def create(objects: Objects, origin: str, params: Object) -> Object:
    objects.get("customer", params.get("customer", ""))
    items = _items(objects, params.get("items", []), [])
    subscription = shapes.make(
        stripe.Subscription,
        "sub",
        **pick(params, "customer", "metadata"),
        currency=items[0]["price"]["currency"],
        _discounts=params.get("discounts") or [],
        _paid_until=now(),
    )
    subscription["items"]["data"] = items
    return renew(objects, origin, subscription, reason="subscription_create")


def renew(
    objects: Objects,
    origin: str,
    subscription: Object,
    *,
    pays: bool = True,
    reason: str = "subscription_cycle",
) -> Object:
    if subscription["status"] == "canceled":
        raise Refusal("That subscription has been cancelled")
    items = subscription["items"]["data"]
    recurring, start = items[0]["price"]["recurring"], subscription["_paid_until"]
    end = start + _DAYS[recurring["interval"]] * recurring.get("interval_count", 1) * 86_400
    for item in items:
        item |= {"current_period_start": start, "current_period_end": end}
    subscription |= {"_paid_until": end, "status": "active" if pays else "past_due"}
    lines = [_line(objects, subscription, item) for item in items]
    return _invoice(objects, origin, subscription, lines, reason, pays=pays)


def update(objects: Objects, origin: str, subscription: Object, params: Object) -> Object:
    """With `always_invoice`, a change is prorated as if half of the period were left."""
    before = subscription["items"]["data"]
    unused = [_line(objects, subscription, item, share=-0.5) for item in before]
    items = subscription["items"]["data"] = _items(objects, params.get("items", []), before)
    if params.get("proration_behavior") != "always_invoice":
        return objects.put(subscription)
    lines = unused + [_line(objects, subscription, item, share=0.5) for item in items]
    return _invoice(objects, origin, subscription, lines, "subscription_update", pays=True)


def cancel(objects: Objects, subscription: Object) -> Object:
    subscription |= {"status": "canceled", "canceled_at": now()}
    emit(objects, "customer.subscription.deleted", subscription)
    return subscription


def _line(objects: Objects, subscription: Object, item: Object, share: float = 1) -> Object:
    price, quantity = item["price"], item["quantity"]
    details = {
        "subscription": subscription["id"],
        "subscription_item": item["id"],
        "proration": share != 1,
    }
    return shapes.make(
        stripe.InvoiceLineItem,
        "il",
        amount=int(price["unit_amount"] * quantity * share),
        currency=price["currency"],
        quantity=quantity,
        description=f"{quantity} × {objects.get('product', price['product'])['name']}",
        period={"start": item["current_period_start"], "end": item["current_period_end"]},
        parent={"type": "subscription_item_details", "subscription_item_details": details},
        pricing={"type": "price_details", "price_details": {"price": price["id"]}},
    )


def _invoice(
    objects: Objects,
    origin: str,
    subscription: Object,
    lines: list[Object],
    reason: str,
    *,
    pays: bool,
) -> Object:
    terms = pick(subscription, "customer", "currency") | {"discounts": subscription["_discounts"]}
    details = {"subscription": subscription["id"], "metadata": subscription["metadata"]}
    draft = invoices.create(objects, terms) | {
        "billing_reason": reason,
        "parent": {"type": "subscription_details", "subscription_details": details},
    }
    invoice = invoices.finalize(objects, origin, invoices.add_up(objects, draft, lines))
    if invoice["status"] == "open" and pays:
        invoices.pay(objects, origin, invoice)
    elif invoice["status"] == "open":
        invoices.fail_payment(objects, invoice)
    return objects.put(subscription | {"latest_invoice": invoice["id"], "_discounts": []})
