"""Customers, their saved cards, and the discounts that they can redeem."""

import stripe

from sandbox import shapes
from sandbox.shapes import pick
from sandbox.store import Object, Objects, Refusal


def save(objects: Objects, params: Object, customer: Object | None = None) -> Object:
    customer = customer or shapes.make(stripe.Customer, "cus", balance=0)
    customer |= pick(params, "name", "email", "metadata", "address", "balance", "description")
    if params.get("tax", {}).get("validate_location") == "immediately":
        check_tax_location(customer)
    return objects.put(customer)


def delete(objects: Objects, customer: Object) -> Object:
    objects.delete("customer", customer["id"])
    return {"id": customer["id"], "object": "customer", "deleted": True}


def check_tax_location(customer: Object) -> None:
    address = customer["address"] or {}
    needs_postal_code = address.get("country") in ("US", "CA")
    if not address.get("country") or (needs_postal_code and not address.get("postal_code")):
        message = "The customer's location cannot be determined from their address."
        raise Refusal(message, code="customer_tax_location_invalid")


def test_card(objects: Objects, token: str) -> Object | None:
    """Stripe's test token for a card that works stands for a new one each time it is used."""
    if token != "pm_card_visa":
        return None
    card = {"brand": "visa", "last4": "4242", "exp_month": 12, "exp_year": 2099}
    method = shapes.make(stripe.PaymentMethod, "pm", type="card", card=card)
    return objects.put(method | {"_number": "4242424242424242"})


def attach(objects: Objects, method: Object, params: Object) -> Object:
    return objects.put(method | {"customer": objects.get("customer", params["customer"])["id"]})


def detach(objects: Objects, method: Object) -> Object:
    if method["customer"] is None:
        raise Refusal("That payment method is not attached to a customer")
    return objects.put(method | {"customer": None})


def create_coupon(objects: Objects, params: Object) -> Object:
    if ("amount_off" in params) == ("percent_off" in params):
        raise Refusal("Give one of amount_off and percent_off")
    if "id" in params and objects.find("coupon", params["id"]):
        raise Refusal("Coupon already exists.", code="resource_already_exists")
    names = "id", "amount_off", "percent_off", "currency", "name", "max_redemptions", "metadata"
    fields = pick(params, *names)
    return objects.put(shapes.make(stripe.Coupon, "co", valid=True, duration="once", **fields))


def create_promotion_code(objects: Objects, params: Object) -> Object:
    objects.get("coupon", params["promotion"].get("coupon", ""))
    fields = pick(params, "promotion", "customer", "max_redemptions")
    code = shapes.make(stripe.PromotionCode, "promo", active=True, **fields)
    code["restrictions"] |= params.get("restrictions", {})
    return objects.put(code | {"code": params.get("code", code["id"][-8:]).upper()})


def _parts(objects: Objects, discount: Object) -> tuple[Object | None, Object]:
    if "promotion_code" not in discount:
        return None, objects.get("coupon", discount.get("coupon", ""))
    code = objects.get("promotion_code", discount["promotion_code"])
    return code, objects.get("coupon", code["promotion"]["coupon"])


def check_discounts(objects: Objects, discounts: list[Object], customer: str | None) -> None:
    for discount in discounts:
        code, coupon = _parts(objects, discount)
        if not coupon["valid"]:
            raise Refusal(f"Coupon expired: {coupon['id']}", code="coupon_expired")
        if code is None:
            continue
        has_paid = objects.list("charge", {"customer": customer}, limit=1)
        for barred, why in [
            (not code["active"], "it is no longer active"),
            (code["customer"] not in (None, customer), "it is for another customer"),
            (
                code["restrictions"]["first_time_transaction"] and has_paid,
                "the associated customer has prior transactions",
            ),
        ]:
            if barred:
                raise Refusal(f"This promotion code cannot be redeemed because {why}.")


def amount_off(objects: Objects, discounts: list[Object], subtotal: int) -> int:
    coupons = [_parts(objects, discount)[1] for discount in discounts]
    off = sum(c["amount_off"] or int(subtotal * c["percent_off"] / 100) for c in coupons)
    return max(min(off, subtotal), 0)


def redeem(objects: Objects, discounts: list[Object]) -> None:
    for discount in discounts:
        for item, usable in zip(_parts(objects, discount), ("active", "valid"), strict=True):
            if item:
                item["times_redeemed"] += 1
                objects.put(item | {usable: item["times_redeemed"] != item["max_redemptions"]})


def create_portal_session(objects: Objects, origin: str, params: Object) -> Object:
    objects.get("customer", params.get("customer", ""))
    fields = pick(params, "customer", "return_url")
    session = shapes.make(stripe.billing_portal.Session, "bps", **fields)
    return objects.put(session | {"url": f"{origin}/portal/{session['id']}"})
