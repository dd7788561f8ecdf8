"""One name for each model, however its turns spelt it.

A row keeps the name that was sent. Reports join `gpt-4o`, `GPT-4o`, `gpt-4o-2024-08-06` and a
deployment that is priced as `gpt-4o` when they are read, so old rows are joined like new ones.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime, time

from sqlalchemy import ARRAY, Text, literal, select

from engine.core.database import Tx
from engine.core.models.prices import Price
from engine.core.models.tenants import Tenant
from engine.core.periods import DAY, utcnow
from engine.errors import Invalid
from engine.pricing.book import Edition
from engine.pricing.names import undated
from engine.reporting.filters import Filter


@dataclass(frozen=True, slots=True)
class ModelNames:
    """`canonical` has each model and meter that a tenant has used, by how its rows spell it, and
    `providers` the latest provider of each model."""

    book: Edition
    canonical: dict[str, str]
    providers: dict[str, str]

    def __getitem__(self, item: str) -> str:
        return self.canonical.get(item, item)

    @property
    def distinct(self) -> list[str]:
        return sorted(set(self.canonical.values()))

    def narrow(self, tx: Tx, wanted: Filter, model: str | None, meter: str | None) -> Filter:
        """The filter, for only this meter, or only this model in all its spellings."""
        if model is not None and meter is not None:
            raise Invalid("filter by a model or by a meter, not both", "meter")
        if meter is not None:
            return replace(wanted, items=(meter.strip().lower(),), metered=True)
        if model is None:
            return wanted
        name = self._meant_by(tx, model.strip().lower())
        items = tuple(item for item, canonical in self.canonical.items() if canonical == name)
        return replace(wanted, items=items or (name,))

    def _meant_by(self, tx: Tx, asked: str) -> str:
        known = set(self.canonical.values())
        if asked in known:
            return asked
        meant = [name for item, name in self.canonical.items() if item.lower() == asked]
        meant += [
            self.book.canonical(tx, each, asked, utcnow())[1]
            for each in sorted(set(self.providers.values()))
        ]
        return next((name for name in meant if name in known), asked)


_ROWS = "FROM usage_events WHERE tenant = %(tenant)s::int AND item"
# It steps through the index from one item to the next, so a long history costs no more.
_ITEMS = f"""
    WITH RECURSIVE used (name) AS (
        SELECT ''::text COLLATE "C" UNION ALL
        SELECT (SELECT item {_ROWS} > name ORDER BY item LIMIT 1) FROM used WHERE name IS NOT NULL)
    SELECT name, earliest.day, latest.day, latest.provider FROM used,
        LATERAL (SELECT day {_ROWS} = name ORDER BY occurred_at LIMIT 1) earliest,
        LATERAL (SELECT day, provider {_ROWS} = name ORDER BY occurred_at DESC LIMIT 1) latest"""


def of_tenant(tx: Tx, book: Edition, tenant: Tenant) -> ModelNames:
    used = tx.plain.tuples(_ITEMS, {"tenant": tenant.key}, hot=True)
    canonical, now = {}, utcnow()
    for item, first, last, provider in used:
        ends = (min(datetime.combine(day + DAY, time(), UTC), now) for day in (first, last))
        meant = {book.canonical(tx, provider, item, at)[1] for at in ends} if provider else {item}
        # A deployment that has stood for two models is reported under its own name.
        canonical[item] = meant.pop() if len(meant) == 1 else item.lower()
    return ModelNames(book, canonical, {row[0]: row[3] for row in used if row[3]})


def used(tx: Tx, book: Edition, tenant: Tenant) -> list[tuple[str, str]]:
    """A provider and a name for each model that the tenant has used, in order of name."""
    names, found = of_tenant(tx, book, tenant), {}
    for item, provider in sorted(names.providers.items(), reverse=True):
        found[book.canonical(tx, provider, item, utcnow())] = provider, item
    return sorted(found.values(), key=lambda name: name[::-1])


def across_tenants(tx: Tx, book: Edition, items: Iterable[str]) -> dict[str, str]:
    """The same for the operator's figures, which know no provider. Each name is looked up under
    the providers that have a price for it: the operator's own prices first, then the plainest."""
    spellings = {item: set(undated("aws", item.lower())) for item in items}
    wanted = literal([name for names in spellings.values() for name in names], ARRAY(Text))
    priced = select(Price.provider, Price.names, Price.source).where(Price.names.op("&&")(wanted))
    prices, now = tx.execute(priced).all(), utcnow()
    canonical = {}
    for item, names in spellings.items():
        meant = [
            (source != "operator", book.canonical(tx, provider, item, now)[1])
            for provider, listed, source in prices
            if names.intersection(listed)
        ]
        best = min(meant, key=lambda each: (each[0], len(each[1]), each[1]), default=None)
        canonical[item] = best[1] if best else item.lower()
    return canonical
