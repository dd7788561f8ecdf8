"""Paying a top-up by Stripe invoice: a bank transfer, or a discount that covers it all."""

from sqlalchemy import update

from engine.core.models.payments import Topup
from engine.core.models.tenants import Tenant
from engine.errors import Conflict
from engine.payments import settlement, topups
from engine.stripe_api import stripe_invoices
from engine.stripe_api.account import StripeAccount
from engine.stripe_api.objects import TOPUP_TAG, Object, find
from engine.stripe_api.records import Records
from engine.tenants import wallets


def send(
    account: StripeAccount,
    tenant: Tenant,
    topup: Topup,
    description: str = "Wallet top-up",
    discount: Object | None = None,
) -> None:
    """Issue the top-up's invoice and settle it. Safe to repeat after a failure at any point."""
    if topup.promotion_id:
        discount = {"promotion_code": topup.promotion_id}
    covered = topup.discount == topup.amount
    order = stripe_invoices.Order(
        (TOPUP_TAG, topup.id), topup.amount, description, discount, covered
    )

    def keep(draft_id: str) -> str:
        with account.database.transaction() as tx:
            wallets.lock(tx, tenant.key)
            current = topups.get(tx, tenant.key, topup.id)
            if current.status == "expired":
                raise Conflict("another top-up has taken this one's code", "promotion_code")
            if current.stripe_invoice in (None, topup.stripe_invoice):
                current.stripe_invoice, current.status = draft_id, "open"
                current.version += 1
            return current.stripe_invoice or draft_id

    invoice_id = stripe_invoices.issue(
        account, tenant, order, topup.stripe_invoice, topup.attempt, keep
    )
    settled = settlement.settle(account, topup.id)
    if settled and settled.status == "failed":
        _cancel_debt(account, invoice_id)


def _cancel_debt(account: StripeAccount, invoice_id: str) -> None:
    """Stripe would add the amount that it did not collect to the customer's next invoice, though
    nothing was credited for it."""
    with account.calling():
        invoice = stripe_invoices.read(Records(account), invoice_id)
        if invoice and invoice.deferred > invoice.credited:
            owed = invoice.deferred // account.currency.minor
            note = {"invoice": invoice.id, "amount": owed, "credit_amount": owed}
            account.api.credit_notes.create(note | {"email_type": "none"})


def drop_draft(account: StripeAccount, topup: Topup) -> None:
    """After a refusal, delete the draft, if that is as far as the invoice came."""
    with account.database.transaction(read_only=True) as tx:
        draft_id = topups.get(tx, topup.tenant_key, topup.id).stripe_invoice
    if draft_id is None:
        return
    with account.calling():
        if draft := find(account.api.invoices, draft_id):
            if draft["status"] != "draft":
                return
            account.api.invoices.delete(draft_id)
    stored = update(Topup).where(
        Topup.tenant_key == topup.tenant_key, Topup.stripe_invoice == draft_id
    )
    with account.database.transaction() as tx:
        tx.execute(stored.values(stripe_invoice=None, version=Topup.version + 1))
