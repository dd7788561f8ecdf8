"""Says who pays for the calls in a block of work."""

import contextvars
import functools
import inspect
import logging
import secrets
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self, cast

from turnledger_client.names import checked_tags, is_name

log = logging.getLogger("turnledger")

# Set at the process's first metered call, or at the one warning that there has been none.
metering_seen = threading.Event()

_MAX_RUN_ID_LENGTH = 200


@dataclass(frozen=True, slots=True)
class Payer:
    tenant: str
    user: str | None = None
    tags: tuple[str, ...] = ()
    runs: tuple[Run, ...] = ()

    def inside(self, outer: Payer | None) -> Payer:
        """Add the end user, tags and runs of an enclosing block, if it is the same tenant's."""
        if outer is None or outer.tenant != self.tenant:
            return self
        tags = tuple(checked_tags([*outer.tags, *self.tags]))
        return Payer(self.tenant, self.user or outer.user, tags, (*outer.runs, *self.runs))


class Block:
    """A `with` block whose calls `payer` pays for. If `payer` is None they are not billed.

    Tasks inherit the open blocks. One block may be open in many threads and tasks at once.
    """

    def __init__(self, payer: Payer | None) -> None:
        self.payer = payer

    def __enter__(self) -> Self:
        _open_blocks.set((*_open_blocks.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        # A generator can leave its block out of order or in another context, where a token fails.
        blocks = list(_open_blocks.get())
        if self in blocks:
            del blocks[-1 - blocks[::-1].index(self)]
            _open_blocks.set(tuple(blocks))

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *error: object) -> None:
        self.__exit__(*error)

    def bind[**P, T](self, function: Callable[P, T]) -> Callable[P, T]:
        """Make a function run inside this block, in whichever thread or task calls it."""

        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            with self:
                return function(*args, **kwargs)

        async def acall(*args: P.args, **kwargs: P.kwargs) -> Any:
            with self:
                return await cast(Any, function(*args, **kwargs))

        chosen = acall if inspect.iscoroutinefunction(function) else call
        return cast(Callable[P, T], functools.wraps(function)(chosen))


class Run(Block):
    """What `Turnledger.paying` returns. `charged` is the sum of its calls' receipts so far."""

    def __init__(
        self, tenant: str, user: str | None, tags: Iterable[str], run_id: str | None
    ) -> None:
        if not is_name(tenant) or not (user is None or is_name(user)):
            raise ValueError("tenant and user must be strings of 1 to 255 printable characters")
        listed = checked_tags(tags)
        if run_id is not None:
            if not is_name(run_id) or len(run_id) > _MAX_RUN_ID_LENGTH:
                raise ValueError("run_id must be a string of 1 to 200 printable characters")
            listed = checked_tags([*listed, f"run:{run_id}"])
        outer = current_block()
        payer = Payer(tenant, user, tuple(listed), (self,)).inside(outer.payer if outer else None)
        super().__init__(payer)
        self.id: str = run_id or (payer.runs[-2].id if payer.runs[1:] else secrets.token_hex(8))
        self.charged = Decimal(0)
        self._lock = threading.Lock()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        if not metering_seen.is_set() and not any(error):
            metering_seen.set()
            log.warning(
                "a `paying` block has ended, and no call has been metered yet. If it called a "
                "provider, that was NOT BILLED: pass the client or model to ledger.wrap()"
            )

    def add_charge(self, amount: Decimal) -> None:
        with self._lock:
            self.charged += amount


_open_blocks: contextvars.ContextVar[tuple[Block, ...]] = contextvars.ContextVar(
    "turnledger_blocks", default=()
)


def current_block() -> Block | None:
    blocks = _open_blocks.get()
    return blocks[-1] if blocks else None
