"""The engine as a library: debit, hold and release, each in a transaction of its own."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, cast

import msgspec

from engine.core import sharding
from engine.core.database import Database, Tx
from engine.core.models.tenants import Tenant
from engine.core.periods import utcnow
from engine.errors import Invalid, Problem, Unavailable
from engine.metering import unpaid
from engine.metering.batch import Batch
from engine.metering.debit import debit, rehearse
from engine.metering.guard import guard
from engine.metering.requests import (
    MAX_BATCH,
    Item,
    Report,
    parse_event,
    parse_hold,
    parse_release,
    parse_turn,
)
from engine.outcomes import Billed, DebitOutcome, GuardOutcome, Locked, Outcome, Refused
from engine.pricing.book import PriceBook
from engine.tenants import wallets
from engine.tenants.cache import KnownTenant, TenantCache
from engine.tenants.tenants import no_such_tenant

type Parser = Callable[[bytes, datetime], Item]

log = logging.getLogger(__name__)


class Billing:
    """Safe to share between threads. Requests are the mappings that the HTTP API takes as JSON."""

    def __init__(self, database: Database | str, clock: Callable[[], datetime] = utcnow) -> None:
        self.database = Database(database) if isinstance(database, str) else database
        self.clock = clock
        self._prices = PriceBook()
        self._tenants = TenantCache()

    def debit(self, reports: Iterable[Mapping[str, Any]]) -> list[DebitOutcome]:
        """Charge turns and meter events (those with an `event_type`), in order."""
        requests = [(parse_event if "event_type" in r else parse_turn, r) for r in reports]
        return cast(list[DebitOutcome], self._request(requests))

    def hold(self, request: Mapping[str, Any]) -> GuardOutcome:
        return cast(GuardOutcome, self._request([(parse_hold, request)])[0])

    def release(self, request: Mapping[str, Any]) -> GuardOutcome:
        return cast(GuardOutcome, self._request([(parse_release, request)])[0])

    def _request(self, requests: Sequence[tuple[Parser, Mapping[str, Any]]]) -> list[Outcome]:
        parsed: list[Item | Refused] = []
        now = self.clock()
        for parse, request in requests:
            try:
                parsed.append(parse(_as_json(request), now))
            except Problem as problem:
                parsed.append(Refused.because(problem))
        items = [item for item in parsed if not isinstance(item, Refused)]
        outcomes = iter(
            outcome
            for start in range(0, len(items), MAX_BATCH)
            for outcome in self.apply(items[start : start + MAX_BATCH], wait=True)
        )
        return [p if isinstance(p, Refused) else cast(Outcome, next(outcomes)) for p in parsed]

    def apply(self, items: Sequence[Item], *, wait: bool) -> list[Outcome | Locked]:
        """Commit parsed items together. Holds and releases are decided before reports."""
        outcomes: list[Outcome | Locked] = [Locked()] * len(items)
        for indexes in sharding.apart(self.database, range(len(items)), lambda n: items[n].tenant):
            group = [items[index] for index in indexes]
            for index, outcome in zip(indexes, self._isolated(group, wait), strict=True):
                outcomes[index] = outcome
        return outcomes

    def _isolated(self, items: list[Item], wait: bool) -> list[Outcome | Locked]:
        """An unforeseen failure costs only the item that causes it."""
        try:
            return self._commit(items, wait)
        except Unavailable as problem:
            log.warning("%d items were not committed: %s", len(items), problem)
            detail = "the database did not answer; sending again is safe"
            return [Refused(problem.code, detail)] * len(items)
        except Exception:
            if len(items) == 1:
                log.exception("an item could not be committed")
                return [Refused("internal_error", "this could not be recorded; send it again")]
        half = len(items) // 2
        first = self._isolated(items[:half], wait)
        # A tenant's later items must not overtake those that are still waiting for its lock.
        behind = {i.tenant for i, o in zip(items, first, strict=False) if isinstance(o, Locked)}
        free = [item for item in items[half:] if item.tenant not in behind]
        second = iter(self._isolated(free, wait) if free else ())
        return first + [Locked() if i.tenant in behind else next(second) for i in items[half:]]

    def _commit(self, items: list[Item], wait: bool) -> list[Outcome | Locked]:
        unknown = Refused.because(no_such_tenant())
        with self.database.pipelined() as tx:
            tenants = self._tenants.look_up(tx, (item.tenant for item in items))
            if not (known := [item for item in items if item.tenant in tenants]):
                return [unknown] * len(items)
            batch = Batch(tx, self._prices, tenants, known, self.clock(), wait=wait)
            held = iter(guard(batch, [item for item in known if not isinstance(item, Report)]))
            billed = iter(debit(batch, [item for item in known if isinstance(item, Report)]))
            batch.save()
        return [
            next(billed if isinstance(item, Report) else held)
            if item.tenant in tenants
            else unknown
            for item in items
        ]

    def check_ready(self) -> None:
        """Raises `Unavailable` unless a debit could be committed now."""
        if self.database.storage_failed_within(30):
            raise Unavailable("the database's disk is full or failing")
        with self.database.transaction(by_key=True) as tx:
            rehearse(tx)

    def collect_unpaid(self, tx: Tx, tenant: Tenant) -> None:
        """Debit whole unpaid turns, oldest first, for as long as the wallet covers the next."""
        wallets.lock(tx, tenant.key)
        known = {tenant.id: KnownTenant(tenant.key, tenant.id, tenant.zone)}
        while due := unpaid.affordable(tx, tenant, self.clock()):
            batch = Batch(tx, self._prices, known, due, self.clock())
            outcomes = debit(batch, due)
            batch.save()
            if not all(isinstance(outcome, Billed) for outcome in outcomes):
                return


def _as_json(request: Mapping[str, Any]) -> bytes:
    try:
        return msgspec.json.encode(request)
    except (TypeError, UnicodeError, OverflowError, RecursionError) as error:
        raise Invalid(f"the request cannot be written as JSON: {error}") from None
