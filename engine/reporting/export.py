"""CSV of usage and of the ledger, as spreadsheets read it. Prices in it are sale prices.

PostgreSQL writes the lines. Each chunk is a short transaction of its own, so a slow download
holds back no clean-up; the rows are append-only and cut off by number, so the file is consistent.
"""

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from sqlalchemy import Select
from sqlalchemy.dialects.postgresql import psycopg

from engine.core import formulas, ids
from engine.core.database import Tx
from engine.core.models.tenants import Tenant
from engine.core.pacing import giving_way
from engine.core.paging import Window
from engine.core.plain_sql import as_json
from engine.pricing.sale_prices import EXTRA_LINES, EXTRA_RATE, REPORTED, sold
from engine.reporting import ledger, usage
from engine.reporting.filters import Filter
from engine.reporting.ledger import Range
from engine.reporting.model_names import ModelNames
from engine.usage.counts import MAIN

type Reader = Callable[[], AbstractContextManager[Tx]]

CHUNK = 10_000
BOM = "\ufeff"
_DIALECT = psycopg.dialect()  # type: ignore[no-untyped-call]


def _text(sql: str) -> str:
    """A cell of someone's text. An apostrophe keeps a spreadsheet from reading a formula."""
    opening = f"""CASE WHEN {formulas.is_risky_sql(sql)} THEN '"''' ELSE '"' END"""
    return f"""({opening} || replace({sql}, '"', '""') || '"')"""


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
    canonical = "coalesce(%(renamed)s::jsonb ->> u.item, u.item)"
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
        "canonical_model": f"CASE WHEN u.meter_id IS NULL THEN {_text(canonical)} END",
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


def _compiled(query: Select[Any]) -> tuple[str, dict[str, Any]]:
    compiled = query.compile(dialect=_DIALECT)
    return str(compiled), dict(compiled.params or {})


def _chunks(
    reader: Reader,
    cells: dict[str, str],
    rows: Callable[[Window], Select[Any]],
    source: str,
    key: tuple[str, ...],
    cursor_at: Callable[..., str],
    params: dict[str, Any],
) -> Iterator[str]:
    """`rows` selects a window's rows, which take the place of `{}` in `source`. `key` is SQL for
    what `cursor_at` takes of a row."""
    parts = [f"part{n}" for n in range(len(key))]
    of_last_row = ", ".join(f"(array_agg({part}))[count(*)]" for part in parts)
    yield BOM + ",".join(cells) + "\r\n"
    cursor = None
    while True:
        # A window reads one row more than its limit.
        chunk, own = _compiled(rows(Window(CHUNK - 1, cursor)))
        with giving_way(reader()) as tx:
            tx.plain.run("SET LOCAL DateStyle = ISO")
            [(text, count, *last)] = tx.plain.tuples(
                f"""SELECT string_agg(line, E'\\r\\n'), count(*), {of_last_row} FROM (
                        SELECT {_line(cells.values())}, {", ".join(key)}
                        FROM {source.replace("{}", chunk, 1)}) lines (line, {", ".join(parts)})""",
                params | own,
            )
        if count:
            yield text + "\r\n"
        if count < CHUNK:
            return
        cursor = cursor_at(*last)


def _of_usage(
    reader: Reader, tenant: Tenant, wanted: Filter, cells: dict[str, str], join: str, **params: Any
) -> Iterator[str]:
    with reader() as tx:
        last = ledger.last_number(tx, tenant.key)
        wanted = usage.by_shortest_index(tx, tenant, wanted)
    return _chunks(
        reader,
        cells,
        lambda window: usage.in_order(tenant, wanted, window, last),
        f"({{}}) u {join} ORDER BY u.occurred_at DESC, u.id DESC",
        ("u.occurred_at", "u.id"),
        usage.cursor_at,
        params,
    )


def usage_csv(reader: Reader, tenant: Tenant, names: ModelNames, wanted: Filter) -> Iterator[str]:
    """The matching rows, newest first."""
    renamed = {item: name for item, name in names.canonical.items() if name != item}
    cells = _usage_cells(tenant.key)
    return _of_usage(reader, tenant, wanted, cells, _SALE_PRICES, renamed=as_json(renamed))


def entries_of_usage_csv(reader: Reader, tenant: Tenant, wanted: Filter) -> Iterator[str]:
    """The ledger entries of the matching rows."""
    join = f"JOIN ledger_entries e ON e.tenant = {tenant.key:d} AND e.id = u.entry_id"
    return _of_usage(reader, tenant, wanted, _ledger_cells(tenant.key), join)


def ledger_csv(reader: Reader, span: Range) -> Iterator[str]:
    return _chunks(
        reader,
        _ledger_cells(span.tenant_key),
        lambda window: ledger.in_order(span, window),
        "({}) e ORDER BY e.id DESC",
        ("e.id",),
        str,
        {},
    )


class Number(str):
    """A figure that we formatted, which may start with a minus sign."""


def table_csv(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """A small table, under the same rules."""
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow(header)
    for row in rows:
        writer.writerow(formulas.defuse(cell) if type(cell) is str else cell for cell in row)
    return BOM + out.getvalue()
