"""Invoices at Stripe: issuing one exactly once, and reading what has become of it.

A postpaid month and a top-up that is paid by invoice both go through here.
"""

from collections.abc import Callable
from dataclasses import dataclass

from engine.core.models.tenants import Tenant
from engine.errors import NotFound, Problem
from engine.money import Nanos
from engine.stripe_api import customers
from engine.stripe_api.account import StripeAccount
from engine.stripe_api.objects import Object, every, find, once, tagged
from engine.stripe_api.records import Records, Reversals, reversals

DAYS_UNTIL_DUE = 30


@dataclass(frozen=True, slots=True)
class Order:
    """One line to invoice. If `discount` covers it, nothing is sent and no tax is worked out."""

    tag: tuple[str, str]
    amount: Nanos
    description: str
    discount: Object | None = None
    covered: bool = False


def issue(
    account: StripeAccount,
    tenant: Tenant,
    order: Order,
    known_id: str | None,
    attempt: int,
    keep: Callable[[str], str],
) -> str:
    """Take an invoice from wherever an earlier attempt left it to sent. Returns its id.

    `keep` stores a draft's id in place of `known_id`, and returns the id that is then stored. Only
    that draft is ever finalised, so racing callers cannot bill twice.
    """
    api = account.api

    def for_customer(customer: str) -> str:
        if not order.covered:
            api.customers.update(customer, {"email": tenant.email, "name": tenant.name})
        current = find(api.invoices, known_id) if known_id else None
        if current is None:
            current = _draft(account, customer, order, attempt, keep)
        if current["status"] == "draft":
            _fill(account, current, order, attempt)
            current = api.invoices.finalize_invoice(current["id"]).to_dict()
        if current["status"] == "open" and not order.covered:
            api.invoices.send_invoice(current["id"])
        return str(current["id"])

    return customers.using(account, tenant, for_customer)


def _taxed(account: StripeAccount, order: Order) -> bool:
    return account.settings.automatic_tax and not order.covered


def _draft(
    account: StripeAccount, customer: str, order: Order, attempt: int, keep: Callable[[str], str]
) -> Object:
    service, (tag, ours) = account.api.invoices, order.tag
    # Each setting is stated, because the account or the customer may have another default.
    params: Object = {
        "customer": customer,
        "currency": account.currency.code.lower(),
        "metadata": {tag: ours},
        "auto_advance": False,
        "pending_invoice_items_behavior": "exclude",
        "automatic_tax": {"enabled": _taxed(account, order)},
        "discounts": [order.discount] if order.discount else "",
        "collection_method": "charge_automatically",
    }
    if not order.covered:
        params |= {"collection_method": "send_invoice", "days_until_due": DAYS_UNTIL_DUE}
    existing = [each for each in every(service, customer=customer) if tagged(each, tag) == ours]
    # After a restore, the one that was already finalised must be the one that is kept.
    existing.sort(key=lambda each: each["status"] == "draft")
    made = once(existing, order.tag, f"{customer}:{attempt}", service.create, params)
    kept = keep(made["id"])
    for stray in {each["id"] for each in (*existing, made) if each["status"] == "draft"} - {kept}:
        service.delete(stray)
    draft: Object = service.retrieve(kept).to_dict()
    return draft


def _fill(account: StripeAccount, draft: Object, order: Order, attempt: int) -> None:
    items, amount = account.api.invoice_items, order.amount // account.currency.minor
    item: Object = {
        "customer": draft["customer"],
        "invoice": draft["id"],
        "currency": draft["currency"],
        "amount": amount,
        "description": order.description,
        "metadata": dict([order.tag]),
    }
    if _taxed(account, order):
        item["tax_behavior"] = "exclusive"
    once(every(items, invoice=draft["id"]), order.tag, attempt, items.create, item)
    for extra in sorted(each["id"] for each in every(items, invoice=draft["id"]))[1:]:
        items.delete(extra)
    if account.api.invoices.retrieve(draft["id"]).subtotal != amount:
        raise Problem("the draft at Stripe does not come to the amount due")


@dataclass(frozen=True, slots=True)
class StripeInvoice:
    """An invoice's present state. `total` follows discounts and tax.

    "Paid" does not mean that money came. `cash` is what did. `deferred` was too small to charge,
    so Stripe moved it to the customer's balance. `credited` is what credit notes took off,
    apart from the refunds that they made.
    """

    source: Object
    id: str
    status: str
    subtotal: Nanos
    discount: Nanos
    tax: Nanos
    total: Nanos
    remaining: Nanos
    cash: Nanos
    deferred: Nanos
    credited: Nanos
    reversals: Reversals
    intent_id: str | None


def latest(records: Records, invoice_id: str) -> Object | None:
    """Editing a finalised invoice voids it and makes another, which takes its place."""
    found = records.invoice(invoice_id)
    revision = found and found["latest_revision"]
    return latest(records, revision) if revision and revision != invoice_id else found


def read(records: Records, invoice_id: str) -> StripeInvoice | None:
    if (invoice := latest(records, invoice_id)) is None:
        return None
    credited = invoice["pre_payment_credit_notes_amount"]
    owed, cash, deferred, intents = invoice["total"] - credited, 0, 0, []
    if invoice["status"] == "paid":
        received = invoice["amount_paid"] + (invoice.get("amount_paid_off_stripe") or 0)
        # The amount due can include what earlier invoices deferred.
        cash = max(min(received, invoice["amount_due"], owed), 0)
        deferred = max(min(invoice["ending_balance"] or 0, owed - cash), 0)
    if cash:
        payments = records.under(invoice["id"], "invoice_payments")
        paid = [each["payment"] for each in payments if each["status"] == "paid"]
        intents = [each["payment_intent"] for each in paid if each.get("payment_intent")]
    if invoice["post_payment_credit_notes_amount"]:
        for note in records.under(invoice["id"], "credit_notes"):
            refunded = sum(each["amount_refunded"] for each in note["refunds"])
            credited += note["post_payment_amount"] - refunded if note["status"] == "issued" else 0

    minor = records.account.currency.minor
    return StripeInvoice(
        source=invoice,
        id=invoice["id"],
        status=invoice["status"],
        subtotal=invoice["subtotal"] * minor,
        discount=sum(each["amount"] for each in invoice["total_discount_amounts"] or ()) * minor,
        tax=sum(each["amount"] for each in invoice["total_taxes"] or ()) * minor,
        total=invoice["total"] * minor,
        remaining=invoice["amount_remaining"] * minor,
        cash=cash * minor,
        deferred=deferred * minor,
        credited=credited * minor,
        reversals=reversals(records, intents),
        intent_id=next(iter(intents), None),
    )


def link(account: StripeAccount, invoice_id: str | None) -> str:
    """Where to see or pay an invoice. Stripe's links expire, so each is fetched when wanted."""
    with account.calling():
        found = latest(Records(account), invoice_id) if invoice_id else None
    if not found or not found["hosted_invoice_url"]:
        raise NotFound("Stripe has no page for this invoice")
    return str(found["hosted_invoice_url"])
