"""Plans: subscriptions that the operator runs in Stripe Billing. Each paid invoice of one is a
top-up of what its Prices name. Renewals, trials and dunning are Stripe's business."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from engine.core import ids
from engine.core.models.payments import Purpose, StripeCustomer, Topup
from engine.errors import Invalid
from engine.money import Nanos, parse_amount
from engine.payments import settlement, topups
from engine.stripe_api import customers
from engine.stripe_api.account import StripeAccount
from engine.stripe_api.errors import StripeRefused
from engine.stripe_api.objects import Object, every, find, moment_of, tagged

CREDIT_TAG = "turnledger_credit"
# At sign-up an app may start the subscription just before it creates the tenant.
SIGN_UP_GRACE = timedelta(hours=1)


@dataclass(frozen=True, slots=True)
class Grant:
    credit: Nanos
    name: str
    until: datetime | None


def counts_for(invoice: Object, customer: StripeCustomer) -> bool:
    """Whether this is a subscription's invoice that was paid while the customer was the tenant's."""
    paid_at = moment_of(invoice["status_transitions"]["paid_at"])
    of_subscription = (invoice["parent"] or {}).get("subscription_details")
    start = customer.plans_from.replace(microsecond=0)
    return bool(of_subscription and invoice["status"] == "paid" and paid_at and paid_at >= start)


def grant_of(account: StripeAccount, invoice_id: str) -> Grant | None:
    with account.calling():
        found = list(_grants(account, invoice_id))
    if not found:
        return None
    name = ", ".join(each.name for each in found)[:255]
    return Grant(sum(each.credit for each in found), name, found[0].until)


def _grants(account: StripeAccount, invoice_id: str) -> Iterator[Grant]:
    for line in every(account.api.invoices.line_items, invoice_id):
        item = (line["parent"] or {}).get("subscription_item_details")
        if not item or item["proration"] or not line["quantity"]:
            continue
        price = account.api.prices.retrieve(line["pricing"]["price_details"]["price"]).to_dict()
        if (named := tagged(price, CREDIT_TAG)) is None:
            continue
        try:
            credit = parse_amount(named.strip(), CREDIT_TAG)
        except Invalid as error:
            reason = f"The Price {price['id']} credits nothing until it is mended: {error.detail}."
            account.tell_staff(reason)
            raise StripeRefused(reason) from None
        if credit:
            name = price["nickname"] or line["description"] or "Plan"
            yield Grant(credit * line["quantity"], name, moment_of(line["period"]["end"]))


def credit(account: StripeAccount, invoice_id: str) -> None:
    """Make the top-up that a paid invoice of a plan stands for, if it is one, and settle it."""
    with account.calling():
        invoice = find(account.api.invoices, invoice_id)
    if invoice is None:
        return
    with account.database.transaction(read_only=True) as tx:
        customer = customers.by_stripe_id(tx, invoice["customer"] or "")
    if not (
        customer and counts_for(invoice, customer) and (grant := grant_of(account, invoice_id))
    ):
        return
    with account.database.transaction() as tx:
        # The customer may have been another tenant's when that invoice was credited.
        customers.lock(tx, invoice["customer"])
        topup = topups.by_stripe_id(tx, invoice_id)
        if topup is None:
            topup = Topup(
                tenant_key=customer.tenant_key,
                id=ids.new_topup(customer.tenant_key),
                amount=grant.credit,
                purpose=Purpose.PLAN,
                by_invoice=True,
                stripe_invoice=invoice_id,
                plan=grant.name,
                plan_until=grant.until,
            )
            tx.add(topup)
    settlement.settle(account, topup.id)
