"""One import: check the whole file, then send it and account for every row."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from engine.core.periods import utcnow
from engine.errors import Invalid, Problem
from engine.metering.requests import check_age, parse_event, parse_turn
from portal.importer.columns import UsageColumns
from portal.importer.options import Options
from portal.importer.refused import RefusedFile
from portal.importer.rows import Reader, Row
from portal.importer.sender import Sender, Totals
from portal.importer.source import Source, open_file, open_source

# Two windows are in memory at once: one being read while the other is sent.
_WINDOW_ROWS = 5_000
_WINDOW_CHARACTERS = 1_500_000
_EXAMPLES = 5


class Import:
    def __init__(self, source: Source, reader: Reader, refused: RefusedFile) -> None:
        self.source, self.reader, self.refused = source, reader, refused
        self.totals = Totals()
        self.first_refusals: list[tuple[int, str]] = []

    def rehearse(self, advance: Callable[[int], None]) -> None:
        """Apply the server's rules that need no database."""
        for window in self._windows():
            now = utcnow()
            for row in window:
                if row.refusal is None:
                    parse = parse_event if row.is_event else parse_turn
                    try:
                        report = parse(row.body, now)
                        if report.unreadable:
                            raise Invalid(report.unreadable, "usage")
                        check_age(report.occurred_at, now)
                        self.totals.valid += 1
                    except Problem as problem:
                        row.refusal = f"{problem.code}: {problem.detail}"
            self._record(window, advance)

    def send(self, sender: Sender, advance: Callable[[int], None]) -> None:
        def deliver(window: list[Row]) -> None:
            try:
                sender.send(window, self.totals)
            finally:
                self._record(window, advance)

        # One request at a time keeps each tenant's order; the thread only overlaps the reading.
        with closing(sender), ThreadPoolExecutor(1) as thread:
            sending: Future[None] | None = None
            try:
                for window in self._windows():
                    if sending:
                        sending.result()
                    sending = thread.submit(deliver, window)
                if sending:
                    sending.result()
            finally:
                sender.stop()

    def _windows(self) -> Iterator[list[Row]]:
        window: list[Row] = []
        size = 0
        for row in self.reader.rows():
            window.append(row)
            size += row.record.size + len(row.record.cells)
            if len(window) == _WINDOW_ROWS or size > _WINDOW_CHARACTERS:
                yield window
                window, size = [], 0
        yield window

    def _record(self, window: list[Row], advance: Callable[[int], None]) -> None:
        for row in window:
            if row.refusal is not None:
                self.totals.refused += 1
                self.refused.write(row.record, row.refusal)
                if len(self.first_refusals) < _EXAMPLES:
                    self.first_refusals.append((row.record.line, row.refusal))
        advance(len(window))


@contextmanager
def opened(path: Path, options: Options, refused_path: Path | None = None) -> Iterator[Import]:
    with open_file(path, options.encoding) as file:
        source = open_source(file, UsageColumns(options))
        reader = Reader(source, options, utcnow())
        refused = RefusedFile(refused_path, path, source, options.encoding, reader.plain_cells)
        with closing(refused):
            yield Import(source, reader, refused)
