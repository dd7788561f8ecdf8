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

from turnledger_client import errors, usage
from turnledger_client.failures import cost_nothing
from turnledger_client.outcomes import Outcome, Spooled
from turnledger_client.runtime import Runtime
from turnledger_client.spool import Kind, Slot
from turnledger_client.transport import Json, encode

log = logging.getLogger("turnledger")

Delivery = Callable[[], None]


def present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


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
        self.usage: Json | None = None
        self.completion_bytes = 0
        self._runtime = runtime
        self._hold: Json = hold | {"attempt": secrets.token_hex(12)}
        self._tags, self._prompt_bytes = usage.checked_tags(tags), prompt_bytes
        self._model: str = hold["model"]
        self._tier: str | None = hold.get("service_tier")
        self._tokens: Json | None = None
        self._released, self._saved_bytes = False, 0
        self._slot: Slot | None = None
        self._lock = threading.RLock()

    def report(self, response: object) -> None:
        """Note a response, a stream event or a usage object. Later counts replace earlier ones."""
        self._check_open()
        if self.observe(response):
            self.save()

    def report_tokens(
        self, *, input: int = 0, cache_read: int = 0, cache_write: int = 0, output: int = 0
    ) -> None:
        """Note disjoint counts, for a provider whose usage object the server cannot read."""
        self._check_open()
        self._tokens = present(
            input=input, cache_read=cache_read, cache_write=cache_write, output=output
        )
        self.save()

    def add_output(self, text: str) -> None:
        """Count the size of streamed text, for the estimate if usage never comes."""
        self.completion_bytes += len(text.encode(errors="replace"))
        # Saving at each quarter's growth keeps the file short.
        if self.completion_bytes > self._saved_bytes * 1.25:
            self.save()

    def release(self) -> None:
        """Say that the provider did no work. Leaving the block then charges nothing."""
        self._released = True
        self.save()

    @property
    def answered(self) -> bool:
        return bool(self.usage or self._tokens or self.completion_bytes)

    def __enter__(self) -> Self:
        if self.held is not None:
            raise RuntimeError("a turn is entered once; make another with the same event id")
        try:
            status, reply = self._runtime.transport.post_patiently("/v1/holds", encode(self._hold))
        except BaseException as error:
            if not isinstance(error, errors.Unavailable) or error.maybe_received:
                # The hold may exist, and would block both the money and the event id.
                with contextlib.suppress(errors.SpoolError, OSError):
                    slot = self._runtime.spool.open("release", self._release())
                    self._runtime.courier.put_away(slot, "release", self._release(), Spooled())
            raise
        if status == 200 and "state" in reply:
            taken = errors.AlreadyBilled if reply["state"] == "billed" else errors.AlreadyHeld
            raise taken(f"the event id {self.event_id!r} is already {reply['state']}")
        if status != 201 or "held" not in reply:
            raise errors.from_problem(status, reply)
        self.held = Decimal(reply["held"])
        expiry = datetime.fromisoformat(reply["expires_at"]).timestamp()
        self._runtime.set_clock(expiry - self._hold["ttl_seconds"])
        try:
            self._slot = self._runtime.spool.open(*self._record())
        except errors.SpoolError:
            with contextlib.suppress(errors.Unavailable):
                self._runtime.transport.post("/v1/holds/release", encode(self._release()))
            raise
        return self

    async def __aenter__(self) -> Self:
        entering = self._runtime.threads.submit(self.__enter__)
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
        self._judge(error)
        self.finish()

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._judge(error)
        await self.afinish()

    def observe(self, response: object) -> bool:
        """`report` without the write to the spool. True if it carried usage."""
        holder, counts = usage.find_usage(response)
        if served := usage.field(holder, "model"):
            self._model = usage.billed_model(self._hold["model"], served)
        self._tier = usage.known_tier(usage.field(holder, "service_tier")) or self._tier
        if counts:
            self.usage = usage.replace_counts(self.usage, counts)
        return bool(counts)

    def resume(self) -> None:
        """Take back a release, because the call is being tried again."""
        if self._released:
            self._released = False
            self.save()

    def tag(self, name: str) -> None:
        with contextlib.suppress(ValueError):
            self._tags = usage.checked_tags([*self._tags, name])

    def save(self) -> None:
        with self._lock:
            if self._slot is not None:
                self._saved_bytes = self.completion_bytes
                self._write(self._slot, *self._record())

    def finish(self) -> None:
        if deliver := self._seal():
            deliver()

    async def afinish(self) -> None:
        if deliver := self._seal():
            await self._runtime.offload(deliver)

    def finish_later(self) -> None:
        """Finish without waiting for the server."""
        if deliver := self._seal(later=True):
            deliver()

    def _check_open(self) -> None:
        if self._slot is None:
            raise RuntimeError("report a turn inside its `with` block")

    def _judge(self, error: BaseException | None) -> None:
        if error is not None and not self.answered and cost_nothing(error):
            self._released = True

    def _seal(self, *, later: bool = False) -> Delivery | None:
        """Fix the report and its time on disk. Only the first caller gets something to send."""
        with self._lock:
            slot, self._slot = self._slot, None
            if slot is None:
                return None
            kind, body = self._record()
            on_disk = self._write(slot, kind, body)
        self.outcome = Spooled()
        courier = self._runtime.courier
        if later and on_disk:
            return functools.partial(courier.put_away, slot, kind, body, self.outcome)

        def deliver() -> None:
            self.outcome = courier.deliver(slot, kind, body, on_disk=on_disk)

        return deliver

    def _write(self, slot: Slot, kind: Kind, body: Json) -> bool:
        try:
            slot.write(kind, body)
        except OSError as error:
            log.error("the spool could not take %s: %s", body, error)
            return False
        return True

    def _release(self) -> Json:
        return {name: self._hold[name] for name in ("tenant", "event_id", "attempt")}

    def _record(self) -> tuple[Kind, Json]:
        if self._released and not (self.usage or self._tokens):
            return "release", self._release()
        return "turn", present(
            tenant=self._hold["tenant"],
            event_id=self.event_id,
            provider=self._hold["provider"],
            model=self._model,
            usage=None if self._tokens else self.usage,
            tokens=self._tokens,
            occurred_at=self._runtime.now(),
            service_tier=self._tier,
            user=self._hold.get("user"),
            tags=self._tags or None,
            prompt_bytes=self._prompt_bytes,
            completion_bytes=self.completion_bytes or None,
        )
