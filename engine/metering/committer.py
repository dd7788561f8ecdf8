"""Shared commits: a thread takes whatever is waiting and commits it together, with no timer."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from engine.metering.requests import Item
from engine.outcomes import Locked, Outcome, Refused

MAX_WAITING = 20_000
MAX_WAITING_PER_TENANT = 5_000
MAX_GROUP = 1_000
PATIENCE_SECONDS = 4.0
# A second commit starts beside the first once the two have this many items between them. Python
# then prepares one group while PostgreSQL writes another, and a single turn does not wait for
# someone's batch. Fewer items than this are cheaper in one commit, as are the last few of a batch.
_TWO_COMMITS_FROM = 64

_FULL = Refused("unavailable", "too much is waiting to be committed; sending again is safe")
_TIMED_OUT = Refused("unavailable", "the wallet is busy; sending again is safe")


class Submission:
    """One request's items. `outcomes` is whole when the committer reports the submission done."""

    __slots__ = ("context", "left", "outcomes", "started")

    def __init__(self, size: int, context: object) -> None:
        self.outcomes: list[Outcome] = [_FULL] * size
        self.left = size
        self.context = context
        self.started = time.monotonic()


class Apply(Protocol):
    """`Billing.apply`."""

    def __call__(self, items: Sequence[Item], *, wait: bool) -> list[Outcome | Locked]: ...


_Entry = tuple[Item, Submission, int]


class Committer:
    """Items queue by tenant. A tenant whose wallet is locked elsewhere keeps its order and is
    tried again shortly, while the others go on."""

    def __init__(self, apply: Apply, on_done: Callable[[list[Submission]], None]) -> None:
        self._apply, self._on_done = apply, on_done
        self._queues: dict[str, list[_Entry]] = {}
        self._in_hand: set[str] = set()
        self._retry_at: dict[str, float] = {}
        self._queued = self._committing = 0
        self._closing = False
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        self._threads = [
            threading.Thread(target=self._run, name="committer", daemon=True) for _ in range(2)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, items: Sequence[Item], context: object) -> None:
        submission = Submission(len(items), context)
        with self._lock:
            full = self._closing or self._queued + len(items) > MAX_WAITING
            # Judged once for each tenant, so that its items are all queued or all refused.
            crowded = {
                item.tenant
                for item in items
                if full or len(self._queues.get(item.tenant, ())) >= MAX_WAITING_PER_TENANT
            }
            for index, item in enumerate(items):
                if item.tenant in crowded:
                    submission.left -= 1
                else:
                    self._queues.setdefault(item.tenant, []).append((item, submission, index))
            accepted = submission.left
            self._queued += accepted
            if self._enough(self._queued):
                self._work.notify()
        if not accepted:
            self._on_done([submission])

    def close(self) -> None:
        """Finish what is waiting, then stop."""
        with self._lock:
            self._closing = True
            self._work.notify_all()
        for thread in self._threads:
            thread.join(2 * PATIENCE_SECONDS)

    def _enough(self, items: int) -> bool:
        return items > 0 and (not self._committing or self._committing + items >= _TWO_COMMITS_FROM)

    def _worth_a_commit(self, ready: list[str]) -> bool:
        queues = [self._queues[tenant] for tenant in ready]
        items = sum(map(len, queues))
        if self._committing and items < _TWO_COMMITS_FROM:
            requests = (submission for queue in queues for _, submission, _ in queue)
            if all(len(each.outcomes) >= _TWO_COMMITS_FROM for each in requests):
                return False
        return self._enough(items)

    def _run(self) -> None:
        while group := self._take():
            outcomes = self._apply([entry[0] for entry in group], wait=False)
            with self._lock:
                done = self._settle(group, outcomes)
            if done:
                self._on_done(done)

    def _take(self) -> list[_Entry]:
        with self._lock:
            while self._queues or not self._closing:
                now = time.monotonic()
                self._retry_at = {t: at for t, at in self._retry_at.items() if at > now}
                ready = [
                    t for t in self._queues if t not in self._retry_at and t not in self._in_hand
                ]
                if self._worth_a_commit(ready):
                    group = self._group(ready)
                    if self._enough(self._queued):
                        self._work.notify()
                    return group
                self._work.wait(min(self._retry_at.values()) - now if self._retry_at else None)
            self._work.notify()
        return []

    def _group(self, ready: list[str]) -> list[_Entry]:
        group: list[_Entry] = []
        for tenant in ready:
            queue, room = self._queues.pop(tenant), MAX_GROUP - len(group)
            group += queue[:room]
            self._in_hand.add(tenant)
            if len(queue) > room:
                # To the back of the line, so that a busy tenant cannot starve the rest.
                self._queues[tenant] = queue[room:]
            if len(queue) >= room:
                break
        self._queued -= len(group)
        self._committing += len(group)
        return group

    def _settle(self, group: list[_Entry], outcomes: list[Outcome | Locked]) -> list[Submission]:
        """Record the outcomes, requeue what met a lock, and return the submissions that are now whole."""
        now = time.monotonic()
        self._committing -= len(group)
        done: list[Submission] = []
        again: dict[str, list[_Entry]] = {}
        for entry, outcome in zip(group, outcomes, strict=True):
            item, submission, index = entry
            self._in_hand.discard(item.tenant)
            if not isinstance(outcome, Locked):
                submission.outcomes[index] = outcome
            elif now - submission.started < PATIENCE_SECONDS:
                again.setdefault(item.tenant, []).append(entry)
                continue
            else:
                submission.outcomes[index] = _TIMED_OUT
            submission.left -= 1
            if not submission.left:
                done.append(submission)
        for tenant, entries in again.items():
            self._queues[tenant] = entries + self._queues.get(tenant, [])
            self._queued += len(entries)
            # The longer a lock has lasted, the less often it is worth asking for.
            self._retry_at[tenant] = now + min(0.0005 + (now - entries[0][1].started) / 20, 0.1)
        return done
