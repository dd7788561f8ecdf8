"""One call to a provider, from its hold to its report."""

import asyncio
import contextlib
import functools
import logging
import secrets
import threading
from collections.abc import Callable, Iterable
from datetime import datetime
from decimal import Decimal
from types import TracebackType
from typing import Self

from turnledger_client import errors
from turnledger_client.failures import cost_nothing
from turnledger_client.names import checked_tags
from turnledger_client.outcomes import Outcome, Spooled
from turnledger_client.report import Report, checked_tools
from turnledger_client.runtime import Runtime
from turnledger_client.spool import Kind, SpoolFile
from turnledger_client.transport import Json, encode, without_none

log = logging.getLogger("turnledger")


def warn_of_estimate(event_id: str, reported: object) -> None:
    cause = "no usage was reported"
    if reported is not None:
        cause = f"the {type(reported).__name__} that was reported holds no usage"
    log.warning("%r is billed as an estimate, since %s", event_id, cause)


class Turn:
    """Use it with `with` or `async with`. Entering places the hold; leaving reports the turn.

    While it is open, the spool holds what to bill if this process dies.
    """

    def __init__(
        self, runtime: Runtime, hold: Json, tags: Iterable[str], prompt_bytes: int | None
    ) -> None:
        if prompt_bytes is not None and (type(prompt_bytes) is not int or prompt_bytes < 0):
            raise ValueError("prompt_bytes must be a whole number, zero or more")
        self.event_id: str = hold["event_id"]
        self.held: Decimal | None = None
        self.outcome: Outcome | None = None
        self.runtime = runtime
        self.so_far = Report(hold["provider"], hold["model"], hold.get("service_tier"))
        self.so_far.prompt_bytes = prompt_bytes
        self._hold: Json = hold | {"attempt": secrets.token_hex(12)}
        self._tags = checked_tags(tags)
        self._last_reported: object = None
        self._released, self._saved_bytes = False, 0
        self._file: SpoolFile | None = None
        self._lock = threading.RLock()

    def report(self, response: object) -> None:
        """Note a response, a stream event or a usage object. Later counts replace earlier ones."""
        self._check_open()
        self._last_reported = response
        if self.so_far.observe(response):
            self.save()

    def report_tokens(
        self, *, input: int = 0, cache_read: int = 0, cache_write: int = 0, output: int = 0
    ) -> None:
        """Note disjoint counts, for a provider whose usage object the server cannot read."""
        self._check_open()
        self.so_far.tokens = without_none(
            input=input, cache_read=cache_read, cache_write=cache_write, output=output
        )
        self.save()

    def report_tools(self, **calls: int) -> None:
        """Note billable tool calls that the response does not show, such as `web_search=3`."""
        self._check_open()
        self.so_far.tools |= checked_tools(calls)
        self.save()

    def add_output(self, text: str) -> None:
        """Count the size of streamed text, for the estimate if usage never comes."""
        self.add_output_bytes(len(text.encode(errors="replace")))

    def add_output_bytes(self, size: int) -> None:
        self.so_far.completion_bytes += size
        # Saving only when the text has grown by a quarter keeps the file short.
        if self.so_far.completion_bytes > self._saved_bytes * 1.25:
            self.save()

    def release(self) -> None:
        """Say that the provider did no work. Leaving the block then charges nothing."""
        self._released = True
        self.save()

    @property
    def answered(self) -> bool:
        return self.so_far.measured or self.so_far.completion_bytes > 0

    @property
    def is_released(self) -> bool:
        return self._released and not self.so_far.measured

    def __enter__(self) -> Self:
        if self.held is not None:
            raise RuntimeError("a turn is entered once; make another with the same event id")
        self._place_hold()
        try:
            self._file = self.runtime.spool.open(*self._request())
        except errors.SpoolError:
            with contextlib.suppress(errors.Unavailable):
                self.runtime.transport.post("/v1/holds/release", encode(self._release_body()))
            raise
        return self

    async def __aenter__(self) -> Self:
        entering = self.runtime.threads.submit(self.__enter__)
        try:
            return await asyncio.wrap_future(entering)
        except asyncio.CancelledError:
            # The thread may still place the hold, for a call that will never be made.
            self._released = True
            entering.add_done_callback(lambda _: self.finish_later())
            raise

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.note_error(error)
        self.finish()

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.note_error(error)
        await self.afinish()

    def note_error(self, error: BaseException | None) -> None:
        """Release the hold if the error shows that the provider did no work."""
        if error is not None and not self.answered and cost_nothing(error):
            self._released = True

    def resume(self) -> None:
        """Take back a release, because the call is being tried again."""
        if self._released:
            self._released = False
            self.save()

    def tag(self, name: str) -> None:
        with contextlib.suppress(ValueError):
            self._tags = checked_tags([*self._tags, name])

    def save(self) -> None:
        """Write to the spool what should be billed if the process died now."""
        with self._lock:
            if self._file is not None:
                self._saved_bytes = self.so_far.completion_bytes
                self._write(self._file, *self._request())

    def finish(self) -> None:
        if send := self._close():
            send()

    async def afinish(self) -> None:
        if send := self._close():
            await self.runtime.offload(send)

    def finish_later(self) -> None:
        """Finish without waiting for the server."""
        if send := self._close(later=True):
            send()

    def _place_hold(self) -> None:
        try:
            status, reply = self.runtime.transport.post_with_retries(
                "/v1/holds", encode(self._hold)
            )
        except BaseException as error:
            if not isinstance(error, errors.Unavailable) or error.maybe_received:
                # The hold may exist, and would block both the money and the event id.
                with contextlib.suppress(errors.SpoolError, OSError):
                    release = self._release_body()
                    file = self.runtime.spool.open("release", release)
                    self.runtime.sender.close_file(file, "release", release, Spooled())
            raise
        if status == 200 and "state" in reply:
            taken = errors.AlreadyBilled if reply["state"] == "billed" else errors.AlreadyHeld
            raise taken(f"the event id {self.event_id!r} is already {reply['state']}")
        if status != 201 or "held" not in reply:
            raise errors.from_problem(status, reply)
        self.held = Decimal(reply["held"])
        expiry = datetime.fromisoformat(reply["expires_at"]).timestamp()
        self.runtime.set_clock(expiry - self._hold["ttl_seconds"])

    def _check_open(self) -> None:
        if self._file is None:
            raise RuntimeError("report a turn inside its `with` block")

    def _close(self, *, later: bool = False) -> Callable[[], None] | None:
        """Write the final report to disk. Only the first caller gets a function that sends it."""
        with self._lock:
            file, self._file = self._file, None
            if file is None:
                return None
            kind, body = self._request()
            on_disk = self._write(file, kind, body)
        self.outcome = Spooled()
        if kind == "turn" and not self.so_far.measured:
            warn_of_estimate(self.event_id, self._last_reported)
        if later and on_disk:
            return functools.partial(self.runtime.sender.close_file, file, kind, body, self.outcome)

        def send() -> None:
            self.outcome = self.runtime.sender.deliver(file, kind, body, on_disk=on_disk)

        return send

    def _write(self, file: SpoolFile, kind: Kind, body: Json) -> bool:
        try:
            file.write(kind, body)
        except OSError as error:
            log.error("the spool could not take %s: %s", body, error)
            return False
        return True

    def _release_body(self) -> Json:
        return {name: self._hold[name] for name in ("tenant", "event_id", "attempt")}

    def _request(self) -> tuple[Kind, Json]:
        if self.is_released:
            return "release", self._release_body()
        return "turn", self.so_far.fields() | without_none(
            tenant=self._hold["tenant"],
            event_id=self.event_id,
            occurred_at=self.runtime.now(),
            user=self._hold.get("user"),
            tags=self._tags or None,
        )
