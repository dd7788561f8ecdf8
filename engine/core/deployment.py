"""What `init` stamped on the database."""

from dataclasses import dataclass

from sqlalchemy import select

from engine.core.database import Tx
from engine.core.models.deployment import DeploymentStamp
from engine.money import Currency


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
    [(payments, currency)] = tx.execute(select(DeploymentStamp.payments, DeploymentStamp.currency))
    return Deployment(payments, Currency(currency))
