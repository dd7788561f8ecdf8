"""Auto top-up: charging a saved card when what is available falls below the owner's threshold."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from enum import StrEnum, auto

import stripe
from sqlalchemy import case, delete, exists, func, select, update
from sqlalchemy.dialects.postgresql import insert

from engine.core import ids, queue, set_aside
from engine.core.database import Tx
from engine.core.models.guard import Hold, UnpaidTurn
from engine.core.models.payments import AutoTopup, StripeCustomer, Topup
from engine.core.models.tenants import Tenant, Wallet
from engine.core.periods import day_of, month_of, next_month, start_of, utcnow
from engine.errors import Invalid, Unavailable
from engine.money import Currency, Nanos, ceil_div, format_amount
from engine.payments import purchases, settlement, topups
from engine.stripe_api import customers
from engine.stripe_api.account import StripeAccount
from engine.stripe_api.objects import TOPUP_TAG, Object, every, once, since
from engine.tenants import alerts, tenants, wallets

JOB = "auto top-up"
NO_TAX = "Auto top-up is not offered here, because it cannot add tax."
_CANNOT_CHARGE = "The saved card can no longer be charged."
_NOT_NEEDED = "The balance, the rule or the card had changed by the time Stripe answered."
_IN_FLIGHT = Topup.automatic & Topup.status.in_(("open", "processing"))


class AutoState(StrEnum):
    OFF = auto()
    ON = auto()
    PAUSED = auto()
    CAPPED = auto()
    # The tenant is postpaid or suspended.
    IDLE = auto()


@dataclass(frozen=True, slots=True)
class AutoStanding:
    """`charged` is this month's automatic top-ups, and `month` the tenant's present one."""

    rule: AutoTopup | None
    customer: StripeCustomer | None
    wallet: wallets.Standing
    month: date
    charged: Nanos

    @property
    def card(self) -> str | None:
        return self.customer.card_label if self.customer else None

    @property
    def state(self) -> AutoState:
        if self.rule is None:
            return AutoState.OFF
        if self.rule.paused:
            return AutoState.PAUSED
        if self.wallet.suspended or not purchases.takes_credit(self.wallet):
            return AutoState.IDLE
        capped = self.charged + self.rule.amount > self.rule.monthly_cap
        return AutoState.CAPPED if capped else AutoState.ON

    def due(self, currency: Currency) -> Nanos:
        """One charge, in whole steps, that clears the threshold or else uses up the cap."""
        rule, wallet = self.rule, self.wallet
        if rule is None or self.state != AutoState.ON:
            return 0
        short = (0 if wallet.postpaid else rule.threshold) - (wallet.available - wallet.unpaid)
        room = min(rule.monthly_cap - self.charged, currency.largest_payment)
        return max(min(ceil_div(short, rule.amount), room // rule.amount), 0) * rule.amount


def rule_of(tx: Tx, tenant_key: int) -> AutoTopup | None:
    return tx.scalar(select(AutoTopup).where(AutoTopup.tenant_key == tenant_key))


def standing(tx: Tx, tenant: Tenant, now: datetime, without: Topup | None = None) -> AutoStanding:
    month = month_of(day_of(now, tenant.zone))
    charged = select(func.coalesce(func.sum(Topup.amount), 0)).where(
        Topup.tenant_key == tenant.key,
        Topup.created_at >= start_of(month, tenant.zone),
        Topup.automatic,
        Topup.status.not_in(("failed", "expired")),
        Topup.id != (without.id if without else ""),
    )
    return AutoStanding(
        rule_of(tx, tenant.key),
        customers.stored(tx, tenant.key),
        wallets.standing(tx, tenant.key, now),
        month,
        tx.scalars(charged).one(),
    )


def set_rule(tx: Tx, currency: Currency, rule: AutoTopup) -> None:
    """Turn it on, change it or resume it, as the `portal` role. The role that charges cannot."""
    currency.check_payable(rule.amount, "refill")
    if rule.threshold <= 0:
        raise Invalid("the threshold must be above zero", "threshold")
    if rule.monthly_cap < rule.amount:
        raise Invalid("the monthly cap must be at least one top-up", "monthly_cap")
    purchases.check_takes_credit(wallets.standing(tx, rule.tenant_key, utcnow()))
    customer = customers.stored(tx, rule.tenant_key)
    if customer is None or customer.payment_method is None:
        raise Invalid("first make a top-up and save the card")
    terms = {"threshold": rule.threshold, "amount": rule.amount, "monthly_cap": rule.monthly_cap}
    put = insert(AutoTopup).values(tenant_key=rule.tenant_key, **terms)
    afresh = {"paused": None, "capped_until": None}
    tx.execute(put.on_conflict_do_update(index_elements=["tenant"], set_=terms | afresh))


def remove_rule(tx: Tx, tenant_key: int) -> bool:
    gone = delete(AutoTopup).where(AutoTopup.tenant_key == tenant_key)
    return tx.scalar(gone.returning(AutoTopup.tenant_key)) is not None


def remove_card(account: StripeAccount, tenant_key: int) -> str | None:
    """Detach the saved card at Stripe, and forget it. Returns its label."""
    with account.database.transaction(read_only=True) as tx:
        customer = customers.stored(tx, tenant_key)
    if customer is None or customer.payment_method is None:
        return None
    # Stripe refuses only a card that is detached already.
    with account.calling(), suppress(stripe.InvalidRequestError):
        account.api.payment_methods.detach(customer.payment_method)
    saved = update(StripeCustomer).where(
        StripeCustomer.tenant_key == tenant_key,
        StripeCustomer.payment_method == customer.payment_method,
    )
    with account.database.transaction() as tx:
        tx.execute(saved.values(payment_method=None, card_label=None))
    return customer.card_label


def run(account: StripeAccount) -> None:
    """Start the charges that are due, then move each open one forward."""
    with account.database.transaction(read_only=True) as tx:
        low = _running_low(tx)
    set_aside.each(
        account.database, JOB, low, lambda key: (key, "its rule"), lambda key: _start(account, key)
    )
    queue.work_through(
        account.database, Topup, lambda topup: _charge(account, topup), Topup.automatic.expression
    )


def _running_low(tx: Tx) -> list[int]:
    """The tenants worth a closer look, which `AutoStanding.due` then takes under the lock."""
    key = Wallet.tenant_key
    held = select(func.coalesce(func.sum(Hold.amount), 0)).where(
        Hold.tenant_key == key, Hold.expires_at > utcnow(), ~Wallet.postpaid
    )
    unpaid = select(func.coalesce(func.sum(UnpaidTurn.charge), 0)).where(
        UnpaidTurn.tenant_key == key
    )
    low = (
        select(key)
        .join(AutoTopup, AutoTopup.tenant_key == key)
        .where(
            AutoTopup.paused.is_(None),
            AutoTopup.capped_until.is_(None) | (AutoTopup.capped_until <= func.now()),
            ~Wallet.suspended,
            ~exists().where(Topup.tenant_key == key, _IN_FLIGHT),
            Wallet.balance - held.scalar_subquery() - unpaid.scalar_subquery()
            < case((Wallet.postpaid, 0), else_=AutoTopup.threshold),
        )
    )
    return list(tx.scalars(low))


def _start(account: StripeAccount, key: int) -> None:
    with account.database.transaction() as tx:
        # Under the lock, a credit that has just landed is seen before another is asked for.
        tx.execute(select(func.set_config("lock_timeout", "200ms", True)))
        wallets.lock(tx, key)
        if tx.scalar(select(exists().where(Topup.tenant_key == key, _IN_FLIGHT))):
            return
        tenant = tenants.by_key(tx, key)
        now = standing(tx, tenant, utcnow())
        if account.settings.automatic_tax:
            settlement.pause_auto_topup(tx, key, NO_TAX)
        elif amount := now.due(account.currency):
            topup = Topup(tenant_key=key, id=ids.new_topup(key), amount=amount, automatic=True)
            topup.next_attempt_at = func.now()
            tx.add(topup)
        else:
            _note_cap(account.currency, tx, tenant, now)


def _note_cap(currency: Currency, tx: Tx, tenant: Tenant, now: AutoStanding) -> None:
    if now.rule is None or now.state != AutoState.CAPPED:
        return
    cap, until = now.rule.monthly_cap, next_month(now.month)
    # An owner who raises the cap at this moment must not find it marked as reached.
    unchanged = update(AutoTopup).where(
        AutoTopup.tenant_key == tenant.key,
        AutoTopup.monthly_cap == cap,
        AutoTopup.amount == now.rule.amount,
    )
    tx.execute(unchanged.values(capped_until=start_of(until, tenant.zone)))
    alerts.announce(
        tx,
        tenant.key,
        alerts.AUTO_TOPUP_CAPPED,
        f"{now.month:%Y-%m} {cap}",
        f"Auto top-up has charged {currency.say(now.charged)} this month, and its cap of "
        f"{currency.say(cap)} leaves no room for more. It charges nothing until 1 {until:%B}. "
        "To keep the wallet from running dry, raise the cap or top up by hand.",
        charged=format_amount(now.charged),
        monthly_cap=format_amount(cap),
    )


def _still_wanted(account: StripeAccount, topup: Topup) -> StripeCustomer | None:
    """Whom to charge, if the rule, the wallet and the month all still call for this top-up."""
    with account.database.transaction(read_only=True, snapshot=True) as tx:
        tenant = tenants.by_key(tx, topup.tenant_key)
        now = standing(tx, tenant, utcnow(), without=topup)
    this_month = month_of(day_of(topup.created_at, tenant.zone)) == now.month
    return now.customer if this_month and now.due(account.currency) >= topup.amount else None


def _charge(account: StripeAccount, topup: Topup) -> None:
    """Create the intent unconfirmed, store it, then confirm that one. An intent can succeed
    only once, so no retry, however late, charges twice."""
    if topup.status != "open":
        return
    with account.calling():
        if intent_id := topup.payment_intent or _create_intent(account, topup):
            _confirm(account, topup, intent_id)
    settled = settlement.settle(account, topup.id)
    if settled and settled.status == "open":
        raise Unavailable("Stripe has not decided the payment yet")
    with account.database.transaction() as tx:
        tenant = tenants.by_key(tx, topup.tenant_key)
        if settled and settled.status == "paid":
            _note_cap(account.currency, tx, tenant, standing(tx, tenant, utcnow()))


def _create_intent(account: StripeAccount, topup: Topup) -> str | None:
    if (card := _still_wanted(account, topup)) is None:
        settlement.give_up(account, topup, "expired", _NOT_NEEDED)
        return None
    params: Object = {
        "amount": topup.amount // account.currency.minor,
        "currency": account.currency.code.lower(),
        "customer": card.stripe_id,
        "payment_method": card.payment_method,
        "allowed_payment_method_types": ["card"],
        "description": "Automatic wallet top-up",
        "metadata": {TOPUP_TAG: topup.id},
    }
    intents, made = account.api.payment_intents, None
    if card.payment_method:
        existing = every(intents, customer=card.stripe_id, created=since(topup.created_at))
        with suppress(stripe.InvalidRequestError):
            made = once(existing, (TOPUP_TAG, topup.id), topup.attempt, intents.create, params)
    if made is None:
        settlement.give_up(account, topup, "failed", _CANNOT_CHARGE)
        return None
    with account.database.transaction() as tx:
        wallets.lock(tx, topup.tenant_key)
        current = topups.get(tx, topup.tenant_key, topup.id)
        if current.status == "open" and current.payment_intent is None:
            current.payment_intent = made["id"]
        return current.payment_intent


def _confirm(account: StripeAccount, topup: Topup, intent_id: str) -> None:
    intents = account.api.payment_intents
    intent = intents.retrieve(intent_id)
    if intent.status != "requires_confirmation":
        return
    # Stripe may have been down for hours since this was decided, so it is decided again.
    card = _still_wanted(account, topup)
    if card is None or card.payment_method != intent.payment_method:
        intents.cancel(intent_id)
        return
    try:
        options = {"idempotency_key": f"confirm:{topup.id}:{topup.attempt}"}
        intents.confirm(intent_id, {"off_session": True}, options)
    except stripe.CardError:
        pass  # The intent now says why, and settlement reads that.
    except stripe.InvalidRequestError as error:
        if intents.retrieve(intent_id).status == "requires_confirmation":
            account.tell_staff(f"Stripe refused to charge a saved card. {error.user_message}")
            with account.database.transaction() as tx:
                settlement.announce_failure(account, tx, topup, _CANNOT_CHARGE)
            intents.cancel(intent_id)
