"""A cap on downloads in progress, since each holds a chunk of its file in memory."""

import threading
from collections import Counter

from flask import Flask, Response, current_app, make_response, request

from portal.accounts.throttle import Throttled

MAX_PER_TENANT = 4
MAX_PER_PROCESS = 16


def install(app: Flask) -> None:
    running: Counter[str | None] = Counter()
    lock = threading.Lock()

    def finish(tenant: str | None) -> None:
        with lock:
            running[tenant] -= 1

    @app.after_request
    def admit(response: Response) -> Response:
        if not response.is_streamed or response.content_length is not None:
            return response
        tenant = (request.view_args or {}).get("tenant")
        with lock:
            if running[tenant] < MAX_PER_TENANT and running.total() < MAX_PER_PROCESS:
                running[tenant] += 1
                response.call_on_close(lambda: finish(tenant))
                return response
        response.close()
        busy = Throttled("too many downloads are in progress; try again when one has finished")
        return make_response(current_app.handle_user_exception(busy))
