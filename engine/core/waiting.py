"""Waiting for something slow, such as Stripe, without holding up the rest of the process."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

Hook = Callable[[], AbstractContextManager[None]]

# The web server sets this on its page threads. Elsewhere a wait holds up nobody.
hook: ContextVar[Hook] = ContextVar("waiting", default=nullcontext)


def aside() -> AbstractContextManager[None]:
    """Wrap a long wait in this. It raises `Unavailable` if too many are waiting already."""
    return hook.get()()
