"""What the guard and the debit share while one transaction decides a batch of items."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property

from engine.core import sharding
from engine.core.database import Tx
from engine.metering.holds import Reservations
from engine.metering.refusals import Refusals
from engine.metering.requests import Item
from engine.metering.wallet_lock import LockedWallet, WalletLock
from engine.pricing.book import Edition, PriceBook
from engine.tenants.cache import KnownTenant


class Batch:
    """Making one queues the lock and the reads that follow it. `lock` sends them, in one round
    trip, and `save` queues what was decided, to go out with the commit."""

    def __init__(
        self,
        tx: Tx,
        prices: PriceBook,
        tenants: Mapping[str, KnownTenant],
        items: Sequence[Item],
        now: datetime,
        *,
        wait: bool = True,
    ) -> None:
        self.tx, self.tenants, self.now, self._prices = tx, tenants, now, prices
        sharding.route_to(tx, tenants[items[0].tenant].key)
        self._lock = WalletLock(tx, tenants.values(), wait=wait)
        self._wallets: dict[str, LockedWallet] | None = None
        keys = ((tenants[item.tenant].key, item.event_id) for item in items)
        self.reserved = Reservations(tx, keys, now)
        self.refusals = Refusals(tx, now)

    def lock(self) -> dict[str, LockedWallet]:
        """The wallets that this transaction has, by tenant id."""
        if self._wallets is None:
            self._wallets = self._lock.wallets()
            self.reserved.load(self._wallets.values())
        return self._wallets

    @cached_property
    def book(self) -> Edition:
        return self._lock.book(self._prices)

    def save(self) -> None:
        self.reserved.save()
        self.refusals.save()
