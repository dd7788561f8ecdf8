"""CSV of usage and of the ledger, as spreadsheets read it. Prices in it are sale prices.

PostgreSQL writes the lines. Each chunk is a short transaction of its own, so a slow download
holds back no clean-up; the rows are append-only and cut off by number, so the file is consistent.
"""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from engine.core import ids
from engine.core.database import Tx
from engine.core.models.tenants import Tenant
from engine.core.pacing import giving_way
from engine.pricing.sale_prices import EXTRA_LINES, EXTRA_RATE, REPORTED, sold
from engine.reporting.ledger import Range
from engine.reporting.usage import Filter
from engine.usage.counts import MAIN

Reader: TypeAlias = Callable[[], AbstractContextManager[Tx]]

CHUNK = 10_000
BOM = "\ufeff"
_FORMULA_SIGNS = "-=+@＝＋－＠"


def _text(sql: str) -> str:
    """A cell of someone's text. An apostrophe keeps a spreadsheet from reading a formula."""
    guard = (
        f"CASE WHEN strpos('{_FORMULA_SIGNS}', left(ltrim({sql}), 1)) > 0 THEN '\"''' ELSE '\"' END"
    )
    return f"({guard} || replace({sql}, '\"', '\"\"') || '\"')"


def _amount(sql: str) -> str:
    return f"trim_scale({sql} * 0.000000001)"


def _time(sql: str) -> str:
    return f"replace(({sql} AT TIME ZONE 'UTC')::text, ' ', 'T') || 'Z'"


def _id(prefix: str, tenant: int, sql: str) -> str:
    return f"'{prefix}_{tenant:08x}' || to_hex({sql})"


def _line(cells: Iterable[str]) -> str:
    return "concat(" + ", ',', ".join(cells) + ")"


def _usage_cells(tenant: int) -> dict[str, str]:
    extra_price = sold(EXTRA_RATE, "xr")
    extras = f"""CASE WHEN u.extras IS NOT NULL THEN (
        SELECT {{}} FROM {EXTRA_LINES}) END"""
    detail = (
        f"string_agg(concat(x.kind, ' ' || x.model, ': ', x.count, ' at ', {extra_price}), '; ')"
    )
    other = extras.format(f"sum(x.count * {extra_price}) * 0.000001")
    return {
        "id": _id(ids.USAGE, tenant, "u.id"),
        "event_id": _text("u.event_id"),
        "occurred_at": _time("u.occurred_at"),
        "recorded_at": _time("u.recorded_at"),
        "day": "u.day",
        "provider": _text("u.provider"),
        "model": f"CASE WHEN u.meter_id IS NULL THEN {_text('u.item')} END",
        "meter": f"CASE WHEN u.meter_id IS NOT NULL THEN {_text('u.item')} END",
        "user": _text("u.end_user"),
        "tags": _text("array_to_string(u.tags, '; ')"),
        **{f"{kind}_tokens": f"u.{kind}" for kind in MAIN},
        **{f"{kind}_price_per_million": f"p.{kind}" for kind in MAIN},
        "units": "u.units",
        "unit_price": "u.unit_price",
        "other_charges": f"trim_scale(coalesce({REPORTED}, {other}))",
        "other_detail": extras.format(_text(detail)),
        "minimum_charge": _amount("u.minimum"),
        "hold": _amount("u.cap"),
        "charge": _amount("u.charge"),
        "estimated": "u.estimated::text",
        "late": "u.late::text",
        "ledger_entry_id": _id(ids.ENTRY, tenant, "u.entry_id"),
    }


_SALE_PRICES = f"""
    LEFT JOIN LATERAL (
        SELECT {", ".join(sold(f"r.{k}", "r") + f"::text AS {k}" for k in MAIN)}
        FROM price_rates r WHERE r.id = u.rate_id OFFSET 0) p ON true"""


def _ledger_cells(tenant: int) -> dict[str, str]:
    return {
        "id": _id(ids.ENTRY, tenant, "e.id"),
        "seq": "e.seq",
        "posted_at": _time("e.posted_at"),
        "kind": "e.kind",
        "amount": _amount("e.amount"),
        "balance_after": _amount("e.balance_after"),
        "usage_id": _id(ids.USAGE, tenant, "e.usage_id"),
        "topup_id": "e.topup_id",
    }


def _chunks(
    reader: Reader, cells: dict[str, str], sql: Callable[[bool], str], params: dict[str, Any]
) -> Iterator[str]:
    """`sql(resumed)` selects a chunk's lines with the two parts of their key."""
    yield BOM + ",".join(cells) + "\r\n"
    resumed = False
    while True:
        with giving_way(reader()) as tx:
            tx.plain.run("SET LOCAL DateStyle = ISO")
            text, count, last = tx.plain.tuples(
                f"""SELECT string_agg(line, E'\\r\\n'), count(*), min(ARRAY[at, id])
                    FROM ({sql(resumed)}) chunk (line, at, id)""",
                params,
            )[0]
        if count:
            yield text + "\r\n"
        if count < CHUNK:
            return
        params, resumed = params | {"at": last[0], "id": last[1]}, True


def usage_csv(
    reader: Reader, tenant: Tenant, wanted: Filter, *, as_ledger: bool = False
) -> Iterator[str]:
    """The matching rows, newest first; with `as_ledger`, their ledger entries."""
    with reader() as tx:
        last = tx.plain.value("SELECT last_id FROM wallets WHERE tenant = %s", [tenant.key])
    cells = _ledger_cells(tenant.key) if as_ledger else _usage_cells(tenant.key)
    entries = "JOIN ledger_entries e ON e.tenant = %(tenant)s AND e.id = u.entry_id"
    source, lead = wanted.source()
    at = "'epoch'::timestamptz + %(at)s * interval '1 microsecond'"

    def sql(resumed: bool) -> str:
        rest = (
            f"AND {lead}.occurred_at <= {at} AND ({lead}.occurred_at, {lead}.id) < ({at}, %(id)s)"
        )
        return f"""
            SELECT {_line(cells.values())},
                   (extract(epoch FROM u.occurred_at) * 1000000)::bigint, u.id
            FROM (SELECT u.* FROM {source} AND u.id + 0 <= %(last)s {rest if resumed else ""}
                  ORDER BY {lead}.occurred_at DESC, {lead}.id DESC LIMIT {CHUNK}) u
            {entries if as_ledger else _SALE_PRICES}
            ORDER BY u.occurred_at DESC, u.id DESC"""

    return _chunks(reader, cells, sql, wanted.params(tenant) | {"last": last})


def ledger_csv(reader: Reader, span: Range) -> Iterator[str]:
    cells = _ledger_cells(span.tenant)

    def sql(resumed: bool) -> str:
        return f"""SELECT {_line(cells.values())}, 0::bigint, id FROM ledger_entries e
                   WHERE {span.where()} {"AND id < %(id)s" if resumed else ""}
                   ORDER BY id DESC LIMIT {CHUNK}"""

    return _chunks(reader, cells, sql, span.params())


class Number(str):
    """A figure that we formatted, which may start with a minus sign."""


def table_csv(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """A small table, under the same rules."""
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow(header)
    for row in rows:
        writer.writerow(
            f"'{c}" if type(c) is str and re.match(f" *[{_FORMULA_SIGNS}]", c) else c for c in row
        )
    return BOM + out.getvalue()
