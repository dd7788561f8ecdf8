"""The guard: holds placed under the wallet lock, before the provider is called."""

from collections.abc import Sequence
from datetime import timedelta

from engine.core import sharding
from engine.errors import Problem
from engine.metering import allowances, charges
from engine.metering.batch import Batch
from engine.metering.holds import HoldRow
from engine.metering.keys import KEYS, by_tenant
from engine.metering.refusals import short
from engine.metering.requests import HoldRequest, Release
from engine.metering.wallet_lock import LockedWallet
from engine.outcomes import GuardOutcome, Held, Locked, Refused, Released, Taken
from engine.usage import tiers

_THEIRS = f"tenant = {sharding.of('k.t')}"
_OBSTACLES = f"""
    SELECT found.what, k.t, found.event_id FROM {KEYS}, LATERAL (
        SELECT 'billed', event_id FROM usage_events WHERE {_THEIRS} AND event_id = ANY (k.ids)
        UNION ALL
        (SELECT 'overdue', '' FROM invoice_collections
         WHERE {_THEIRS} AND overdue_from < %(now)s LIMIT 1)
        UNION ALL
        (SELECT 'budgeted', '' FROM budgets WHERE {_THEIRS} LIMIT 1)
    ) found (what, event_id)"""


def guard(batch: Batch, requests: Sequence[HoldRequest | Release]) -> list[GuardOutcome | Locked]:
    """Place or release each hold as if it came alone, in list order."""
    if not requests:
        return []
    decisions = _Guard(batch, [r for r in requests if isinstance(r, HoldRequest)])
    outcomes: list[GuardOutcome | Locked] = []
    for request in requests:
        wallet = batch.lock().get(request.tenant)
        if wallet is None:
            outcomes.append(Locked())
        elif isinstance(request, Release):
            outcomes.append(decisions.release(wallet, request))
        else:
            outcomes.append(decisions.hold(wallet, request))
    return outcomes


class _Guard:
    """What one transaction knows while it decides holds."""

    def __init__(self, batch: Batch, asked: list[HoldRequest]) -> None:
        self._batch, self._reserved = batch, batch.reserved
        keys = by_tenant((batch.tenants[r.tenant].key, r.event_id) for r in asked)
        self._obstacles = set(
            batch.tx.plain.queue(_OBSTACLES, {"keys": keys, "now": batch.now}).rows
        )
        budgeted = [
            (wallet, request.user)
            for request in asked
            if (wallet := batch.lock().get(request.tenant))
            and ("budgeted", wallet.key, "") in self._obstacles
        ]
        self._allowances = allowances.load(batch.tx, budgeted, batch.now)

    def release(self, wallet: LockedWallet, request: Release) -> Released:
        key = wallet.key, request.event_id
        hold = self._reserved.holds.get(key)
        if hold is None or request.attempt not in (None, hold.attempt):
            return Released(False)
        if self._reserved.live(key) and wallet.key in self._allowances:
            self._allowances[wallet.key].count(hold.end_user, -hold.amount)
        return Released(self._reserved.release(wallet, key))

    def hold(self, wallet: LockedWallet, request: HoldRequest) -> Held | Taken | Refused:
        batch, key = self._batch, (wallet.key, request.event_id)
        if ("billed", *key) in self._obstacles:
            return Taken("billed")
        if live := self._reserved.live(key):
            replay = request.attempt is not None and request.attempt == live.attempt
            return _held(wallet, live) if replay else Taken("held")

        book, expires_at = batch.book, batch.now + timedelta(seconds=request.ttl_seconds)
        try:
            card = book.cards[wallet.rate_card]
            amount = charges.worst_case(batch.tx, book, card, request, batch.now, expires_at)
        except Problem as problem:
            return batch.refusals.note(wallet, request.event_id, "hold", Refused.because(problem))
        if refused := self._refusal(wallet, request.user, amount):
            return batch.refusals.note(wallet, request.event_id, "hold", refused)

        hold = HoldRow(
            *key,
            amount,
            batch.now,
            expires_at,
            request.provider,
            request.model,
            request.service_tier or tiers.STANDARD,
            request.max_input_tokens,
            request.max_output_tokens,
            request.user,
            request.attempt,
        )
        self._reserved.place(wallet, hold)
        if wallet.key in self._allowances:
            self._allowances[wallet.key].count(request.user, amount)
        return _held(wallet, hold)

    def _refusal(self, wallet: LockedWallet, user: str | None, amount: int) -> Refused | None:
        available = None if wallet.postpaid else wallet.available
        if wallet.suspended:
            return Refused("suspended", "the tenant is suspended", None, amount, available)
        if ("overdue", wallet.key, "") in self._obstacles:
            detail = "the tenant has an overdue invoice"
            return Refused("suspended", detail, None, amount, available)
        if wallet.key in self._reserved.owing:
            detail = "earlier turns are unpaid; they are collected after a top-up"
            return Refused("unpaid_turns", detail, None, amount, available)
        if available is not None and amount > available:
            return short(self._batch.book.currency, amount, available)
        if wallet.key in self._allowances:
            return self._allowances[wallet.key].refusal(self._batch.book.currency, user, amount)
        return None


def _held(wallet: LockedWallet, hold: HoldRow) -> Held:
    return Held(hold.amount, None if wallet.postpaid else wallet.available, hold.expires_at)
