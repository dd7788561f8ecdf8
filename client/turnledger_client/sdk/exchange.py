"""One metered HTTP request: what to hold, what to send, and how to read the answer."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass

from turnledger_client import replies
from turnledger_client.metering.plan import Plan
from turnledger_client.metering.streams import StreamReader
from turnledger_client.metering.text_requests import unmetered
from turnledger_client.transport import Json
from turnledger_client.turn import Turn


def read_answer(turn: Turn, content: bytes) -> bytes:
    """Note a whole JSON response, and return it as the app should get it."""
    answer = None
    with contextlib.suppress(ValueError):
        answer = json.loads(content)
    if isinstance(answer, dict):
        turn.so_far.observe(answer)
        turn.so_far.completion_bytes = replies.output_bytes(answer)
        if answer.get("error") and not turn.answered:
            # Some gateways report a refusal inside a 200.
            turn.release()
    return content


@dataclass(frozen=True, slots=True)
class Exchange:
    """`read_stream` is set if the answer is streamed. `content_type` is set if it is converted."""

    plan: Plan
    content: bytes
    read_stream: Callable[[Turn], StreamReader] | None = None
    read_whole: Callable[[Turn, bytes], bytes] = read_answer
    content_type: str | None = None


def json_body(content: bytes) -> Json:
    body = json.loads(content or b"{}")
    if not isinstance(body, dict):
        raise unmetered("a request that is not a JSON object")
    return body


def amended(content: bytes, body: Json, changes: Json) -> bytes:
    if not changes:
        return content
    text = json.dumps(body | changes, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")
