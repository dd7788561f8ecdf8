"""One tenant's running totals. A month's movements are the difference between two of these."""

from datetime import date
from typing import NamedTuple

from msgspec import Struct

from engine.money import Nanos


class Posted(NamedTuple):
    """A ledger entry that is not usage, with its top-up's face value and what Stripe took for it."""

    kind: str
    amount: Nanos
    balance_after: Nanos
    purpose: str
    face: Nanos
    discount: Nanos
    paid: Nanos
    tax: Nanos
    fee: Nanos


class Totals(Struct, omit_defaults=True, gc=False):
    """Everything since the tenant began. These names are stored, so a change needs a migration."""

    balance: Nanos = 0
    paid: Nanos = 0
    promotional: Nanos = 0
    moved_in: Nanos = 0
    corrections: Nanos = 0
    usage: Nanos = 0
    reversals: Nanos = 0
    # It can be more than the balance, while a reversal leaves paid credit owing.
    promotional_left: Nanos = 0
    promotional_reversed: Nanos = 0

    stripe_took: Nanos = 0
    tax: Nanos = 0
    fees: Nanos = 0
    returned: Nanos = 0

    postpaid_usage: Nanos = 0
    postpaid_corrections: Nanos = 0
    invoiced: Nanos = 0
    added: Nanos = 0
    collected: Nanos = 0
    credited: Nanos = 0
    written_off: Nanos = 0
    # For each unsettled invoice's period: what is owed, and the day that it was issued.
    owed: dict[date, tuple[Nanos, date]] = {}

    def spend_down_to(self, balance: Nanos) -> None:
        """Between two payments only usage moves a wallet. It spends promotional credit first."""
        spent = self.balance - balance
        self.balance, self.usage = balance, self.usage + spent
        self.promotional_left = max(self.promotional_left - spent, 0)

    def post(self, entry: Posted, step: Nanos) -> None:
        """`step` is the currency's smallest amount."""
        self.spend_down_to(entry.balance_after - entry.amount)
        self.balance = entry.balance_after
        if entry.kind == "topup":
            self._credit(entry)
        else:
            self._reverse(entry, step)

    def _credit(self, entry: Posted) -> None:
        if entry.purpose == "opening":
            self.moved_in += entry.amount
        elif entry.purpose == "correction":
            self.corrections += entry.amount
        else:
            self.paid += entry.amount - entry.discount
            self.promotional += entry.discount
            self.promotional_left += entry.discount
        self.stripe_took += entry.paid + entry.fee
        self.tax += entry.tax
        self.fees += entry.fee

    def _reverse(self, entry: Posted, step: Nanos) -> None:
        """Money and promotional credit go, or come back, in their shares of the top-up."""
        size, sign = abs(entry.amount), 1 if entry.amount < 0 else -1
        self.reversals += sign * size
        money = (size * (entry.paid + entry.fee) // entry.face + step // 2) // step * step
        self.returned += sign * money
        share = size * entry.discount // entry.face if entry.purpose in ("purchase", "plan") else 0
        moved = sign * min(share, self.promotional_left if sign > 0 else self.promotional_reversed)
        self.promotional_left -= moved
        self.promotional_reversed += moved
