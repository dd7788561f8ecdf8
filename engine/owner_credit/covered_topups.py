"""The top-ups that only the schema owner starts: an opening balance, and a correction.

Each is a Stripe invoice that a one-use coupon covers, and is settled like any other. This is the only
code that makes a coupon, and the running service never imports it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import psycopg
from sqlalchemy import update

from engine.core import ids
from engine.core.database import Database, Tx, unavailable
from engine.core.models.payments import Purpose, Topup
from engine.core.models.tenants import Tenant
from engine.errors import Conflict, Invalid, Misconfigured
from engine.money import Currency, Nanos
from engine.payments import by_invoice, rehearsal, topups
from engine.stripe_api.account import StripeAccount
from engine.stripe_api.objects import TOPUP_TAG, find

# Tenants that are worked on at once, to overlap the waits for Stripe well inside its rate limit.
AT_ONCE = 4

_DESCRIPTIONS = {Purpose.OPENING: "Opening balance", Purpose.CORRECTION: "Correction of charges"}


@contextmanager
def alone(owner_url: str) -> Iterator[Database]:
    """The schema owner's connections, for one such command at a time. A kill frees the lock."""
    try:
        holder = psycopg.connect(owner_url, autocommit=True)
    except psycopg.OperationalError as error:
        raise unavailable(error) from error
    database = Database(owner_url, AT_ONCE)
    try:
        [(locked, is_owner)] = holder.execute(
            """SELECT pg_try_advisory_lock(hashtext('turnledger covered top-ups')),
                      has_table_privilege('corrections', 'INSERT')"""
        )
        if not is_owner:
            raise Misconfigured("TURNLEDGER_DATABASE_URL must be the schema owner's URL")
        if not locked:
            raise Conflict("another `correct` or `move-in` is running; wait for it to end")
        yield database
    finally:
        database.close()
        holder.close()


def check_key(account: StripeAccount) -> None:
    if not rehearsal.can_write_coupons(account):
        raise Misconfigured("let TURNLEDGER_STRIPE_ADMIN_KEY write Coupons")


def check_amount(currency: Currency, amount: Nanos, what: str) -> None:
    if amount > currency.largest_payment:
        raise Invalid(f"{what} is over {currency.say(currency.largest_payment)}, Stripe's most")


def add(tx: Tx, tenant: Tenant, purpose: Purpose, amount: Nanos) -> Topup:
    """As the schema owner. PostgreSQL refuses this row from any of the service's roles."""
    topup = Topup(
        tenant_key=tenant.key,
        id=ids.new_topup(tenant.key),
        amount=amount,
        purpose=purpose,
        by_invoice=True,
        discount=amount,
    )
    tx.add(topup)
    tx.flush()
    return topup


def credit(account: StripeAccount, tenant: Tenant, topup_id: str) -> None:
    """Take the top-up from wherever an earlier run left it to credited."""
    again = update(Topup).where(Topup.tenant_key == tenant.key, Topup.id == topup_id)
    with account.database.transaction() as tx:
        topup = tx.scalars(again.values(attempt=Topup.attempt + 1).returning(Topup)).one()
    if topup.status == "paid":
        return
    coupon_id, description = f"turnledger-{topup.id}", _DESCRIPTIONS[Purpose(topup.purpose)]
    with account.calling():
        if find(account.api.coupons, coupon_id) is None:
            account.api.coupons.create(
                {
                    "id": coupon_id,
                    "name": description,
                    "amount_off": topup.amount // account.currency.minor,
                    "currency": account.currency.code.lower(),
                    "duration": "once",
                    "max_redemptions": 1,
                    "metadata": {TOPUP_TAG: topup.id},
                }
            )
    by_invoice.send(account, tenant, topup, description, {"coupon": coupon_id})
    with account.database.transaction(read_only=True) as tx:
        topup = topups.get(tx, tenant.key, topup_id)
    if topup.status != "paid":
        raise Conflict(
            f"Stripe has not marked the invoice {topup.stripe_invoice} paid, as happens when the "
            "customer owes a balance there; the wallet is credited once it is"
        )
