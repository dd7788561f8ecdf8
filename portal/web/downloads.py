"""A cap on downloads in progress, since each holds a chunk of its file in memory."""

import threading
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps

from flask import Response

from portal.accounts.throttle import Throttled
from portal.web.access import Access

MAX_PER_TENANT = 4
MAX_PER_PROCESS = 16

_running: Counter[int] = Counter()
_lock = threading.Lock()


def capped(view: Callable[[Access], Response]) -> Callable[[Access], Response]:
    """For a view whose file grows with a tenant's data. One too many is refused before it does any work."""

    @wraps(view)
    def admitted(access: Access) -> Response:
        with ExitStack() as download:
            _admit(access.key)
            download.callback(_finish, access.key)
            response = view(access)
            response.call_on_close(download.pop_all().close)
        return response

    return admitted


def _admit(tenant_key: int) -> None:
    with _lock:
        if _running[tenant_key] >= MAX_PER_TENANT or _running.total() >= MAX_PER_PROCESS:
            raise Throttled("too many downloads are in progress; try again when one has finished")
        _running[tenant_key] += 1


def _finish(tenant_key: int) -> None:
    with _lock:
        _running[tenant_key] -= 1
