"""Pricing a turn, through the API or straight from the book."""

from datetime import UTC, datetime

from engine.metering import charges
from engine.metering.requests import Report
from engine.reporting import explanation, usage
from tests.harness import unique, usd

MONDAY = datetime(2026, 12, 7, tzinfo=UTC)


def report(site, tenant, provider, model, **fields):
    names = {"tenant": tenant.id, "event_id": unique("turn"), "provider": provider, "model": model}
    return site.api.post("/v1/turns", names | fields)


def priced(book, provider, model, counts, at, tier=None):
    sent = Report("t", "e", model, at, None, None, None, provider, counts, tier)
    return charges.price(*book, book[1].cards["default"], sent, None, at)


def lines_of(site, tenant, receipt):
    with site.staff() as tx:
        row = usage.get(tx, tenant.key, receipt["usage_id"])
        lines = explanation.explain(tx, row).lines
    assert sum(line.amount for line in lines) == row.charge == usd(receipt["charge"])
    return {line.label: line.amount for line in lines}
