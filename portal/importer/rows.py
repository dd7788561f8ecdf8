"""Turns records into the bodies that the ingest API takes."""

import re
from collections.abc import Callable, Iterator
from datetime import datetime
from itertools import islice
from typing import Any

import msgspec

from portal.importer.numbers import Numbers
from portal.importer.options import BadRow, Options, Unclear, Unsettled, quote
from portal.importer.source import Record, Source, Table
from portal.importer.times import Times

_TOKENS = ("input", "cache_read", "cache_write", "output")
_TURN_COUNTS = (*_TOKENS, "prompt_tokens", "prompt_bytes", "completion_bytes")
_TURN_ONLY = frozenset((*_TURN_COUNTS, "provider", "model", "service_tier", "usage", "tokens"))
_MANGLED = re.compile(r"[0-9]([.,][0-9]+)?[eE]\+[0-9]+")
_TOTALS = frozenset(("total", "totals", "total:", "subtotal", "grand total", "sum"))
_encode = msgspec.json.Encoder().encode
_decode_raw = msgspec.json.Decoder(msgspec.Raw).decode


class Row(msgspec.Struct, gc=False):
    """A record that is ready to send, or else has a `refusal`."""

    record: Record
    tenant: str = ""
    is_event: bool = False
    body: bytes = b""
    refusal: str | None = None


class Reader:
    def __init__(self, source: Source, options: Options, now: datetime) -> None:
        self._source, self._options = source, options
        self._numbers = Numbers(options.decimal_mark)
        self._times = Times(options.timezone, options.date_order, now)
        self._is_table = isinstance(source, Table)
        self._checked = 0
        self._readers: dict[str, Callable[[Any, str], Any]] = {
            **dict.fromkeys((*_TURN_COUNTS, "units"), self._count),
            **dict.fromkeys(
                ("tenant", "event_id", "user"), cell_id if self._is_table else _json_id
            ),
            "usage": _object,
            "tokens": self._tokens,
            "occurred_at": self._moment,
            "tags": _tags,
        }

    def check(self, advance: Callable[[int], None]) -> int:
        """Read the whole file, raising on whatever is unclear. Returns the number of rows."""
        unsettled = False
        for record in self._source:
            try:
                self._row(record)
            except Unsettled:
                unsettled = True
            self._checked += 1
            if not self._checked % 1000:
                advance(1000)
        self._numbers.settle()
        self._times.settle()
        if unsettled:
            # A date can be held against the clock changes only once its day is known.
            for _ in self.rows():
                advance(0)
        return self._checked

    def rows(self) -> Iterator[Row]:
        # A log may have grown since the check, and nothing unchecked is charged.
        return map(self._row, islice(self._source, self._checked))

    def plain_cells(self, record: Record) -> list[Any]:
        """The cells, with counts and times spelled so that they need no other row to settle them."""
        cells = list(record.cells)
        for index, field in enumerate(record.fields):
            if cells[index] and field in (*_TURN_COUNTS, "units", "occurred_at"):
                try:
                    value = self._readers[field](cells[index], field)
                except BadRow, Unclear:
                    continue
                cells[index] = value.isoformat() if isinstance(value, datetime) else value
        return cells

    def _row(self, record: Record) -> Row:
        if record.fault:
            return Row(record, refusal=record.fault)
        item: dict[str, Any] = {}
        refusal, readers = None, self._readers
        unsettled: Unsettled | None = None
        # Every cell is read even after one fails, since each may be evidence for other rows.
        for field, cell in zip(record.fields, record.cells, strict=True):
            if field and cell != "" and cell is not None:
                try:
                    item[field] = read(cell, field) if (read := readers.get(field)) else cell
                except BadRow as problem:
                    refusal = refusal or problem.detail
                except Unsettled as problem:
                    unsettled = unsettled or Unsettled(f"line {record.line}: {problem.detail}")
                except Unclear as problem:
                    raise Unclear(f"line {record.line}: {problem.detail}") from None
        if unsettled:
            raise unsettled
        if refusal:
            return Row(record, refusal=refusal)
        try:
            is_event = self._complete(item)
            return Row(record, str(item.get("tenant")), is_event, _encode(item))
        except BadRow as problem:
            return Row(record, refusal=problem.detail)
        except UnicodeError, RecursionError:
            return Row(record, refusal="the row is nested too deeply or is not valid Unicode")

    def _complete(self, item: dict[str, Any]) -> bool:
        """Give the item the API's shape. Returns whether it is an event."""
        options = self._options
        if "event_id" not in item:
            raise BadRow("event_id is required, so that the row is charged once only")
        if self._is_table and item["event_id"].lower() in _TOTALS:
            raise BadRow("this is a row of totals, which would charge the other rows again")
        if options.tenant:
            item.setdefault("tenant", options.tenant)

        # In a sheet of both kinds, the other kind's counts are often filled with zeros.
        if "event_type" in item or item.get("units") or (options.meter and not _of_turn(item)):
            if not _TURN_ONLY.isdisjoint(item):
                if mixed := _of_turn(item):
                    raise BadRow(f"the row has both an event's fields and a turn's {mixed[0]}")
                for field in _TURN_ONLY:
                    item.pop(field, None)
            if options.meter:
                item.setdefault("event_type", options.meter)
            return True

        item.pop("units", None)
        if options.provider:
            item.setdefault("provider", options.provider)
        if options.model:
            item.setdefault("model", options.model)
        tokens = {field: count for field in _TOKENS if (count := item.pop(field, 0))}
        if prompt := item.pop("prompt_tokens", 0):
            uncached = prompt - tokens.get("cache_read", 0) - tokens.get("cache_write", 0)
            if uncached < 0:
                raise BadRow("prompt_tokens includes the cached tokens, so it cannot be fewer")
            if tokens.setdefault("input", uncached) != uncached:
                raise BadRow("input is not prompt_tokens less the cached tokens; give only one")
        if tokens and item.setdefault("tokens", tokens) is not tokens:
            raise BadRow("give tokens or the separate counts, not both")
        return False

    def _count(self, cell: Any, field: str) -> int:
        if type(cell) is str:
            return self._numbers.read(cell, field)
        if (type(cell) is int or (type(cell) is float and cell.is_integer())) and cell >= 0:
            return int(cell)
        raise BadRow(f"{field} must be a whole number of 0 or more")

    def _tokens(self, cell: Any, field: str) -> Any:
        if not isinstance(cell, dict):
            return _object(cell, field)
        return {
            kind: self._count(count, f"tokens.{kind}") if kind in _TOKENS else count
            for kind, count in cell.items()
        }

    def _moment(self, cell: Any, field: str) -> datetime:
        if not isinstance(cell, str | int | float):
            raise BadRow(f"{field} must be a date and time, such as 2026-11-30T14:05:00Z")
        return self._times.read(str(cell))


def _of_turn(item: dict[str, Any]) -> list[str]:
    return [field for field, value in item.items() if field in _TURN_ONLY and value]


def cell_id(cell: str, field: str) -> str:
    if "+" in cell and _MANGLED.fullmatch(cell):
        raise Unclear(
            f"{field} {quote(cell)} is a long number that a spreadsheet has rounded: "
            "export the file again from its source, and open that column as text"
        )
    # Exporters write ="007" to keep a spreadsheet from taking an id for a number.
    return cell[2:-1] if cell[0] == "=" and re.fullmatch(r'="[^"]+"', cell) else cell


def _json_id(value: Any, field: str) -> Any:
    return str(value) if type(value) is int else value


def _tags(cell: Any, field: str) -> Any:
    if not isinstance(cell, str):
        return cell
    if cell.startswith(('["', "[]")):
        return _object(cell, field)
    return list(filter(None, map(str.strip, cell.split(";"))))


def _object(cell: Any, field: str) -> Any:
    if not isinstance(cell, str):
        return cell
    try:
        return _decode_raw(cell)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadRow(f"{field} is not valid JSON: {error}") from None
