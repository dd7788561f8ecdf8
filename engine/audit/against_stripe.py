"""Our payments and invoices against Stripe's."""

import time
from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from engine.core import ids
from engine.core.database import Tx
from engine.core.plain_sql import columns
from engine.invoicing import collection as invoicing
from engine.invoicing.invoices import Collection
from engine.money import Nanos, format_amount
from engine.payments import state
from engine.payments.topups import Topup
from engine.stripe_api.account import (
    INVOICE_TAG,
    TOPUP_TAG,
    Object,
    StripeAccount,
    calling_stripe,
    every,
    since,
    tagged,
)

_SECONDS_FOR_WEBHOOKS = 1
_FIELDS = (
    "id", "status", "metadata", "livemode", "currency", "mode", "payment_status", "payment_intent",
    "amount", "amount_received", "amount_subtotal", "amount_total", "total_details",
    "balance_transactions", "subtotal", "attempt_count",
)  # fmt: skip


class Drift(Struct):
    """`subject` exceeds `other` by `amount`. `key` is the tenant's key, and `tenant` its id."""

    key: int
    check: str
    subject: str
    other: str
    amount: Nanos
    tenant: str | None = None

    def __str__(self) -> str:
        by = format_amount(self.amount)
        return f"{self.tenant or 'all tenants'}: {self.subject} differs from {self.other} by {by}"


def compare_with_stripe(account: StripeAccount) -> list[Drift]:
    """Stripe's lists and our rows cannot come from one moment. So a difference counts only if a
    second comparison, made afresh, finds it too."""
    if not (first := _compare(account)):
        return []
    time.sleep(_SECONDS_FOR_WEBHOOKS)
    return [drift for drift in _compare(account) if drift in first]


def _compare(account: StripeAccount) -> list[Drift]:
    with account.database.transaction(read_only=True) as tx:
        created = since(tx.plain.value("SELECT created_at FROM deployment"))

    def listed(service: object) -> Iterator[Object]:
        for item in every(service, created=created):
            yield {name: item[name] for name in _FIELDS if name in item}

    api = account.api
    with calling_stripe():
        sessions = {s["id"]: s for s in listed(api.checkout.sessions) if tagged(s, TOPUP_TAG)}
        intents = {i["id"]: i for i in listed(api.payment_intents) if tagged(i, TOPUP_TAG)}
        reversals: dict[tuple[str, str], list[Object]] = defaultdict(list)
        for kind in ("refunds", "disputes"):
            for item in listed(getattr(api, kind)):
                if item["payment_intent"] in intents:
                    reversals[kind, item["payment_intent"]].append(item)
        bills = [i for i in listed(api.invoices) if tagged(i, INVOICE_TAG)]
    with account.database.transaction(read_only=True, snapshot=True) as tx:
        known = set(tx.plain.column("SELECT tenant FROM wallets"))
        found = [
            *_payments(account, tx, sessions, intents, reversals),
            *_invoices(account, tx, bills),
        ]
    # Another deployment may share the Stripe account.
    return [drift for drift in found if drift.key in known]


def _payments(
    account: StripeAccount,
    tx: Tx,
    sessions: dict[str, Object],
    intents: dict[str, Object],
    reversals: dict[tuple[str, str], list[Object]],
) -> Iterator[Drift]:
    topups = {topup.id: topup for topup in tx.plain.select(Topup, "")}
    credited = dict(
        tx.plain.tuples(
            "SELECT topup_id, sum(amount) FROM ledger_entries WHERE topup_id IS NOT NULL GROUP BY 1"
        )
    )
    for topup in topups.values():
        session = sessions.get(topup.session or "")
        intent_id = (session["payment_intent"] if session else topup.payment_intent) or ""
        refunds, disputes = reversals["refunds", intent_id], reversals["disputes", intent_id]
        theirs = state.judge(account, topup, session, intents.get(intent_id), refunds, disputes)
        taken = theirs.payment is not None or theirs.status == "mismatch"
        worth = topup.amount - theirs.refunded - theirs.disputed if taken else 0
        if off := credited.get(topup.id, 0) - worth:
            yield Drift(topup.tenant, "payment", f"top-up {topup.id}", "Stripe", off)

    for intent in intents.values():
        topup_id = tagged(intent, TOPUP_TAG) or ""
        if topup_id not in topups and (parts := ids.split(topup_id)):
            refunded = sum(r["amount"] for r in reversals["refunds", intent["id"]])
            if off := (refunded - intent["amount_received"]) * account.currency.minor:
                yield Drift(parts[1], "payment", f"the missing top-up {topup_id}", "Stripe", off)


def _invoices(account: StripeAccount, tx: Tx, bills: list[Object]) -> Iterator[Drift]:
    by_invoice: dict[str, list[Object]] = defaultdict(list)
    for bill in bills:
        if bill["status"] != "draft":
            by_invoice[tagged(bill, INVOICE_TAG) or ""].append(bill)

    def total(theirs: list[Object]) -> Nanos:
        return int(sum(bill["subtotal"] for bill in theirs) * account.currency.minor)

    for *fields, amount_due in tx.plain.tuples(
        f"""SELECT {columns(Collection, "c")}, i.amount_due
            FROM invoice_collections c JOIN invoices i USING (tenant, period)"""
    ):
        ours = Collection(*fields)
        invoice_id = ids.invoice(ours.tenant, ours.period)
        theirs = by_invoice.pop(invoice_id, [])
        if ours.next_attempt_at is not None:
            continue  # Still in the outbox, where staff can see it.
        if off := amount_due - total(theirs):
            yield Drift(ours.tenant, "stripe invoice", f"invoice {invoice_id}", "Stripe", off)
        elif invoicing.status_of(theirs[0]) != ours.status:
            what = f"invoice {invoice_id}, {ours.status} here,"
            other = f"Stripe, where it is {theirs[0]['status']},"
            yield Drift(ours.tenant, "stripe invoice", what, other, amount_due)
    for invoice_id, theirs in by_invoice.items():
        if parts := ids.split(invoice_id):
            what = f"the missing invoice {invoice_id}"
            yield Drift(parts[1], "stripe invoice", what, "Stripe", -total(theirs))
