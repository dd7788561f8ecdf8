"""A tenant's usage in total, and broken down by day, model, end user or tag."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from itertools import chain
from operator import attrgetter

from engine.core.database import Tx
from engine.core.models.tenants import Tenant
from engine.money import Nanos
from engine.reporting import ceilings, sums
from engine.reporting.filters import NO_USER, Filter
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
    days: dict[date, Nanos] = defaultdict(int)
    count = 0
    for _, day, events, charge in found:
        days[day] += charge
        count += events
    return Totals(count, sum(days.values()), {day: days[day] for day in days if days[day]})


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
            return _added_up([*chain(*self._sums(None, daily=True).values())])
        return totals(self.tx, self.tenant, self.wanted)

    def ranked(self, limit: int | None = None) -> list[Group]:
        """Days newest first, and other groups by their charge."""
        if self.by == "day":
            return sorted(self._groups(), key=lambda group: group.key, reverse=True)[:limit]
        if self.by == "user" and limit and self.wanted.user is self.wanted.event_id is None:
            named = top_users(self.tx, self.tenant, self.wanted, limit)
            return _largest_first([*named, *self._groups([NO_USER])])[:limit]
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

    def daily(self, keys: Sequence[str]) -> dict[str, dict[date, Nanos]]:
        """Each of these groups' charge on each day."""
        found = self._sums(keys, daily=True)
        return {key: _added_up(found.get(key, [])).days for key in keys}

    def _groups(self, only: Sequence[str] | None = None) -> list[Group]:
        return _groups(self._sums(only, daily=self.by == "day"))

    def _sums(self, only: Sequence[str] | None, *, daily: bool) -> dict[str, list[Sum]]:
        if (few := self._few_by_day) is None:
            return self._read(only, daily=daily)
        return {key: found for key, found in few.items() if only is None or key in only}

    @cached_property
    def _few_by_day(self) -> dict[str, list[Sum]] | None:
        """Where the groups are few, one reading serves both their ranking and their chart."""
        if self.by == "tag":
            tags = sums.names(self.tx, self.tenant, self.wanted, self.by, limit=_FEW + 1)
            return self._read(tags, daily=True) if len(tags) <= _FEW else None
        return self._read(None, daily=True) if self.by == "model" else None

    def _read(self, only: Sequence[str] | None, *, daily: bool) -> dict[str, list[Sum]]:
        found = sums.sums(self.tx, self.tenant, self.wanted, self.by, only, daily=daily)
        if self.by == "day":
            return _by_key(found, lambda each: each.day.isoformat())
        if self.by == "model":
            return _by_key(found, lambda each: self.names[each.key])
        return _by_key(found)


def top_users(tx: Tx, tenant: Tenant, wanted: Filter, limit: int) -> list[Group]:
    """End users are summed in order of their ceilings, until no other could reach the list. It
    leaves out the usage that names none."""
    top: list[Group] = []
    summed: set[str] = set()
    size, depth = 2 * limit, 8 * limit
    known, others = ceilings.of_users(tx, tenant, wanted, depth)
    while True:
        to_beat = top[-1].charge if len(top) == limit else 1
        could = (user for user, most in known.most_common() if most >= max(to_beat, others))
        if batch := [user for user in could if user not in summed][:size]:
            found = _groups(_by_key(sums.sums(tx, tenant, wanted, "user", batch)))
            top = _largest_first(top + found)[:limit]
            summed.update(batch)
            size *= 3
        elif others >= to_beat:
            known, others = ceilings.of_users(tx, tenant, wanted, depth := 4 * depth)
        else:
            return top


def _by_key(
    found: Iterable[Sum], key_of: Callable[[Sum], str] = attrgetter("key")
) -> dict[str, list[Sum]]:
    keyed = defaultdict(list)
    for each in found:
        keyed[key_of(each)].append(each)
    return keyed


def _groups(keyed: dict[str, list[Sum]]) -> list[Group]:
    """Those with any usage, in order of their keys."""
    groups = []
    for key in sorted(keyed):
        _, _, events, charges = zip(*keyed[key], strict=True)
        if count := sum(events):
            groups.append(Group(key, count, sum(charges)))
    return groups


def _largest_first(groups: Iterable[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: (-group.charge, group.key))
