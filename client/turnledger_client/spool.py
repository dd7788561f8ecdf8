"""Reports on disk, one file each, until the server has them.

A file is a series of JSON lines, of which the last whole one counts. Its writer locks it while the
turn is in flight. The kernel drops that lock when the writer dies, so any process can tell what
is ready to send without a lease or a clock.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import secrets
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from turnledger_client.errors import SpoolError
from turnledger_client.outcomes import Rejected
from turnledger_client.transport import Json, encode

Kind = Literal["turn", "event", "release"]
State = Literal["in_flight", "pending", "rejected"]

_UNREADABLE = Rejected(0, "unreadable", "the file holds no whole record")
_EMPTY_GRACE_SECONDS = 3600


def default_root() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state) / "turnledger" / "spool"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@dataclass(frozen=True, slots=True)
class Entry:
    """`other_key` marks one written with another API key, which may be another deployment's."""

    path: Path
    state: State
    kind: Kind
    body: Json
    rejection: Rejected | None
    other_key: bool


class SpoolFile:
    """A file that this process is still writing, and that no other may send."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    def write(self, kind: Kind, body: Json, rejection: Rejected | None = None) -> None:
        record = {"kind": kind, "body": body, "rejection": rejection and asdict(rejection)}
        # The newline comes first, so that a half-written line cannot run into this one.
        line = b"\n" + encode(record)
        if os.write(self._descriptor, line) < len(line):
            raise OSError("the disk is full")

    def keep(self) -> None:
        """Sync and unlock the file, so that any process may send it. Most files never need this."""
        try:
            os.fsync(self._descriptor)
            _sync_folder(self.path.parent)
        finally:
            self._close()

    def remove(self) -> None:
        try:
            self.path.unlink(missing_ok=True)
        finally:
            self._close()

    def _close(self) -> None:
        # A forked child shares the lock, so closing alone might not drop it.
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        os.close(self._descriptor)


class Spool:
    """The folder of reports for one server."""

    def __init__(self, root: Path, url: str, api_key: str) -> None:
        self.folder = root.absolute() / _digest(url)
        self._prefix = f"{_digest(api_key)}-"

    def entries(self) -> list[Entry]:
        """Everything that the server does not have yet, oldest first for each key."""
        return list(self._scan("", (".turn", ".rejected")))

    def retry(self, *, other_keys: bool = False) -> int:
        """Queue rejected entries again; with `other_keys`, also take over those of other keys."""
        count = 0
        for entry in self.entries():
            wanted = other_keys if entry.other_key else entry.state == "rejected"
            if wanted and entry.state != "in_flight" and entry.body:
                name = f"{self._prefix}{entry.path.stem.partition('-')[2]}.turn"
                with contextlib.suppress(FileNotFoundError):
                    entry.path.rename(self.folder / name)
                    count += 1
        return count

    def discard(self, entry: Entry) -> None:
        entry.path.unlink(missing_ok=True)

    def pending(self) -> Iterator[Entry]:
        return (entry for entry in self._scan(self._prefix, (".turn",)) if entry.state == "pending")

    def open(self, kind: Kind, body: Json) -> SpoolFile:
        path = self.folder / f"{self._prefix}{time.time_ns()}-{secrets.token_hex(6)}.turn"
        try:
            try:
                file = SpoolFile(path)
            except FileNotFoundError:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                file = SpoolFile(path)
            try:
                file.write(kind, body)
            except OSError:
                file.remove()
                raise
        except OSError as error:
            raise SpoolError(f"cannot write to {self.folder}; set spool_dir: {error}") from error
        return file

    def reject(self, path: Path, kind: Kind, body: Json, rejection: Rejected) -> None:
        file = self.open(kind, body)
        try:
            file.write(kind, body, rejection)
            # Named after the original, so that two processes that both sent it leave one file.
            file.path.rename(path.with_suffix(".rejected"))
        except OSError:
            file.remove()
            raise
        file.keep()
        path.unlink(missing_ok=True)

    def _scan(self, prefix: str, suffixes: tuple[str, ...]) -> Iterator[Entry]:
        try:
            names = sorted(os.listdir(self.folder))
        except FileNotFoundError, NotADirectoryError:
            return
        for name in names:
            if name.startswith(prefix) and name.endswith(suffixes):
                with contextlib.suppress(FileNotFoundError):
                    if entry := self._read(self.folder / name):
                        yield entry

    def _read(self, path: Path) -> Entry | None:
        state: State = "rejected" if path.suffix == ".rejected" else "pending"
        with path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                state = "in_flight"
            content, status = file.read(), os.fstat(file.fileno())
        if not status.st_nlink:
            return None
        if not content:
            # Its writer may be between creating and locking it.
            if time.time() - status.st_mtime > _EMPTY_GRACE_SECONDS:
                path.unlink()
            return None
        other_key = not path.name.startswith(self._prefix)
        entry = Entry(path, "rejected", "turn", {}, _UNREADABLE, other_key)
        for line in reversed(content.splitlines()):
            with contextlib.suppress(ValueError, KeyError, TypeError):
                record = json.loads(line)
                why = Rejected(**record["rejection"]) if state == "rejected" else None
                kind, body = record["kind"], record["body"]
                return replace(entry, state=state, kind=kind, body=body, rejection=why)
        return None if state == "in_flight" else entry
