"""Reads usage out of a stream of server-sent events as it passes."""

import json
import re

from turnledger_client.transport import Json
from turnledger_client.turn import Turn
from turnledger_client.usage import field

CUT_OFF_TAG = "turnledger:cut-off"

_BOUNDARY = re.compile(rb"\r\n\r\n|\n\n|\r\r")
_FAILED = ("error", "response.failed")
_LAST = ("message_stop", "response.completed", "response.incomplete", *_FAILED)
_NOT_OUTPUT = ("role", "type", "id", "signature", "stop_reason", "stop_sequence", "audio")
_BYTES_PER_TOKEN = 4


def _text(delta: object) -> str:
    if isinstance(delta, str):
        return delta
    if isinstance(delta, list):
        return "".join(map(_text, delta))
    if isinstance(delta, dict):
        return "".join(_text(item) for name, item in delta.items() if name not in _NOT_OUTPUT)
    return ""


class Events:
    """`ended` is set once the provider has said all that it will about usage."""

    def __init__(self, turn: Turn, hide_usage: bool) -> None:
        self.ended = False
        self._turn, self._hide_usage = turn, hide_usage
        self._rest = b""
        self._working = self._provisional = False

    def feed(self, chunk: bytes) -> bytes:
        """The whole events that this chunk completes, as the app should see them."""
        data, start, passed = self._rest + chunk, 0, []
        for boundary in _BOUNDARY.finditer(data, max(len(self._rest) - 3, 0)):
            event, start = data[start : boundary.end()], boundary.end()
            if self._read(event):
                passed.append(event)
        self._rest = data[start:]
        return b"".join(passed)

    def rest(self) -> bytes:
        """A last event that no blank line followed."""
        rest, self._rest = self._rest, b""
        return rest if self._read(rest) else b""

    def conclude(self) -> None:
        """Anthropic counts the input at the start, but the output only at the end."""
        if self._provisional:
            self._provisional = False
            self._turn.tag(CUT_OFF_TAG)

    def _read(self, raw: bytes) -> bool:
        data = b"\n".join(line[5:] for line in raw.splitlines() if line.startswith(b"data:"))
        if data.strip() == b"[DONE]":
            self.ended = True
            return True
        try:
            event = json.loads(data)
        except ValueError:
            return True
        if not isinstance(event, dict):
            return True
        self._note(event)
        return not (self._hide_usage and event.get("usage") and not event.get("choices"))

    def _note(self, event: Json) -> None:
        turn, kind = self._turn, str(event.get("type"))
        choices = [each for each in event.get("choices") or () if isinstance(each, dict)]
        text = _text([choice.get("delta") for choice in choices])
        if kind.endswith("delta") and kind not in ("message_delta", "response.audio.delta"):
            text = _text(event.get("delta"))
        counted = bool(
            (event.get("usage") or kind == "message_start" or kind in _LAST or not turn.answered)
            and turn.observe(event)
        )
        if (
            kind == "content_block_start"
            and field(event.get("content_block"), "type") == "fallback"
        ):
            # Another model takes over from the one that the stream began with.
            turn.observe(event["content_block"].get("to"))
        if counted:
            self._provisional = kind == "message_start"
        if text:
            self._raise_provisional_output(len(text.encode(errors="replace")))
            turn.add_output(text)
        elif counted:
            turn.save()

        if kind in _FAILED or event.get("error"):
            self.ended = True
            if not self._working and not turn.answered:
                turn.release()
        self.ended |= kind in _LAST
        self._working |= bool(choices) or kind == "response.output_item.added"

    def _raise_provisional_output(self, more_bytes: int) -> None:
        if self._provisional and (usage := self._turn.usage):
            seen = -(-(self._turn.completion_bytes + more_bytes) // _BYTES_PER_TOKEN)
            self._turn.usage = usage | {"output_tokens": max(usage.get("output_tokens", 0), seen)}
