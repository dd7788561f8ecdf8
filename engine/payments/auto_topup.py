"""Auto top-up: charging a saved card when the wallet falls below the owner's threshold."""

import logging
from contextlib import suppress
from datetime import datetime

import stripe

from engine.core import ids
from engine.core.database import Tx
from engine.core.models.tenants import Tenant
from engine.core.periods import day_of, month_of, start_of
from engine.core.plain_sql import Model
from engine.errors import Invalid, Unavailable
from engine.money import Nanos
from engine.payments import settlement
from engine.payments.topups import Topup
from engine.stripe_api.account import TOPUP_TAG, StripeAccount, calling_stripe, every, once, since
from engine.tenants import tenants
from engine.tenants.wallets import standing

log = logging.getLogger(__name__)


class Rule(Model):
    """`paused` says why nothing is charged until the owner acts."""

    table = "auto_topups"
    tenant: int
    threshold: Nanos
    amount: Nanos
    monthly_cap: Nanos
    paused: str | None = None


def rule_of(tx: Tx, tenant: int) -> Rule | None:
    return tx.plain.find(Rule, "WHERE tenant = %s", [tenant])


def saved_card(tx: Tx, tenant: int) -> str | None:
    label: str | None = tx.plain.value(
        "SELECT card_label FROM stripe_customers WHERE tenant = %s", [tenant]
    )
    return label


def enable(account: StripeAccount, rule: Rule) -> None:
    """Turn it on, change it, or resume it."""
    if account.settings.automatic_tax:
        raise Invalid("auto top-up is not offered here, because it cannot add tax")
    account.currency.check_payable(rule.amount, "refill")
    if rule.threshold <= 0:
        raise Invalid("the threshold must be above zero", "threshold")
    if rule.monthly_cap < rule.amount:
        raise Invalid("the monthly cap must be at least one top-up", "monthly_cap")
    with account.database.transaction() as tx:
        if saved_card(tx, rule.tenant) is None:
            raise Invalid("first make a top-up and save the card")
        tx.plain.run(
            """INSERT INTO auto_topups (tenant, threshold, amount, monthly_cap)
               VALUES (%s, %s, %s, %s) ON CONFLICT (tenant) DO UPDATE SET
                   threshold = excluded.threshold, amount = excluded.amount,
                   monthly_cap = excluded.monthly_cap, paused = NULL""",
            [rule.tenant, rule.threshold, rule.amount, rule.monthly_cap],
        )


def disable(account: StripeAccount, tenant: int) -> None:
    with account.database.transaction() as tx:
        tx.plain.run("DELETE FROM auto_topups WHERE tenant = %s", [tenant])


def charged_this_month(tx: Tx, tenant: Tenant, now: datetime) -> Nanos:
    month = month_of(day_of(now, tenant.zone))
    total: Nanos = tx.plain.value(
        """SELECT coalesce(sum(amount), 0) FROM topups WHERE tenant = %s AND created_at >= %s
           AND automatic AND status NOT IN ('failed', 'expired')""",
        [tenant.key, start_of(month, tenant.zone)],
    )
    return total


def run(account: StripeAccount) -> None:
    """Start the attempts that are due, then move each open one forward."""
    with account.database.transaction(read_only=True) as tx:
        low = tx.plain.column(
            """SELECT tenant FROM auto_topups a JOIN wallets w USING (tenant)
               LEFT JOIN (SELECT tenant, sum(charge) AS unpaid FROM unpaid_turns GROUP BY tenant) u
                   USING (tenant)
               WHERE a.paused IS NULL AND w.balance - coalesce(u.unpaid, 0) < a.threshold"""
        )
    for key in low:
        with suppress(Unavailable):
            _start(account, key)
    with account.database.transaction(read_only=True) as tx:
        waiting = tx.plain.select(
            Topup,
            """WHERE automatic AND status = 'open'
               AND checked_at <= now() - least(attempt * attempt, 600) * interval '1 second'""",
        )
    for topup in waiting:
        try:
            _charge(account, topup)
        except Unavailable as error:
            log.warning("auto top-up %s will be tried again: %s", topup.id, error)


def _start(account: StripeAccount, key: int) -> None:
    with account.database.transaction() as tx:
        # Under the lock, a credit that has just landed is seen before another is asked for.
        tx.plain.run("SET LOCAL lock_timeout = '200ms'")
        tx.plain.run("SELECT FROM wallets WHERE tenant = %s FOR UPDATE", [key])
        rule, wallet = rule_of(tx, key), standing(tx, key, account.billing.clock())
        if rule is None or rule.paused or wallet.postpaid or wallet.suspended:
            return
        spent = charged_this_month(tx, tenants.by_key(tx, key), account.billing.clock())
        if (
            wallet.balance - wallet.unpaid < rule.threshold
            and spent + rule.amount <= rule.monthly_cap
        ):
            # A unique index allows one attempt in flight.
            tx.plain.run(
                """INSERT INTO topups (tenant, id, amount, automatic) VALUES (%s, %s, %s, true)
                   ON CONFLICT DO NOTHING""",
                [key, ids.new_topup(key), rule.amount],
            )


def _charge(account: StripeAccount, topup: Topup) -> None:
    """Create the intent unconfirmed, store it, then confirm that one. An intent can succeed
    only once, so no retry, however late, charges twice."""
    key, intents = [topup.tenant, topup.id], account.api.payment_intents
    with account.database.transaction() as tx:
        if not tx.plain.run(
            """UPDATE topups SET attempt = attempt + 1, checked_at = now()
               WHERE tenant = %s AND id = %s AND attempt = %s AND status = 'open'""",
            [*key, topup.attempt],
        ):
            return
        card = tx.plain.row("SELECT * FROM stripe_customers WHERE tenant = %s", [topup.tenant])
        rule = rule_of(tx, topup.tenant)

    params = {
        "amount": topup.amount // account.currency.minor,
        "currency": account.currency.code.lower(),
        "customer": card.stripe_id,
        "payment_method": card.payment_method,
        "allowed_payment_method_types": ["card"],
        "description": "Automatic wallet top-up",
        "metadata": {TOPUP_TAG: topup.id},
    }
    with calling_stripe():
        existing = every(intents, customer=card.stripe_id, created=since(topup.created_at))
        try:
            intent_id = (
                topup.payment_intent
                or (
                    once(existing, (TOPUP_TAG, topup.id), topup.attempt, intents.create, params)[
                        "id"
                    ]
                )
            )
        except stripe.InvalidRequestError:
            settlement.fail_unstarted(account, topup, "The saved card can no longer be charged.")
            return
        with account.database.transaction() as tx:
            intent_id = tx.plain.value(
                """UPDATE topups SET payment_intent = coalesce(payment_intent, %s)
                   WHERE tenant = %s AND id = %s AND status = 'open' RETURNING payment_intent""",
                [intent_id, *key],
            )
        if intent_id and intents.retrieve(intent_id).status == "requires_confirmation":
            with suppress(stripe.CardError):
                if rule is None or rule.paused:
                    intents.cancel(intent_id)
                else:
                    options = {"idempotency_key": f"confirm:{topup.id}:{topup.attempt}"}
                    intents.confirm(intent_id, {"off_session": True}, options)
    settlement.settle(account, topup.id)
