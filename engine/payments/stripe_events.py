"""Stripe's events say only where to look. The sweep reads those that never arrived."""

import time
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import delete, exists, func, select
from sqlalchemy.dialects.postgresql import insert

from engine.core import ids, queue
from engine.core.models.deployment import DeploymentStamp
from engine.core.models.invoices import Collection
from engine.core.models.payments import StripeRead, Topup
from engine.core.periods import DAY
from engine.invoicing import collection
from engine.payments import plans, purchases, settlement, topups
from engine.stripe_api import customers
from engine.stripe_api.account import StripeAccount
from engine.stripe_api.objects import TOPUP_TAG, Object, every, since, tagged

# Stripe lists events of at most 20 types in one call.
EVENT_TYPES = (
    "checkout.session.completed",
    "checkout.session.async_payment_succeeded",
    "checkout.session.async_payment_failed",
    "checkout.session.expired",
    "payment_intent.succeeded",
    "payment_intent.payment_failed",
    "refund.created",
    "refund.updated",
    "refund.failed",
    "charge.dispute.created",
    "charge.dispute.updated",
    "charge.dispute.closed",
    "charge.dispute.funds_withdrawn",
    "charge.dispute.funds_reinstated",
    "invoice.paid",
    "invoice.payment_failed",
    "invoice.voided",
    "invoice.marked_uncollectible",
    "credit_note.created",
    "credit_note.voided",
)

# Stripe allows a quiet account 10,000 reads a month. An idle sweep makes fewer than 3,000.
IDLE_SECONDS = 900
_BUYER_AT_CHECKOUT = timedelta(minutes=30)
# Events can be listed a little after they are created, and only for 30 days.
_OVERLAP_SECONDS = 600
_EVENTS_KEPT_SECONDS = 29 * 86_400
_UNSETTLED = Topup.status.in_(("open", "processing"))


def _subject(account: StripeAccount, event: Object) -> str | None:
    """The top-up, or Stripe's invoice or payment, that an event is about. The account may be
    shared with other software, so this may still turn out not to be ours."""
    about = (event.get("data") or {}).get("object") or {}
    if event.get("livemode") != account.live:
        return None
    if topup_id := tagged(about, TOPUP_TAG):
        return topup_id
    kind = str(about.get("object"))
    field = {"invoice": "id", "credit_note": "invoice"}.get(kind, "payment_intent")
    if not isinstance(stripe_id := about.get(field), str):
        return None
    if kind in ("refund", "dispute"):
        return stripe_id
    with account.database.transaction(read_only=True) as tx:
        known = topups.by_stripe_id(tx, stripe_id) or collection.by_stripe_id(tx, stripe_id)
        of_a_tenant = kind == "invoice" and customers.by_stripe_id(tx, str(about.get("customer")))
    return stripe_id if known or of_a_tenant else None


def _read(account: StripeAccount, subject: str) -> None:
    with account.database.transaction(read_only=True) as tx:
        topup = topups.find(tx, subject) or topups.by_stripe_id(tx, subject)
        sent = collection.by_stripe_id(tx, subject)
    if topup:
        settlement.settle(account, topup.id)
    elif sent:
        collection.refresh(account, sent)
    elif subject.startswith("in_"):
        plans.credit(account, subject)
    elif subject.startswith("pi_"):
        payment = {"type": "payment_intent", "payment_intent": subject}
        with account.calling():
            paid = list(every(account.api.invoice_payments, payment=payment))
        for each in paid:
            _read(account, each["invoice"])


def follow(account: StripeAccount, event: Object) -> None:
    if subject := _subject(account, event):
        _read(account, subject)


def look_back(account: StripeAccount, customer: str, start: datetime) -> None:
    """Credit the plan invoices that a newly adopted customer has just paid."""
    with account.calling():
        # An invoice that is paid today can have been drawn up weeks ago.
        drawn_up = since(start - 90 * DAY)
        found = every(account.api.invoices, customer=customer, status="paid", created=drawn_up)
        recent = [
            i["id"] for i in found if i["status_transitions"]["paid_at"] >= since(start)["gte"]
        ]
    _enqueue(account, recent, afresh=True)
    _read_waiting(account, StripeRead.subject.in_(recent))


def sweep_when_due(account: StripeAccount, memo: dict[str, Any] | None) -> dict[str, Any]:
    """The worker's job. Events are listed on every run only while a buyer is at Checkout."""
    paying = exists().where(
        _UNSETTLED, ~Topup.by_invoice, Topup.created_at > func.now() - _BUYER_AT_CHECKOUT
    )
    with account.database.transaction(read_only=True) as tx:
        # The stand-in has no allowance.
        quick = account.deployment.sandbox or tx.scalar(select(paying))
    if memo and not quick and time.time() < memo.get("at", 0) + IDLE_SECONDS:
        _catch_up(account)
        return memo
    return sweep(account, memo)


def sweep(account: StripeAccount, memo: dict[str, Any] | None = None) -> dict[str, Any]:
    """Find what was missed since the sweep that returned `memo`; without one, check everything."""
    started, memo = int(time.time()), memo or {}
    subjects, seen, listed = list(memo.get("retry", ())), set(memo.get("seen", ())), []
    with account.calling():
        if memo.get("at", 0) < started - _EVENTS_KEPT_SECONDS:
            subjects += _everything(account)
        else:
            created = {"gte": memo["at"] - _OVERLAP_SECONDS}
            for event in every(account.api.events, created=created, types=list(EVENT_TYPES)):
                if event["created"] >= started - _OVERLAP_SECONDS:
                    listed.append(event["id"])
                if event["id"] not in seen and (subject := _subject(account, event)):
                    subjects.append(subject)
    _enqueue(account, subjects, afresh=True)
    _catch_up(account)
    return {"at": started, "seen": listed}


def _everything(account: StripeAccount) -> Iterator[str]:
    with account.database.transaction(read_only=True) as tx:
        ours = [*tx.scalars(select(Topup.id)), *tx.scalars(select(Collection.stripe_id))]
        began = tx.scalars(select(DeploymentStamp.created_at)).one()
    yield from filter(None, ours)
    for invoice in every(account.api.invoices, status="paid", created=since(began)):
        if subject := _subject(account, {"livemode": account.live, "data": {"object": invoice}}):
            yield subject


def _catch_up(account: StripeAccount) -> None:
    """Events do most of the work, so an unsettled top-up is itself read only once a day."""
    purchases.finish_interrupted(account)
    doubtful = Topup.unconfirmed | (Topup.checked_at < func.now() - DAY)
    with account.database.transaction() as tx:
        tx.execute(delete(StripeRead).where(StripeRead.next_attempt_at.is_(None)))
        stale = tx.scalars(select(Topup.id).where(_UNSETTLED, doubtful)).all()
    _enqueue(account, stale, afresh=False)
    _read_waiting(account)


def _enqueue(account: StripeAccount, subjects: Iterable[str], *, afresh: bool) -> None:
    """`afresh` is for news, which overrides a wait and outdates a reading that is under way."""
    wanted = [
        {"subject": each}
        for each in sorted(set(subjects))
        if ids.split(each) or each.startswith(("in_", "pi_"))
    ]
    add = insert(StripeRead).values(next_attempt_at=func.now())
    again = {"attempt": StripeRead.attempt + 1, "next_attempt_at": func.now()}
    if afresh:
        add = add.on_conflict_do_update(index_elements=["subject"], set_=again)
    if wanted:
        with account.database.transaction() as tx:
            tx.execute(add if afresh else add.on_conflict_do_nothing(), wanted)


def _read_waiting(account: StripeAccount, *only: Any) -> None:
    queue.work_through(
        account.database,
        StripeRead,
        lambda waiting: _read(account, waiting.subject),
        *only,
        limit=1000,
        wait=lambda attempt: queue.growing_wait(attempt - 1),
    )
