"""Alerts. Each is raised in the transaction that saw its cause, once for each crossing."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from engine.core.database import Tx
from engine.core.plain_sql import Model, as_array, as_json
from engine.money import Currency, Nanos, format_amount

LOW_BALANCE = "wallet.low_balance"
EMPTY = "wallet.empty"
BUDGET_LOW = "budget.low"
BUDGET_REACHED = "budget.reached"
PAYMENT_FAILED = "payment.failed"
INVOICE_CLOSED = "invoice.closed"
DRIFT_FOUND = "reconciliation.drift"


@dataclass(frozen=True, slots=True)
class Kind:
    """How a kind of alert is emailed. It goes to the tenant or, `for_staff`, to the operators.

    The email links to the top-up or invoice that the alert's data names, and otherwise to `page`.
    """

    subject: str
    page: str = ""
    for_staff: bool = False


KINDS = {
    LOW_BALANCE: Kind("Low balance", "topup"),
    EMPTY: Kind("Wallet empty", "topup"),
    BUDGET_LOW: Kind("Budget nearly used up", "limits"),
    BUDGET_REACHED: Kind("Budget used up", "limits"),
    PAYMENT_FAILED: Kind("Payment failed"),
    INVOICE_CLOSED: Kind("Invoice closed"),
    DRIFT_FOUND: Kind("Drift found", "reconciliation", for_staff=True),
}

# Stands in for a tenant when drift belongs to the deployment as a whole.
NO_TENANT = 0


class Alert(Model):
    table = "alerts"
    tenant: int
    kind: str
    crossing: str
    message: str
    data: dict[str, Any]
    raised_at: datetime


def announce(tx: Tx, tenant: int, kind: str, crossing: str, message: str, **data: object) -> None:
    tx.plain.run(
        """INSERT INTO alerts (tenant, kind, crossing, message, data)
           VALUES (%s::int, %s, %s, %s, %s::jsonb) ON CONFLICT DO NOTHING""",
        [tenant, kind, crossing, message, as_json(data)],
        hot=True,
    )


def wallet_empty(tx: Tx, currency: Currency, tenant: int, balance: Nanos) -> None:
    """A wallet is empty when it cannot pay. It crosses again only after its next credit."""
    credit = tx.plain.value(
        """SELECT id FROM ledger_entries
           WHERE tenant = %s::int AND topup_id IS NOT NULL AND amount > 0
           ORDER BY id DESC LIMIT 1""",
        [tenant],
        hot=True,
    )
    message = (
        f"The wallet holds {currency.say(balance)}, too little for new work. Top up to carry on."
    )
    announce(tx, tenant, EMPTY, str(credit), message, balance=format_amount(balance))


def watch_balances(tx: Tx, currency: Currency, tenants: list[int]) -> None:
    """Raise the balance alerts of these tenants. Low is, by default, a tenth of the last top-up."""
    for wallet in tx.plain.rows(
        """SELECT tenant, balance, threshold, empty,
                  (SELECT max(id) FROM ledger_entries e
                   WHERE e.tenant = coalesce(%(route)s::int, w.tenant) AND topup_id IS NOT NULL
                     AND amount > 0 AND balance_after >= threshold) AS last_above
           FROM (SELECT w.tenant, w.balance,
                        w.balance < (SELECT minimum FROM markups ORDER BY pinned_at DESC LIMIT 1)
                            AS empty,
                        coalesce(t.low_balance, (
                            SELECT amount / 10 FROM ledger_entries e
                            WHERE e.tenant = coalesce(%(route)s::int, w.tenant) AND topup_id IS NOT NULL
                              AND kind = 'topup'
                            ORDER BY id DESC LIMIT 1)) AS threshold
                 FROM wallets w JOIN tenants t USING (tenant)
                 WHERE w.tenant = ANY (%(tenants)s::int[]) AND NOT w.postpaid AND w.last_seq > 0
                 OFFSET 0) w
           WHERE empty OR balance < threshold""",
        {"tenants": as_array(tenants), "route": tx.plain.route(tenants[0])},
    ):
        if wallet.empty:
            wallet_empty(tx, currency, wallet.tenant, wallet.balance)
        if wallet.last_above is not None and wallet.balance < wallet.threshold:
            announce(
                tx,
                wallet.tenant,
                LOW_BALANCE,
                str(wallet.last_above),
                f"The balance is {currency.say(wallet.balance)}, "
                f"below {currency.say(wallet.threshold)}.",
                balance=format_amount(wallet.balance),
                threshold=format_amount(wallet.threshold),
            )
