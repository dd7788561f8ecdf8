"""Sending each invoice's one total to Stripe, and reading back whether it was paid."""

import logging
from datetime import UTC, date, datetime, timedelta

from engine.core import ids
from engine.core.models.tenants import Tenant
from engine.errors import Problem
from engine.invoicing.invoices import Collection, Invoice
from engine.money import format_amount
from engine.stripe_api.account import (
    INVOICE_TAG,
    Object,
    StripeAccount,
    calling_stripe,
    every,
    once,
    tagged,
)
from engine.tenants import alerts, tenants

DAYS_UNTIL_DUE = 30
NO_EMAIL = "The tenant has no email address to send the invoice to."
_MAX_PER_RUN = 200

log = logging.getLogger(__name__)


def send_due(account: StripeAccount) -> None:
    with account.database.transaction() as tx:
        tx.plain.run(
            """UPDATE invoice_collections SET problem = %(why)s
               WHERE next_attempt_at <= now() AND problem IS DISTINCT FROM %(why)s
                 AND tenant IN (SELECT tenant FROM tenants WHERE email IS NULL)""",
            {"why": NO_EMAIL},
        )
        due = tx.plain.select(
            Collection,
            """WHERE next_attempt_at <= now()
                 AND tenant IN (SELECT tenant FROM tenants WHERE email IS NOT NULL)
               ORDER BY next_attempt_at LIMIT %s""",
            [_MAX_PER_RUN],
        )
    for collection in due:
        key = [collection.tenant, collection.period]
        with account.database.transaction() as tx:
            # The claim lapses by itself if this process dies.
            if not tx.plain.run(
                """UPDATE invoice_collections
                   SET attempt = attempt + 1, next_attempt_at = now() + interval '2 minutes'
                   WHERE tenant = %s AND period = %s AND attempt = %s
                     AND next_attempt_at IS NOT NULL""",
                [*key, collection.attempt],
            ):
                continue
            [invoice] = tx.plain.select(Invoice, "WHERE tenant = %s AND period = %s", key)
            tenant = tenants.by_key(tx, collection.tenant)
        try:
            with calling_stripe():
                _send(account, tenant, invoice, collection)
        except Problem as problem:
            log.warning("invoice %s will be sent again: %s", invoice.id, problem)
            with account.database.transaction() as tx:
                tx.plain.run(
                    """UPDATE invoice_collections SET problem = %s,
                           next_attempt_at = now() + %s
                       WHERE tenant = %s AND period = %s AND next_attempt_at IS NOT NULL""",
                    [
                        problem.detail,
                        timedelta(seconds=min(2 * (collection.attempt + 1) ** 3, 7200)),
                        *key,
                    ],
                )


def _send(account: StripeAccount, tenant: Tenant, invoice: Invoice, collection: Collection) -> None:
    api, customer = account.api, account.customer(tenant)
    key, tag = [invoice.tenant, invoice.period], (INVOICE_TAG, invoice.id)
    common: Object = {
        "customer": customer,
        "currency": account.currency.code.lower(),
        "metadata": {INVOICE_TAG: invoice.id},
    }
    api.customers.update(customer, {"email": tenant.email, "name": tenant.name})
    ours = [
        i for i in every(api.invoices, customer=customer) if tagged(i, INVOICE_TAG) == invoice.id
    ]
    params = common | {
        "collection_method": "send_invoice",
        "days_until_due": DAYS_UNTIL_DUE,
        "auto_advance": False,
        "pending_invoice_items_behavior": "exclude",
        "automatic_tax": {"enabled": account.settings.automatic_tax},
    }
    # After a restore, the one that was already finalised must be the one that is kept.
    ours.sort(key=lambda each: each["status"] == "draft")
    draft = once(ours, tag, collection.attempt, api.invoices.create, params)
    with account.database.transaction() as tx:
        stripe_id = tx.plain.value(
            """UPDATE invoice_collections SET stripe_id = coalesce(stripe_id, %s)
               WHERE tenant = %s AND period = %s RETURNING stripe_id""",
            [draft["id"], *key],
        )
    for stray in {each["id"] for each in (*ours, draft) if each["status"] == "draft"} - {stripe_id}:
        api.invoices.delete(stray)

    current = api.invoices.retrieve(stripe_id).to_dict()
    if current["status"] == "draft":
        amount = invoice.amount_due // account.currency.minor
        item = common | {
            "invoice": stripe_id,
            "amount": amount,
            "description": f"Usage, {invoice.period:%B %Y}",
        }
        if account.settings.automatic_tax:
            item["tax_behavior"] = "exclusive"
        items = api.invoice_items
        once(every(items, invoice=stripe_id), tag, collection.attempt, items.create, item)
        for extra in sorted(each["id"] for each in every(items, invoice=stripe_id))[1:]:
            items.delete(extra)
        if api.invoices.retrieve(stripe_id).subtotal != amount:
            raise Problem("the draft at Stripe does not come to the amount due")
        current = api.invoices.finalize_invoice(stripe_id).to_dict()
    if current["status"] == "open":
        current = api.invoices.send_invoice(stripe_id).to_dict()
    _record(account, invoice.tenant, invoice.period, current, sent=True)


def refresh(account: StripeAccount, stripe_id: str) -> None:
    """Read an invoice's present state, if it is ours."""
    with account.database.transaction(read_only=True) as tx:
        collection = tx.plain.find(Collection, "WHERE stripe_id = %s", [stripe_id])
    if collection is not None:
        with calling_stripe():
            current = account.api.invoices.retrieve(stripe_id).to_dict()
        _record(account, collection.tenant, collection.period, current, sent=False)


def status_of(current: Object) -> str:
    if current["status"] == "paid":
        return "paid"
    given_up = current["status"] in ("void", "uncollectible")
    return "failed" if given_up or current["attempt_count"] else "open"


def _record(
    account: StripeAccount, tenant: int, period: date, current: Object, *, sent: bool
) -> None:
    status = status_of(current)
    # An invoice that the operator has voided can never be paid, so it is never overdue.
    payable = current["status"] not in ("draft", "void") and current["due_date"]
    with account.database.transaction() as tx:
        tx.plain.run(
            """UPDATE invoice_collections SET
                   status = CASE WHEN status = 'paid' THEN status ELSE %(status)s END,
                   hosted_url = %(url)s, due_at = %(due)s,
                   next_attempt_at = CASE WHEN NOT %(sent)s THEN next_attempt_at END,
                   problem = CASE WHEN NOT %(sent)s THEN problem END
               WHERE tenant = %(tenant)s AND period = %(period)s""",
            {
                "status": status,
                "url": current["hosted_invoice_url"],
                "due": datetime.fromtimestamp(current["due_date"], UTC) if payable else None,
                "sent": sent,
                "tenant": tenant,
                "period": period,
            },
        )
        if status == "failed" and current["status"] == "open":
            invoice_id = ids.invoice(tenant, period)
            alerts.announce(
                tx,
                tenant,
                alerts.PAYMENT_FAILED,
                invoice_id,
                f"A payment of the invoice for {period:%B %Y} failed.",
                invoice_id=invoice_id,
                amount=format_amount(current["amount_due"] * account.currency.minor),
            )
