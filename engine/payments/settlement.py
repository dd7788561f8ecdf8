"""Bringing a wallet into line with Stripe. Every way of paying, and every webhook, return and
sweep, ends here."""

import logging
from dataclasses import asdict

from sqlalchemy import func, update

from engine.core.database import Tx
from engine.core.models.payments import AutoTopup, Payment, StripeCustomer, Topup
from engine.errors import Unavailable
from engine.money import format_amount
from engine.payments import readings, topups
from engine.payments.readings import Reading
from engine.stripe_api.account import StripeAccount
from engine.stripe_api.objects import Object
from engine.stripe_api.records import Records, Reversals
from engine.tenants import alerts, wallets

_MAX_READS = 8

log = logging.getLogger(__name__)


def settle(account: StripeAccount, topup_id: str) -> Topup | None:
    """Read the payment's present state and post the difference. None if it is not ours."""
    for _ in range(_MAX_READS):
        with account.database.transaction(read_only=True) as tx:
            before = topups.find(tx, topup_id)
        if before is None:
            return None
        with account.calling():
            reading = readings.read(Records(account), before)

        with account.database.transaction(by_key=True) as tx:
            wallets.lock(tx, before.tenant_key)
            topup = topups.get(tx, before.tenant_key, topup_id)
            # If someone wrote while we read Stripe, theirs may be the later reading.
            if topup.version != before.version and not _agrees(topup, reading):
                continue
            kept = topup.kept
            _apply(account, tx, topup, reading)
            topup = topups.get(tx, before.tenant_key, topup_id)
        if topup.kept > kept:
            _after_credit(account, topup)
        return topup
    raise Unavailable("the payment kept changing while it was read")


def _after_credit(account: StripeAccount, topup: Topup) -> None:
    """The credit stands whatever happens here. The worker collects what this leaves."""
    try:
        account.after_credit(topup.tenant_key)
    except Exception:
        log.exception("unpaid turns were not collected after %s", topup.id)


def give_up(account: StripeAccount, topup: Topup, status: str, reason: str) -> None:
    """End a top-up for which Stripe holds nothing that could be paid."""
    with account.database.transaction() as tx:
        wallets.lock(tx, topup.tenant_key)
        current = topups.get(tx, topup.tenant_key, topup.id)
        if current.status == "open" and not current.at_stripe:
            current.status, current.problem = status, reason
            current.version += 1
            if current.automatic and status == "failed":
                announce_failure(account, tx, current, reason)


def _agrees(topup: Topup, reading: Reading) -> bool:
    ours = Reversals(topup.refunded, topup.disputed, topup.dispute_open)
    return (topup.status, ours) == (reading.status, reading.taken_back)


def _apply(account: StripeAccount, tx: Tx, topup: Topup, reading: Reading) -> None:
    changed, back = not _agrees(topup, reading), reading.taken_back
    _note_references(topup, reading)
    topup.version, topup.checked_at, topup.unconfirmed = topup.version + 1, func.now(), False
    topup.problem = reading.problem
    if not changed or (topup.status == "paid" and reading.payment is None):
        return
    topup.status, topup.dispute_open = reading.status, back.dispute_open
    if reading.status == "failed":
        announce_failure(account, tx, topup, reading.problem or "The payment failed.")
    elif reading.status == "mismatch":
        message = f"The payment of top-up {topup.id} was not credited. {reading.problem}"
        alerts.announce(tx, alerts.NO_TENANT, alerts.STRIPE_REFUSED, topup.id, message)
    if reading.payment is None:
        return

    if topups.payment(tx, topup) is None:
        tx.add(Payment(tenant_key=topup.tenant_key, topup_id=topup.id, **asdict(reading.payment)))
        if topup.save_card and reading.intent:
            _save_card(tx, topup, reading.intent)
    if back.refunded + back.disputed > topup.refunded + topup.disputed:
        # Otherwise giving money back would at once charge the card again.
        pause_auto_topup(tx, topup.tenant_key, "A payment was refunded or disputed.", topup)
    tx.plain.run(
        "SELECT post_payment(%s::int, %s, %s::bigint, %s::bigint)",
        [topup.tenant_key, topup.id, back.refunded, back.disputed],
    )


def _note_references(topup: Topup, reading: Reading) -> None:
    if intent := reading.intent:
        topup.payment_intent = intent["id"]
        if charge := intent.get("latest_charge"):
            topup.charge, topup.receipt_url = charge["id"], charge["receipt_url"]
    if invoice := reading.invoice:
        topup.stripe_invoice, topup.checkout_url = invoice.id, invoice.source["hosted_invoice_url"]


def _save_card(tx: Tx, topup: Topup, intent: Object) -> None:
    """A paused rule stays paused: only its owner's own choice resumes it."""
    card = (intent["latest_charge"].get("payment_method_details") or {}).get("card") or {}
    label = f"{card.get('brand', 'card').title()} ending {card.get('last4', '')}"
    theirs = update(StripeCustomer).where(
        StripeCustomer.tenant_key == topup.tenant_key,
        StripeCustomer.stripe_id == intent["customer"],
    )
    tx.execute(theirs.values(payment_method=intent["payment_method"], card_label=label))


def announce_failure(account: StripeAccount, tx: Tx, topup: Topup, reason: str) -> None:
    paused = topup.automatic and _pause(tx, topup.tenant_key, reason)
    what = "An automatic top-up" if topup.automatic else "A top-up"
    alerts.announce(
        tx,
        topup.tenant_key,
        alerts.PAYMENT_FAILED,
        topup.id,
        f"{what} of {account.currency.say(topup.amount)} failed. {reason}"
        + (" Auto top-up is paused until an owner resumes it." if paused else ""),
        topup_id=topup.id,
        amount=format_amount(topup.amount),
    )


def pause_auto_topup(tx: Tx, tenant_key: int, reason: str, cause: Topup | None = None) -> None:
    if _pause(tx, tenant_key, reason):
        crossing = f"{cause.id} {cause.version}" if cause else reason
        message = f"{reason} Auto top-up is paused until an owner resumes it."
        alerts.announce(tx, tenant_key, alerts.AUTO_TOPUP_PAUSED, crossing, message)


def _pause(tx: Tx, tenant_key: int, reason: str) -> bool:
    """False if there is no rule, or it was paused already."""
    running = update(AutoTopup).where(
        AutoTopup.tenant_key == tenant_key, AutoTopup.paused.is_(None)
    )
    return tx.scalar(running.values(paused=reason).returning(AutoTopup.tenant_key)) is not None
