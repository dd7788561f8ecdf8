"""Sends the spool's reports to the server: at once if it answers, otherwise later in batches."""

import logging
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from turnledger_client.errors import Unavailable
from turnledger_client.outcomes import Outcome, Rejected, Released, Spooled, read_outcome
from turnledger_client.spool import Entry, Kind, Spool, SpoolFile
from turnledger_client.transport import Json, Transport, backoff_seconds, encode

log = logging.getLogger("turnledger")

PATHS = {"turn": "/v1/turns", "event": "/v1/events", "release": "/v1/holds/release"}
_MAX_BATCH_ITEMS = 1000
_MAX_BATCH_BYTES = 4 * 1024 * 1024 - len(b'{"items":[]}')
_SCAN_SECONDS = 5

Batch = list[tuple[Entry, bytes]]


def _batches(entries: Iterable[Entry]) -> Iterator[Batch]:
    """Group entries by kind, within the server's limits. Releases have no batch route."""
    filling: dict[Kind, tuple[Batch, int]] = {}
    for entry in entries:
        item = encode(entry.body)
        batch, size = filling.get(entry.kind, ([], 0))
        most = 1 if entry.kind == "release" else _MAX_BATCH_ITEMS
        if batch and (len(batch) == most or size + len(item) > _MAX_BATCH_BYTES):
            yield batch
            batch, size = [], 0
        batch.append((entry, item))
        filling[entry.kind] = batch, size + len(item) + 1
    yield from (batch for batch, _ in filling.values())


def _outcome(kind: Kind, status: int, reply: Json) -> Outcome:
    if kind != "release":
        return read_outcome(status, reply)
    # A release that is refused has no hold to free.
    settled = status == 200 or isinstance(read_outcome(status, reply), Rejected)
    return Released() if settled else Spooled()


class SpoolSender:
    def __init__(self, transport: Transport, spool: Spool) -> None:
        self._transport, self._spool = transport, spool
        self._wake, self._stop = threading.Event(), threading.Event()
        self._flushing = threading.Lock()
        self._retry_after = 0.0

    def start(self) -> None:
        threading.Thread(target=self._run, name="turnledger-spool", daemon=True).start()

    def stop(self) -> None:
        self._stop.set()
        self._wake.set()

    def deliver(self, file: SpoolFile, kind: Kind, body: Json, *, on_disk: bool = True) -> Outcome:
        """One try while the caller waits. The retries happen in the background."""
        post = self._transport.post if on_disk else self._transport.post_with_retries
        outcome: Outcome = Spooled()
        try:
            status, reply = post(PATHS[kind], encode(body))
            outcome = _outcome(kind, status, reply)
            if isinstance(outcome, Spooled):
                log.warning("%r stays in the spool: %s", body["event_id"], reply.get("detail"))
        except Unavailable as error:
            self._retry_after = error.retry_after
            log.warning("%r stays in the spool: %s", body["event_id"], error)
        finally:
            self.close_file(file, kind, body, outcome)
        return outcome

    def close_file(self, file: SpoolFile, kind: Kind, body: Json, outcome: Outcome) -> None:
        """Delete the file if the server has the report, and otherwise leave it for a retry."""
        try:
            if isinstance(outcome, Spooled | Rejected):
                file.keep()
                self._apply_outcome(file.path, kind, body, outcome)
            else:
                file.remove()
        except Exception:
            log.exception("the spool failed while it held %s", body)
        if isinstance(outcome, Spooled):
            self._wake.set()

    def flush(self) -> bool:
        """Send what is pending, once. False if some of it has to wait."""
        with self._flushing:
            complete = True
            try:
                for batch in _batches(self._spool.pending()):
                    complete &= self._send(batch)
            except Unavailable as error:
                self._retry_after = error.retry_after
                log.warning("the spool is not empty yet: %s", error)
                return False
            return complete

    def _send(self, batch: Batch) -> bool:
        kind = batch[0][0].kind
        if len(batch) == 1:
            answers = [self._transport.post(PATHS[kind], batch[0][1])]
        else:
            body = b'{"items":[' + b",".join(item for _, item in batch) + b"]}"
            status, reply = self._transport.post(f"{PATHS[kind]}/batch", body)
            if status in (413, 422):
                # A proxy may allow less than the server does, and one item must not block the rest.
                half = len(batch) // 2
                return self._send(batch[:half]) & self._send(batch[half:])
            if status != 200 or len(reply.get("results", ())) != len(batch):
                raise Unavailable(f"a batch was answered {status}: {reply.get('detail')}")
            answers = [(result["status"], result) for result in reply["results"]]
        outcomes = [_outcome(kind, *answer) for answer in answers]
        for (entry, _), outcome in zip(batch, outcomes, strict=True):
            self._apply_outcome(entry.path, kind, entry.body, outcome)
        return Spooled() not in outcomes

    def _apply_outcome(self, path: Path, kind: Kind, body: Json, outcome: Outcome) -> None:
        if isinstance(outcome, Rejected):
            log.error("%r is rejected and stays in the spool: %s", body.get("event_id"), outcome)
            self._spool.reject(path, kind, body, outcome)
        elif not isinstance(outcome, Spooled):
            path.unlink(missing_ok=True)

    def _run(self) -> None:
        failures, first = 0, True
        while not self._stop.is_set():
            self._wake.clear()
            try:
                if first:
                    first = False
                    self._warn_of_stuck_entries()
                failures = 0 if self.flush() else failures + 1
            except Exception:
                failures += 1
                log.exception("the spool at %s could not be sent", self._spool.folder)
            # Nothing wakes this thread for the files of a process that died, so it also polls.
            if failures or self._wake.wait(_SCAN_SECONDS):
                retry_after, self._retry_after = self._retry_after, 0
                self._stop.wait(backoff_seconds(failures, retry_after))

    def _warn_of_stuck_entries(self) -> None:
        entries = (entry for entry in self._spool.entries() if entry.state != "in_flight")
        if count := sum(entry.other_key or entry.state == "rejected" for entry in entries):
            log.warning(
                "%d reports in %s were rejected or written with another key; "
                "see `turnledger-spool list`",
                count,
                self._spool.folder,
            )
