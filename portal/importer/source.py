"""Splits a CSV or JSON Lines file into records, as often as asked and in bounded memory."""

import csv
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import msgspec

from engine.core import formulas
from engine.errors import Invalid
from portal.importer.columns import LINE, REASON, Columns, fold
from portal.importer.options import Unclear, quote

MAX_ROW_CHARACTERS = 100_000
MAX_COLUMNS = 1_000
MAX_HEADER_LINE = 50
_SEPARATORS = ",;\t|"
_NAME_ENCODING = "save it as “CSV UTF-8”, or name its encoding, such as --encoding cp1252 or utf-16"
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


class Record(msgspec.Struct, gc=False):
    """A row as the file has it: `cells` under `names`, which stand for `fields`.

    A JSON line that cannot be parsed has a `fault`, and its text as the only cell.
    """

    line: int
    size: int
    names: tuple[str, ...]
    fields: list[str]
    cells: list[Any]
    fault: str | None = None


class _Lines:
    """A file's lines from its start. `size` counts characters until its reader resets it."""

    def __init__(self, file: TextIO) -> None:
        file.seek(0)
        self._file = file
        self.number = self.size = 0

    def __iter__(self) -> Iterator[str]:
        read, start = self._file.readline, 1
        try:
            while line := read(MAX_ROW_CHARACTERS + 1):
                self.number += 1
                if not self.size:
                    start = self.number
                self.size += len(line)
                if self.size > MAX_ROW_CHARACTERS:
                    hint = "; is a quote left open?" if start < self.number else ""
                    raise Invalid(
                        f"line {start}: a row may be at most {MAX_ROW_CHARACTERS:,} characters{hint}"
                    )
                # Files that were joined end to end have a byte-order mark at each seam.
                yield line.lstrip("\ufeff")
        except UnicodeError:
            encoding = self._file.encoding.removesuffix("-sig").upper()
            raise Invalid(f"the file is not {encoding} text: {_NAME_ENCODING}") from None


class JsonLines:
    def __init__(self, file: TextIO, columns: Columns) -> None:
        self._file = file
        self._resolve = lru_cache(maxsize=64)(columns.resolve)

    def __iter__(self) -> Iterator[Record]:
        lines = _Lines(self._file)
        for line in lines:
            size, lines.size = lines.size, 0
            if not (text := line.strip()):
                continue
            try:
                item = _decode_object(text)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                fault = f"the line is not a JSON object: {error}"
                yield Record(lines.number, size, (), [], [text], fault)
                continue
            names = tuple(item)
            try:
                fields = self._resolve(names)
            except Unclear as problem:
                raise Unclear(f"line {lines.number}: {problem.detail}") from None
            yield Record(lines.number, size, names, fields, list(item.values()))


class Table:
    def __init__(self, file: TextIO, columns: Columns, head: list[str]) -> None:
        self._file, self._columns = file, columns
        self.header_line, self.separator, header = _find_header(head, columns)
        while not header[-1]:
            header.pop()
        self._header = header
        self._defused = bool({fold(LINE), fold(REASON)} & set(map(fold, header)))
        if self._defused:
            header = [formulas.restore(name) for name in header]
        self.headings = header
        self._names = tuple(name or f"column {n}" for n, name in enumerate(header, 1))
        try:
            if len(header) > MAX_COLUMNS:
                raise Unclear(f"a file may have at most {MAX_COLUMNS:,} columns")
            # A column with no heading is harmless for as long as it stays empty.
            self._nameless = [
                index
                for index, name in enumerate(self._names)
                if not header[index] and columns.field(name) is None
            ]
            self._fields = columns.resolve(
                [LINE if n in self._nameless else name for n, name in enumerate(self._names)]
            )
            columns.require(self._fields)
        except Unclear as problem:
            raise Unclear(f"line {self.header_line}: {problem.detail}") from None

    def __iter__(self) -> Iterator[Record]:
        lines = _Lines(self._file)
        rest = iter(lines)
        for _ in islice(rest, self.header_line):
            lines.size = 0
        start, width = lines.number + 1, len(self._names)
        try:
            for raw in csv.reader(
                rest, delimiter=self.separator, skipinitialspace=True, strict=True
            ):
                line, start = start, lines.number + 1
                size, lines.size = lines.size, 0
                cells = list(map(str.strip, raw))
                if not any(cells):
                    continue
                if len(cells) != width or self._nameless:
                    cells = self._fit(cells, line)
                if cells == self._header:
                    continue
                if self._defused:
                    cells = [formulas.restore(cell) for cell in cells]
                yield Record(line, size, self._names, self._fields, cells)
        except csv.Error as error:
            raise Invalid(
                f"line {start}: the quotes do not pair up ({error}); put a cell that holds a quote "
                "in quotes, and double each quote inside it"
            ) from None

    def _fit(self, cells: list[str], line: int) -> list[str]:
        width = len(self._names)
        for index in (*self._nameless, *range(width, len(cells))):
            name = f"column {index + 1}"
            if index < len(cells) and cells[index] and self._columns.field(name) != "":
                raise Unclear(
                    f"line {line}: {quote(cells[index])} is in {name}, which has no heading: give "
                    f"it one, quote any cell that holds {quote(self.separator)}, "
                    f"or give --ignore '{name}'"
                )
        return cells[:width] + [""] * (width - len(cells))


def _find_header(head: list[str], columns: Columns) -> tuple[int, str, list[str]]:
    """The line and separator that give known names. Whatever is above them is a title."""
    separators, most = _SEPARATORS, 0
    best: tuple[int, str, list[str]] | None = None
    for number, line in enumerate(head, 1):
        if declared := re.match(r'"?sep=([^\w"\r\n ])', line, re.I):
            separators = declared[1]
            continue
        for separator in separators:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            fields = {columns.field(cell) for cell in cells[:MAX_COLUMNS] if cell} - {None, ""}
            found = number, separator, [cell.strip() for cell in cells]
            if columns.KEY in fields and len(fields) > 1:
                return found
            if len(fields) > most and any(found[2]):
                best, most = found, len(fields)
    if best:
        return best
    if any("\0" in line for line in head):
        raise Invalid(f"the file holds NUL characters, so it is not plain text: {_NAME_ENCODING}")
    raise Invalid(
        f"there is no header in the first {MAX_HEADER_LINE} lines: one line must name the columns, "
        f"such as {columns.EXAMPLE}, with commas, semicolons, tabs or | between them"
    )


Source = Table | JsonLines


def open_file(path: Path, encoding: str) -> TextIO:
    if path.exists() and not path.is_file():
        raise Invalid(
            f"{path} must be a regular file, since it is checked whole and then read again"
        )
    try:
        return path.open(encoding=encoding, newline="")
    except LookupError:
        raise Invalid(
            f"--encoding {encoding} is not a text encoding; try cp1252 or utf-16"
        ) from None


def open_source(file: TextIO, columns: Columns) -> Source:
    """The content decides the format, since files are often misnamed."""
    lines = _Lines(file)
    head: list[str] = []
    for line in islice(lines, MAX_HEADER_LINE):
        lines.size = 0
        head.append(line)
    first = next(filter(None, map(str.strip, head)), "")
    if not first and len(head) < MAX_HEADER_LINE:
        raise Invalid("the file is empty")
    if first == "{" or re.match(r"\[\s*(\{|\]|$)", first):
        raise Invalid(
            "the file is a JSON document, not JSON Lines: put each object on a line of its own, "
            "as jq -c '.[]' does for an array"
        )
    # A stray line above the first object is refused like any other line that is not JSON.
    objects = sum(line.startswith('{"') for line in head)
    if first.startswith("{") or objects * 2 >= sum(1 for line in head if line.strip()) > 0:
        return JsonLines(file, columns)
    return Table(file, columns, head)
