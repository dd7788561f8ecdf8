"""The guard: holds placed under the wallet lock, before the provider is called."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from engine.core.database import Tx
from engine.core.models.tenants import Tenant
from engine.core.plain_sql import as_array
from engine.errors import Problem
from engine.metering import charges, locking
from engine.metering.budgets import Allowances
from engine.metering.holds import Commitments, Hold, Key, by_event_id, key_params
from engine.metering.locking import LockedWallet
from engine.metering.refusals import Refusals
from engine.metering.requests import HoldRequest, Release
from engine.outcomes import GuardOutcome, Held, Locked, Refused, Released, Taken
from engine.pricing.book import Edition, PriceBook
from engine.usage import tiers

_OBSTACLES = f"""
    SELECT 'billed', u.tenant, u.event_id FROM {by_event_id("usage_events", "tenant, event_id")} u
    UNION ALL
    SELECT 'overdue', tenant, '' FROM invoice_collections
    WHERE tenant = ANY (%(tenants)s::int[]) AND overdue_from < %(now)s
    UNION ALL
    SELECT DISTINCT 'budgeted', tenant, '' FROM budgets WHERE tenant = ANY (%(tenants)s::int[])"""


def guard(
    tx: Tx,
    prices: PriceBook,
    tenants: Mapping[str, Tenant],
    requests: Sequence[HoldRequest | Release],
    now: datetime,
    *,
    wait: bool = True,
) -> list[GuardOutcome | Locked]:
    """Place or release each hold as if it came alone, in list order."""
    locked, book = locking.lock(tx, prices, tenants.values(), wait=wait)
    if book is None:
        return [Locked()] * len(requests)
    keys = {(locked[r.tenant].tenant, r.event_id) for r in requests if r.tenant in locked}
    desk = _Desk(tx, book, list(locked.values()), keys, now)
    outcomes: list[GuardOutcome | Locked] = []
    for request in requests:
        wallet = locked.get(request.tenant)
        if wallet is None:
            outcomes.append(Locked())
        elif isinstance(request, Release):
            outcomes.append(desk.release(wallet, request))
        else:
            outcomes.append(desk.hold(wallet, request))
    desk.promised.save()
    desk.refusals.save()
    return outcomes


class _Desk:
    """What one transaction knows while it decides holds."""

    def __init__(
        self, tx: Tx, book: Edition, locked: list[LockedWallet], keys: set[Key], now: datetime
    ) -> None:
        self._tx, self._book, self._now = tx, book, now
        self.promised = Commitments(tx, locked, keys, now)
        self.refusals = Refusals(tx, book.currency, now)
        params = key_params(tx, keys) | {"tenants": as_array(w.tenant for w in locked), "now": now}
        self._obstacles = set(tx.plain.tuples(_OBSTACLES, params, hot=True))
        self._allowances = {
            wallet.tenant: Allowances(tx, book.currency, wallet.tenant, wallet.zone, now)
            for wallet in locked
            if ("budgeted", wallet.tenant, "") in self._obstacles
        }

    def release(self, wallet: LockedWallet, request: Release) -> Released:
        key = wallet.tenant, request.event_id
        hold = self.promised.holds.get(key)
        if hold is None or request.attempt not in (None, hold.attempt):
            return Released(False)
        if self.promised.live(key) and wallet.tenant in self._allowances:
            self._allowances[wallet.tenant].count(hold.end_user, -hold.amount)
        return Released(self.promised.release(wallet, key))

    def hold(self, wallet: LockedWallet, request: HoldRequest) -> Held | Taken | Refused:
        key = wallet.tenant, request.event_id
        if ("billed", *key) in self._obstacles:
            return Taken("billed")
        if live := self.promised.live(key):
            replay = request.attempt is not None and request.attempt == live.attempt
            return self._held(wallet, live) if replay else Taken("held")

        expires_at = self._now + timedelta(seconds=request.ttl_seconds)
        try:
            amount = charges.worst_case(self._tx, self._book, request, self._now, expires_at)
        except Problem as problem:
            return self.refusals.note(wallet, request.event_id, "hold", Refused.because(problem))
        if refused := self._refusal(wallet, request.user, amount):
            return self.refusals.note(wallet, request.event_id, "hold", refused)

        hold = Hold(
            *key,
            amount,
            self._now,
            expires_at,
            request.provider,
            request.model,
            request.service_tier or tiers.STANDARD,
            request.max_input_tokens,
            request.max_output_tokens,
            request.user,
            request.attempt,
        )
        self.promised.place(wallet, hold)
        if wallet.tenant in self._allowances:
            self._allowances[wallet.tenant].count(request.user, amount)
        return self._held(wallet, hold)

    def _refusal(self, wallet: LockedWallet, user: str | None, amount: int) -> Refused | None:
        available = None if wallet.postpaid else wallet.available
        if wallet.suspended:
            return Refused("suspended", "the tenant is suspended", None, amount, available)
        if ("overdue", wallet.tenant, "") in self._obstacles:
            return Refused(
                "suspended", "the tenant has an overdue invoice", None, amount, available
            )
        if wallet.tenant in self.promised.owing:
            detail = "earlier turns are unpaid; they are collected after a top-up"
            return Refused("unpaid_turns", detail, None, amount, available)
        if available is not None and amount > available:
            return self.refusals.short(amount, available)
        if wallet.tenant in self._allowances:
            return self._allowances[wallet.tenant].refusal(user, amount)
        return None

    @staticmethod
    def _held(wallet: LockedWallet, hold: Hold) -> Held:
        return Held(hold.amount, None if wallet.postpaid else wallet.available, hold.expires_at)
