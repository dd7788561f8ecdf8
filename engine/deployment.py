"""What `init` stamped on the database."""

from dataclasses import dataclass

from engine.db import Tx
from engine.money import Currency

PAYMENT_MODES = ("sandbox", "stripe-test", "stripe-live")


@dataclass(frozen=True, slots=True)
class Deployment:
    payments: str
    currency: Currency

    @property
    def sandbox(self) -> bool:
        return self.payments == "sandbox"

    @property
    def live(self) -> bool:
        return self.payments == "stripe-live"


def load(tx: Tx) -> Deployment:
    [(payments, currency)] = tx.tuples("SELECT payments, currency FROM deployment")
    return Deployment(payments, Currency(currency))
