"""Bringing a wallet into line with Stripe. Webhooks, returns and sweeps all come here."""

from engine.core.database import Tx
from engine.errors import Unavailable
from engine.money import format_amount
from engine.payments import state as states
from engine.payments import topups as topup_rows
from engine.payments.state import State
from engine.payments.topups import Topup
from engine.stripe_api.account import StripeAccount
from engine.tenants import alerts, tenants

_MAX_READS = 8


def settle(account: StripeAccount, topup_id: str) -> Topup | None:
    """Read the payment's present state and post the difference. None if it is not ours."""
    for _ in range(_MAX_READS):
        with account.database.transaction(read_only=True) as tx:
            before = topup_rows.find(tx, topup_id)
        if before is None:
            return None
        state = states.fetch(account, before)

        with account.database.transaction(by_key=True) as tx:
            tx.plain.run("SELECT FROM wallets WHERE tenant = %s FOR UPDATE", [before.tenant])
            topup = topup_rows.get(tx, before.tenant, topup_id)
            # If someone wrote while we read Stripe, theirs may be the later reading.
            if topup.version == before.version or agrees(topup, state):
                _apply(account, tx, topup, state)
                return topup_rows.get(tx, topup.tenant, topup_id)
    raise Unavailable("the payment kept changing while it was read")


def fail_unstarted(account: StripeAccount, topup: Topup, reason: str) -> None:
    """Give up on a top-up for which Stripe holds nothing that could be paid."""
    with account.database.transaction() as tx:
        if (
            tx.plain.run(
                """UPDATE topups SET status = 'failed', problem = %s, version = version + 1
               WHERE tenant = %s AND id = %s AND status = 'open'
                 AND session IS NULL AND payment_intent IS NULL""",
                [reason, topup.tenant, topup.id],
            )
            and topup.automatic
        ):
            _failed(account, tx, topup, reason)


def agrees(topup: Topup, state: State) -> bool:
    ours = topup.status, topup.refunded, topup.disputed
    return ours == (state.status, state.refunded, state.disputed)


def _apply(account: StripeAccount, tx: Tx, topup: Topup, state: State) -> None:
    key, intent = [topup.tenant, topup.id], state.intent or {}
    charge = intent.get("latest_charge") or {}
    tx.plain.run(
        """UPDATE topups SET
               status = CASE WHEN status = 'paid' THEN status ELSE %s END, problem = %s,
               payment_intent = coalesce(%s, payment_intent), charge = coalesce(%s, charge),
               receipt_url = coalesce(%s, receipt_url), version = version + 1, checked_at = now()
           WHERE tenant = %s AND id = %s""",
        [
            state.status,
            state.problem,
            intent.get("id"),
            charge.get("id"),
            charge.get("receipt_url"),
            *key,
        ],
    )
    if agrees(topup, state):
        return
    if state.status == "failed":
        _failed(account, tx, topup, state.problem or "The payment failed.")
    if (payment := state.payment) is None:
        return

    if tx.plain.run(
        """INSERT INTO payments (tenant, topup_id, stripe_id, paid, discount, tax)
           VALUES (%s, %s, %s, %s, %s, %s) ON CONFLICT (tenant, topup_id) DO NOTHING""",
        [*key, payment.stripe_id, payment.paid, payment.discount, payment.tax],
    ) and (topup.save_card and intent.get("payment_method")):
        card = (charge.get("payment_method_details") or {}).get("card") or {}
        label = f"{card.get('brand', 'card').title()} ending {card.get('last4', '')}"
        tx.plain.run(
            "UPDATE stripe_customers SET payment_method = %s, card_label = %s WHERE tenant = %s",
            [intent["payment_method"], label, topup.tenant],
        )
        tx.plain.run("UPDATE auto_topups SET paused = NULL WHERE tenant = %s", [topup.tenant])
    tx.plain.run(
        "SELECT post_payment(%s::int, %s, %s::bigint, %s::bigint)",
        [*key, state.refunded, state.disputed],
    )
    if state.refunded + state.disputed > topup.refunded + topup.disputed:
        # Otherwise giving money back would at once charge the card again.
        _pause(tx, topup, "A payment was refunded or disputed.")
    account.billing.collect_unpaid(tx, tenants.by_key(tx, topup.tenant))


def _failed(account: StripeAccount, tx: Tx, topup: Topup, reason: str) -> None:
    if topup.automatic:
        _pause(tx, topup, reason)
    what = "An automatic top-up" if topup.automatic else "A top-up"
    paused = " Auto top-up is paused." if topup.automatic else ""
    alerts.announce(
        tx,
        topup.tenant,
        alerts.PAYMENT_FAILED,
        topup.id,
        f"{what} of {account.currency.say(topup.amount)} failed. {reason}{paused}",
        topup_id=topup.id,
        amount=format_amount(topup.amount),
    )


def _pause(tx: Tx, topup: Topup, reason: str) -> None:
    tx.plain.run("UPDATE auto_topups SET paused = %s WHERE tenant = %s", [reason, topup.tenant])
