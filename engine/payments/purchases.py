"""Buying credit: our row first, then its Checkout session or its invoice."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from sqlalchemy import func, select, update
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.exc import IntegrityError

from engine.core import ids, queue, waiting
from engine.core.models.payments import Purpose, Topup, TopupState
from engine.core.models.tenants import Tenant
from engine.core.periods import utcnow
from engine.errors import Conflict, Invalid, NotFound, Problem, Unavailable
from engine.money import Nanos
from engine.payments import by_invoice, checkout, promotions, settlement, topups
from engine.stripe_api import stripe_invoices
from engine.stripe_api.account import StripeAccount
from engine.stripe_api.errors import StripeRefused
from engine.tenants import tenants, wallets
from engine.tenants.wallets import Standing

_UNOPENED = TopupState.PREPARING, TopupState.NOT_STARTED
_LOOKS, _SECONDS_BETWEEN_LOOKS = 60, 0.25


@dataclass(frozen=True, slots=True)
class Purchase:
    """`return_url` is where the buyer goes once Checkout has sent them back to us."""

    amount: Nanos
    by_invoice: bool = False
    promotion_code: str | None = None
    save_card: bool = False
    return_url: str | None = None
    idempotency_key: str | None = None

    @property
    def code(self) -> str | None:
        return (self.promotion_code or "").strip().upper() or None


def debt(wallet: Standing) -> Nanos:
    return max(wallet.unpaid - wallet.balance, 0)


def takes_credit(wallet: Standing) -> bool:
    """Nothing draws on a postpaid tenant's wallet, so it is topped up only to clear a debt."""
    return not wallet.postpaid or debt(wallet) > 0


def check_takes_credit(wallet: Standing) -> None:
    if not takes_credit(wallet):
        raise Conflict("usage is invoiced monthly, so nothing would draw on credit in the wallet")


def start(
    account: StripeAccount, tenant: Tenant, purchase: Purchase, back_to: Callable[[str], str]
) -> tuple[Topup, bool]:
    """The top-up, and whether this call opened it. The same key gives the same top-up.

    `back_to` turns a top-up's id into the address of our page that Checkout returns to.
    """
    account.currency.check_payable(purchase.amount, "amount")
    _check_return_url(purchase.return_url)
    topup = _repeated(account, tenant, purchase) or _insert(account, tenant, purchase)
    topup, mine = _take_turn(account, topup)
    if mine:
        _open(account, tenant, topup, back_to)
        with account.database.transaction(read_only=True) as tx:
            topup = topups.get(tx, tenant.key, topup.id)
    if topup.state == TopupState.TOO_SMALL:
        raise Invalid("Stripe will not collect so small an amount; nothing is owed", "amount")
    return topup, mine


def _take_turn(account: StripeAccount, topup: Topup) -> tuple[Topup, bool]:
    """The top-up, and whether it falls to this caller to open it. Two callers must not fill one
    draft invoice, so the second waits for the first. Checkout needs no such care."""
    due = Topup.next_attempt_at.is_(None) | (Topup.next_attempt_at <= func.now())
    free = due | (Topup.attempt == 0)
    claim = update(Topup).where(Topup.tenant_key == topup.tenant_key, Topup.id == topup.id, free)
    claim = claim.values(attempt=Topup.attempt + 1, next_attempt_at=func.now() + queue.LEASE)
    for _ in range(_LOOKS):
        if topup.state not in _UNOPENED or topup.status == "expired":
            return topup, False
        if not topup.by_invoice:
            return topup, True
        with account.database.transaction() as tx:
            if claimed := tx.scalar(claim.returning(Topup)):
                return claimed, True
        with waiting.aside():
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        with account.database.transaction(read_only=True) as tx:
            topup = topups.get(tx, topup.tenant_key, topup.id)
    raise Unavailable("an earlier request is still preparing this invoice")


def _check_return_url(url: str | None) -> None:
    if url is None:
        return
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and url.isprintable():
            return
    raise Invalid("return_url must be an address such as https://app.example.com/", "return_url")


def _repeated(account: StripeAccount, tenant: Tenant, purchase: Purchase) -> Topup | None:
    if purchase.idempotency_key is None:
        return None
    keyed = select(Topup).where(
        Topup.tenant_key == tenant.key, Topup.idempotency_key == purchase.idempotency_key
    )
    with account.database.transaction(read_only=True) as tx:
        if (topup := tx.scalar(keyed)) is None:
            return None
    for field, same in [
        ("amount", topup.amount == purchase.amount),
        ("promotion_code", topup.promotion_code == purchase.code),
        ("method", topup.by_invoice == purchase.by_invoice),
        ("return_url", topup.return_url == purchase.return_url),
    ]:
        if not same:
            raise Conflict(f"this Idempotency-Key was used with another {field}", field)
    return topup


def _insert(account: StripeAccount, tenant: Tenant, purchase: Purchase) -> Topup:
    with account.database.transaction(read_only=True) as tx:
        check_takes_credit(wallets.standing(tx, tenant.key, utcnow()))
    code = purchase.code
    promotion = promotions.look_up(account, code, purchase.amount) if code else None
    discount = promotion.discount if promotion else 0
    pays = discount < purchase.amount
    if purchase.by_invoice and pays and tenant.email is None:
        raise Invalid("first give the account an email address to send the invoice to", "method")
    if code:
        promotions.take_back(account, tenant, code, purchase.idempotency_key)

    new = insert(Topup).values(
        tenant_key=tenant.key,
        id=ids.new_topup(tenant.key),
        amount=purchase.amount,
        by_invoice=purchase.by_invoice,
        save_card=purchase.save_card and pays and not purchase.by_invoice,
        idempotency_key=purchase.idempotency_key,
        return_url=purchase.return_url,
        promotion_code=code,
        promotion_id=promotion and promotion.stripe_id,
        discount=discount,
        # If this process dies, `finish_interrupted` takes over.
        next_attempt_at=func.now() + queue.LEASE,
    )
    with account.database.transaction() as tx:
        inserted = tx.scalar(new.on_conflict_do_nothing().returning(Topup))
    if topup := inserted or _repeated(account, tenant, purchase):
        return topup
    raise promotions.already_used(code)


def _open(
    account: StripeAccount, tenant: Tenant, topup: Topup, back_to: Callable[[str], str]
) -> None:
    """If it cannot be opened it ends as not started, and a request with the same key revives it."""
    mine = update(Topup).where(Topup.tenant_key == tenant.key, Topup.id == topup.id)
    try:
        if topup.by_invoice:
            by_invoice.send(account, tenant, topup)
        else:
            checkout.open_session(account, tenant, topup, back_to(topup.id))
    except IntegrityError:
        raise promotions.already_used(topup.promotion_code) from None
    except Problem as problem:
        with account.database.transaction() as tx:
            tx.execute(mine.values(attempt=Topup.attempt + 1, next_attempt_at=func.now()))
        if isinstance(problem, Unavailable):
            settlement.give_up(account, topup, "failed", "Stripe did not answer.")
        else:
            _refused(account, topup, problem)
        raise
    with account.database.transaction() as tx:
        tx.execute(mine.values(next_attempt_at=None))


def _refused(account: StripeAccount, topup: Topup, problem: Problem) -> None:
    by_invoice.drop_draft(account, topup)
    reason = "Stripe refused it." if isinstance(problem, StripeRefused) else problem.detail
    settlement.give_up(account, topup, "failed", reason)


def finish_interrupted(account: StripeAccount) -> None:
    """Send the invoices that were left half made, and end the top-ups that never reached Stripe."""

    def finish(topup: Topup) -> None:
        if topup.stripe_invoice is None:
            settlement.give_up(account, topup, "failed", "It was interrupted.")
            return
        with account.database.transaction(read_only=True) as tx:
            tenant = tenants.by_key(tx, topup.tenant_key)
        try:
            by_invoice.send(account, tenant, topup)
        except Invalid as problem:
            _refused(account, topup, problem)

    bought = ~Topup.automatic, Topup.purpose == Purpose.PURCHASE
    queue.work_through(account.database, Topup, finish, *bought)


def came_back(account: StripeAccount, topup: Topup) -> Topup:
    """The buyer has left Checkout. If Stripe cannot say whether they paid, remember to ask."""
    if topup.status not in ("open", "processing"):
        return topup
    with suppress(Unavailable, StripeRefused):
        return settlement.settle(account, topup.id) or topup
    with account.database.transaction() as tx:
        topup = topups.get(tx, topup.tenant_key, topup.id)
        topup.unconfirmed = topup.session is not None
    return topup


def payment_link(account: StripeAccount, topup: Topup) -> str:
    """Stripe's page for the top-up's invoice or receipt. Links expire, so it is fetched afresh."""
    if topup.by_invoice:
        return stripe_invoices.link(account, topup.stripe_invoice)
    with account.calling():
        url = topup.charge and account.api.charges.retrieve(topup.charge).receipt_url
    if not url:
        raise NotFound("this top-up has no receipt")
    return str(url)
