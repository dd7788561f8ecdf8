"""Reads usage out of a stream of server-sent events as it passes."""

import json
import re

from turnledger_client import replies
from turnledger_client.metering.streams import StreamReader
from turnledger_client.transport import Json
from turnledger_client.turn import Turn
from turnledger_client.usage import items

_BOUNDARY = re.compile(rb"\r\n\r\n|\n\n|\r\r")
_FAILED = ("error", "response.failed")
_LAST = ("message_stop", "response.completed", "response.incomplete", *_FAILED)
_NOT_OUTPUT = ("role", "type", "id", "signature", "stop_reason", "stop_sequence", "audio", "data")


def _text(delta: object) -> str:
    if isinstance(delta, str):
        return delta
    if isinstance(delta, list):
        return "".join(map(_text, delta))
    if isinstance(delta, dict):
        return "".join(_text(item) for name, item in delta.items() if name not in _NOT_OUTPUT)
    return ""


class Events(StreamReader):
    """`hide_usage` drops the usage chunk of a chat stream, when only the client asked for it."""

    def __init__(self, turn: Turn, hide_usage: bool = False) -> None:
        super().__init__(turn)
        self._hide_usage = hide_usage
        self._rest = b""
        self._model_started = False
        # Anthropic counts the input in its first event, but the output only in its last.
        self._output_is_uncounted = False

    def feed(self, item: bytes) -> bytes:
        """The whole events that this chunk completes, as the app should see them."""
        data, start, passed = self._rest + item, 0, []
        for boundary in _BOUNDARY.finditer(data, max(len(self._rest) - 3, 0)):
            event, start = data[start : boundary.end()], boundary.end()
            passed.append(self._read(event))
        self._rest = data[start:]
        return b"".join(passed)

    def rest(self) -> bytes:
        """A last event that no blank line followed."""
        rest, self._rest = self._rest, b""
        return self._read(rest)

    def conclude(self, complete: bool) -> None:
        super().conclude(complete and not self._output_is_uncounted)

    def for_app(self, raw: bytes, event: Json | None) -> bytes:
        is_usage_chunk = event is not None and event.get("usage") and not event.get("choices")
        return b"" if self._hide_usage and is_usage_chunk else raw

    def _read(self, raw: bytes) -> bytes:
        data = b"\n".join(line[5:] for line in raw.splitlines() if line.startswith(b"data:"))
        self.ended |= data.strip() == b"[DONE]"
        try:
            event = json.loads(data)
        except ValueError:
            event = None
        if not isinstance(event, dict):
            return self.for_app(raw, None)
        self.note(event)
        return self.for_app(raw, event)

    def note(self, event: Json) -> None:
        turn, kind = self.turn, str(event.get("type") or event.get("event_type"))
        choices = [each for each in items(event, "choices") if isinstance(each, dict)]
        text = _text([choice.get("delta") or choice.get("text") for choice in choices])
        is_delta = kind.endswith("delta") and kind != "message_delta"
        if is_delta and kind != "response.audio.delta":
            text = _text(event.get("delta"))
        size = len(text.encode(errors="replace")) + replies.text_bytes(event.get("candidates"), "")

        # Most events are only a piece of text, and are not worth searching for anything else.
        is_last_choice = any(choice.get("finish_reason") for choice in choices)
        is_only_text = (is_delta or choices) and not is_last_choice and not event.get("usage")
        counted = not (is_only_text and turn.answered) and turn.so_far.observe(event)
        if counted:
            self._output_is_uncounted = kind == "message_start"
        if size and self._output_is_uncounted:
            turn.so_far.raise_output_to_text(size)
        if size:
            turn.add_output_bytes(size)
        elif counted:
            turn.save()

        if kind in _FAILED or event.get("error"):
            self.ended = True
            if not self._model_started and not turn.answered:
                turn.release()
        self.ended |= kind in _LAST
        self._model_started |= bool(choices) or kind == "response.output_item.added"
