"""A tenant's usage in total, and broken down by day, model, end user or tag."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property

from engine.core.database import Tx
from engine.core.models.tenants import Tenant
from engine.money import Nanos
from engine.reporting import ceilings, sums
from engine.reporting.filters import Filter
from engine.reporting.model_names import ModelNames
from engine.reporting.sums import By, Sum

_FEW = 10


@dataclass(frozen=True, slots=True)
class Group:
    """`key` is a day in ISO form, a model or meter, an end user or `NO_USER`, or a tag."""

    key: str
    count: int
    charge: Nanos


@dataclass(frozen=True, slots=True)
class Totals:
    """`days` has the charge of each day with usage."""

    count: int
    charge: Nanos
    days: dict[date, Nanos] = field(default_factory=dict)


def totals(tx: Tx, tenant: Tenant, wanted: Filter) -> Totals:
    if wanted.claim is not None:
        return Totals(wanted.claim.count, wanted.claim.amount)
    return _added_up(sums.sums(tx, tenant, wanted, "day", daily=True))


def _added_up(found: list[Sum]) -> Totals:
    days: Counter[date] = Counter()
    for each in found:
        days[each.day] += each.charge
    return Totals(sum(each.events for each in found), days.total(), dict(+days))


@dataclass(frozen=True)
class Breakdown:
    """The usage that matches a filter, in groups."""

    tx: Tx
    tenant: Tenant
    names: ModelNames
    wanted: Filter
    by: By

    def totals(self) -> Totals:
        if self.by == "model" and self.wanted.claim is None:
            return _added_up(self._sums(None, daily=True))
        return totals(self.tx, self.tenant, self.wanted)

    def ranked(self, limit: int | None = None) -> list[Group]:
        """Days newest first, and other groups by their charge."""
        if self.by == "day":
            return sorted(self._groups(), key=lambda group: group.key, reverse=True)[:limit]
        if self.by == "user" and limit and self.wanted.user is self.wanted.event_id is None:
            return top_users(self.tx, self.tenant, self.wanted, limit)
        return _largest_first(self._groups())[:limit]

    def listed(self, after: str | None, limit: int) -> list[Group]:
        """Days newest first, and other groups by name, from the key after `after`."""
        if self.by == "day":
            return [group for group in self.ranked() if after is None or group.key < after][:limit]
        if self.by == "model":
            return [group for group in self._groups() if after is None or group.key > after][:limit]
        # Names are summed a page at a time, so a page costs the same among any number of them.
        found: list[Group] = []
        while len(found) < limit:
            names = sums.names(self.tx, self.tenant, self.wanted, self.by, after, limit)
            found += self._groups(names) if names else []
            if len(names) < limit:
                break
            after = names[-1]
        return found[:limit]

    def daily(self, keys: Sequence[str]) -> dict[str, Counter[date]]:
        """Each of these groups' charge on each day."""
        series: dict[str, Counter[date]] = {key: Counter() for key in keys}
        for each in self._sums(keys, daily=True):
            if (key := self._key(each)) in series:
                series[key][each.day] += each.charge
        return series

    def _key(self, each: Sum) -> str:
        if self.by == "day":
            return each.day.isoformat()
        return self.names[each.key] if self.by == "model" else each.key

    def _groups(self, only: Sequence[str] | None = None) -> list[Group]:
        return _grouped(self._sums(only, daily=self.by == "day"), self._key)

    def _sums(self, only: Sequence[str] | None, *, daily: bool) -> list[Sum]:
        if self._few_by_day is not None:
            return [each for each in self._few_by_day if only is None or self._key(each) in only]
        return sums.sums(self.tx, self.tenant, self.wanted, self.by, only, daily=daily)

    @cached_property
    def _few_by_day(self) -> list[Sum] | None:
        """Where the groups are few, one reading serves both their ranking and their chart."""
        asked = self.tx, self.tenant, self.wanted, self.by
        if self.by == "tag" and len(tags := sums.names(*asked, limit=_FEW + 1)) <= _FEW:
            return sums.sums(*asked, tags, daily=True)
        return sums.sums(*asked, daily=True) if self.by == "model" else None


def top_users(tx: Tx, tenant: Tenant, wanted: Filter, limit: int) -> list[Group]:
    """Users are summed in order of their ceilings, until no other could reach the list."""
    top: list[Group] = []
    summed: set[str] = set()
    size, depth = 2 * limit, 8 * limit
    known, others = ceilings.of_users(tx, tenant, wanted, depth)
    while True:
        to_beat = top[-1].charge if len(top) == limit else 1
        could = (user for user, most in known.most_common() if most >= max(to_beat, others))
        if batch := [user for user in could if user not in summed][:size]:
            found = _grouped(sums.sums(tx, tenant, wanted, "user", batch), lambda each: each.key)
            top = _largest_first(top + found)[:limit]
            summed.update(batch)
            size *= 3
        elif others >= to_beat:
            known, others = ceilings.of_users(tx, tenant, wanted, depth := 4 * depth)
        else:
            return top


def _grouped(found: Iterable[Sum], key_of: Callable[[Sum], str]) -> list[Group]:
    """In order of their keys."""
    counts: Counter[str] = Counter()
    charges: Counter[str] = Counter()
    for each in found:
        counts[key := key_of(each)] += each.events
        charges[key] += each.charge
    return [Group(key, counts[key], charges[key]) for key in sorted(+counts)]


def _largest_first(groups: Iterable[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: (-group.charge, group.key))
