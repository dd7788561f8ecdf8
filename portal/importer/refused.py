"""The file of refused rows. It has the input's format, so it can be corrected and imported."""

import csv
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

from engine.core.formulas import defuse
from engine.errors import Invalid
from portal.importer.columns import LINE, REASON, fold
from portal.importer.source import Record, Source, Table

_OURS = (fold(LINE), fold(REASON))


class RefusedFile:
    """Created at the first refusal, but known to be writable before anything is charged."""

    def __init__(
        self,
        path: Path | None,
        original: Path,
        source: Source,
        encoding: str,
        cells: Callable[[Record], list[Any]],
    ) -> None:
        self._separator = source.separator if isinstance(source, Table) else None
        self._headings = source.headings if isinstance(source, Table) else []
        suffix = original.suffix or (".csv" if self._separator else ".jsonl")
        self.path = path or original.with_name(f"{original.stem}.refused{suffix}")
        # Spreadsheets need the byte-order mark to see UTF-8; JSON tools refuse it.
        self._encoding = encoding if self._separator else encoding.removesuffix("-sig")
        self._cells = cells
        self._file: TextIO | None = None
        self._kept: list[int] = []
        exists = self.path.exists()
        if exists and self.path.samefile(original):
            raise Invalid(f"{self.path} is the file being imported; give another to --refused")
        folder = self.path.parent
        if not (os.access(self.path if exists else folder, os.W_OK) and folder.is_dir()):
            raise Invalid(f"refused rows cannot be written to {self.path}; give --refused FILE")

    def write(self, record: Record, reason: str) -> None:
        first = self._file is None
        if self._file is None:
            self._file = self.path.open(
                "w", encoding=self._encoding, errors="backslashreplace", newline=""
            )
        if self._separator is None:
            self._file.write(self._json(record, reason) + "\n")
            return
        writer = csv.writer(self._file, delimiter=self._separator, quoting=csv.QUOTE_ALL)
        if first:
            if self._separator not in ",;\t|":
                self._file.write(f"sep={self._separator}\r\n")
            self._kept = [n for n, name in enumerate(record.names) if fold(name) not in _OURS]
            # Ours go last, so that options which name a column by its number still hold.
            names = (self._headings[n] for n in self._kept)
            writer.writerow([*map(defuse, names), LINE, REASON])
        cells = self._cells(record)
        writer.writerow([*(defuse(str(cells[n])) for n in self._kept), record.line, defuse(reason)])

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _json(self, record: Record, reason: str) -> str:
        ours = {LINE: record.line, REASON: reason}
        if record.fault:
            # The broken text stays as it is, to be mended in place.
            return f"{json.dumps(ours)[:-1]}, {record.cells[0].removeprefix('{')}"
        return json.dumps(dict(zip(record.names, self._cells(record), strict=True)) | ours)
