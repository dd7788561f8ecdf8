"""Shared commits: one thread takes whatever is waiting and commits it together, with no timer."""

import threading
import time
from collections.abc import Callable, Sequence

from engine.billing import Billing, Item
from engine.outcomes import Locked, Outcome, Refused

MAX_WAITING = 20_000
MAX_WAITING_PER_TENANT = 5_000
MAX_GROUP = 1_000
PATIENCE_SECONDS = 4.0

_FULL = Refused("unavailable", "too much is waiting to be committed; sending again is safe")
_TIMED_OUT = Refused("unavailable", "the wallet is busy; sending again is safe")


class Job:
    """One request's items. `outcomes` is whole when the committer reports the job done."""

    __slots__ = ("context", "left", "outcomes", "started")

    def __init__(self, size: int, context: object) -> None:
        self.outcomes: list[Outcome] = [_FULL] * size
        self.left = size
        self.context = context
        self.started = time.monotonic()


_Entry = tuple[Item, Job, int]


class Committer:
    """Items queue by tenant. A tenant whose wallet is locked elsewhere keeps its order and is
    tried again shortly, while the others go on."""

    def __init__(self, billing: Billing, on_done: Callable[[list[Job]], None]) -> None:
        self._billing, self._on_done = billing, on_done
        self._queues: dict[str, list[_Entry]] = {}
        self._retry_at: dict[str, float] = {}
        self.waiting = 0
        self._closing = False
        self._changed = threading.Condition(threading.Lock())
        self._thread = threading.Thread(target=self._run, name="committer", daemon=True)
        self._thread.start()

    def submit(self, items: Sequence[Item], context: object) -> None:
        job = Job(len(items), context)
        with self._changed:
            full = self._closing or self.waiting + len(items) > MAX_WAITING
            # Judged once for each tenant, so that its items are all queued or all refused.
            crowded = {
                item.tenant
                for item in items
                if full or len(self._queues.get(item.tenant, ())) >= MAX_WAITING_PER_TENANT
            }
            for index, item in enumerate(items):
                if item.tenant in crowded:
                    job.left -= 1
                else:
                    self._queues.setdefault(item.tenant, []).append((item, job, index))
            queued = job.left
            self.waiting += queued
            self._changed.notify()
        if not queued:
            self._on_done([job])

    def close(self) -> None:
        """Finish what is waiting, then stop."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join(2 * PATIENCE_SECONDS)

    def _run(self) -> None:
        while group := self._take():
            outcomes = self._billing.apply([entry[0] for entry in group], wait=False)
            now = time.monotonic()
            done: list[Job] = []
            again: dict[str, list[_Entry]] = {}
            for entry, outcome in zip(group, outcomes, strict=True):
                item, job, index = entry
                if not isinstance(outcome, Locked):
                    job.outcomes[index] = outcome
                elif now - job.started < PATIENCE_SECONDS:
                    again.setdefault(item.tenant, []).append(entry)
                    continue
                else:
                    job.outcomes[index] = _TIMED_OUT
                job.left -= 1
                if not job.left:
                    done.append(job)
            with self._changed:
                self.waiting -= len(group) - sum(map(len, again.values()))
                for tenant, entries in again.items():
                    self._queues[tenant] = entries + self._queues.get(tenant, [])
                    # The longer a lock has lasted, the less often it is worth asking for.
                    self._retry_at[tenant] = now + min(
                        0.0005 + (now - entries[0][1].started) / 20, 0.1
                    )
            if done:
                self._on_done(done)

    def _take(self) -> list[_Entry]:
        with self._changed:
            while self._queues or not self._closing:
                now = time.monotonic()
                self._retry_at = {t: at for t, at in self._retry_at.items() if at > now}
                group: list[_Entry] = []
                for tenant in [t for t in self._queues if t not in self._retry_at]:
                    queue, room = self._queues.pop(tenant), MAX_GROUP - len(group)
                    group += queue[:room]
                    if len(queue) > room:
                        # To the back of the line, so that a busy tenant cannot starve the rest.
                        self._queues[tenant] = queue[room:]
                    if len(queue) >= room:
                        break
                if group:
                    return group
                self._changed.wait(min(self._retry_at.values()) - now if self._retry_at else None)
        return []
