"""Stripe's events say only where to look. The sweep reads those that never arrived."""

import logging
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from engine.core import ids
from engine.core.periods import utcnow
from engine.errors import Unavailable
from engine.invoicing import collection as invoicing
from engine.payments import settlement
from engine.payments.topups import Topup
from engine.stripe_api.account import (
    TOPUP_TAG,
    Object,
    StripeAccount,
    calling_stripe,
    every,
    tagged,
)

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
)

# Events can be listed a little after they are created, and only for 30 days.
_OVERLAP_SECONDS = 600
_EVENTS_KEPT_SECONDS = 29 * 86_400

log = logging.getLogger(__name__)


def _subject(account: StripeAccount, event: Object) -> str | None:
    """The top-up, or Stripe invoice, that an event is about. The account may be shared with
    other software, so this may still turn out not to be ours."""
    about = (event.get("data") or {}).get("object") or {}
    if event.get("livemode") != account.live:
        return None
    if about.get("object") == "invoice":
        return str(about.get("id"))
    if topup_id := tagged(about, TOPUP_TAG):
        return topup_id
    if isinstance(intent := about.get("payment_intent"), str):
        with account.database.transaction(read_only=True) as tx:
            topup_id = tx.plain.value("SELECT id FROM topups WHERE payment_intent = %s", [intent])
    return topup_id


def _read(account: StripeAccount, subject: str) -> None:
    if ids.split(subject):
        settlement.settle(account, subject)
    else:
        invoicing.refresh(account, subject)


def follow(account: StripeAccount, event: Object) -> None:
    if subject := _subject(account, event):
        _read(account, subject)


def sweep(account: StripeAccount, memo: dict[str, Any] | None = None) -> dict[str, Any]:
    """Find what was missed since the sweep that returned `memo`; without one, check everything."""
    started, memo = int(time.time()), memo or {}
    everything = memo.get("at", 0) < started - _EVENTS_KEPT_SECONDS
    subjects = [*memo.get("retry", ()), *_worth_reading(account, everything)]
    seen, listed = set(memo.get("seen", ())), []
    if not everything:
        created = {"gte": memo["at"] - _OVERLAP_SECONDS}
        with calling_stripe():
            for event in every(account.api.events, created=created, types=list(EVENT_TYPES)):
                if event["created"] >= started - _OVERLAP_SECONDS:
                    listed.append(event["id"])
                if event["id"] not in seen and (subject := _subject(account, event)):
                    subjects.append(subject)

    retry = []
    for subject in dict.fromkeys(subjects):
        try:
            _read(account, subject)
        except Unavailable as error:
            log.warning("%s will be read again: %s", subject, error)
            retry.append(subject)
    return {"at": started, "seen": listed, "retry": retry}


def _worth_reading(account: StripeAccount, everything: bool) -> Iterator[str]:
    stale = "status IN ('open', 'processing') AND checked_at < now() - interval '1 hour'"
    unpaid = "SELECT stripe_id FROM invoice_collections WHERE status <> 'paid' AND stripe_id > ''"
    with account.database.transaction(read_only=True) as tx:
        topups = tx.plain.select(Topup, "" if everything else f"WHERE {stale}")
        invoices = tx.plain.column(unpaid) if everything else []
    yield from invoices
    for topup in topups:
        if topup.session or topup.payment_intent:
            yield topup.id
        elif not topup.automatic and topup.created_at < utcnow() - timedelta(hours=1):
            settlement.fail_unstarted(account, topup, "Checkout could not be opened.")
