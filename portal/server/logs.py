"""Logs as JSON lines. They carry route patterns, never paths or bodies, which may hold secrets."""

import itertools
import json
import logging
import re
import secrets
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

_PROCESS, _COUNTER = secrets.token_hex(5), itertools.count(1)
_SAFE_ID = re.compile(r"[\w.-]{1,64}", re.ASCII)


def new_request_id(offered: str | None) -> str:
    """A proxy's own id is kept, so that its logs and ours line up."""
    return offered if offered and _SAFE_ID.fullmatch(offered) else f"{_PROCESS}-{next(_COUNTER):x}"


def request_failed(request: str, route: str, status: int) -> None:
    """Ingest is too busy to log each request; its metrics count them all."""
    fields = {"request_id": request, "route": route, "status": status}
    logging.getLogger("portal.ingest").warning("request", extra={"fields": fields})


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": request_id.get(),
            **getattr(record, "fields", {}),
            "exception": record.exc_info and self.formatException(record.exc_info),
        }
        return json.dumps({name: value for name, value in line.items() if value is not None})


def config(level: str) -> dict[str, Any]:
    quiet = {"level": "WARNING", "handlers": []}
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"json": {"()": "portal.server.logs.JsonFormatter"}},
        "handlers": {"console": {"class": "logging.StreamHandler", "formatter": "json"}},
        "root": {"level": level, "handlers": ["console"]},
        "loggers": {
            name: dict(quiet)
            for name in ("_granian", "granian.access", "stripe", "fontTools", "httpx2", "alembic")
        },
    }
