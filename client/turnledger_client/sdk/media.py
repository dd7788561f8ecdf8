"""Meters OpenAI's image, speech and transcription endpoints."""

import base64
import json
import math

from turnledger_client.metering.bounds import IMAGE_TOKENS
from turnledger_client.metering.meter import Meter
from turnledger_client.metering.plan import Plan
from turnledger_client.metering.streams import StreamReader
from turnledger_client.metering.text_requests import unmetered
from turnledger_client.sdk.events import Events
from turnledger_client.sdk.exchange import Exchange, amended, json_body, read_answer
from turnledger_client.transport import Json
from turnledger_client.turn import Turn

# These endpoints take no output limit, so the holds rest on generous allowances.
_SMALL_IMAGE_TOKENS, _LARGE_IMAGE_TOKENS = 7000, 25_000
_SPEECH_TOKENS_PER_CHARACTER = 3
# Ten tokens a second, for a recording compressed to as little as 8 kbit/s.
_RECORDING_BYTES_PER_TOKEN = 100
_SPARE_TOKENS = 500
_TEXT_FORMAT = b'name="response_format"\r\n\r\ntext\r\n'


def exchange(api: str, content: bytes, provider: str, meter: Meter) -> Exchange:
    body, file_sizes = _form(content) if content.startswith(b"--") else (json_body(content), [])
    if not isinstance(body.get("model"), str):
        raise unmetered("a request that names no model")
    if api == "audio/speech":
        return _speech(body, content, provider)
    if api == "audio/transcriptions":
        return _transcription(body, sum(file_sizes), content, provider)
    return _image(body, len(file_sizes) + len(body.get("images") or ()), content, provider)


def _form(content: bytes) -> tuple[Json, list[int]]:
    """The text fields of a multipart body, and the sizes of its files."""
    fields: Json = {}
    file_sizes = []
    for part in content.split(content.partition(b"\r\n")[0])[1:-1]:
        head, _, value = part.partition(b"\r\n\r\n")
        if b"filename=" in head:
            file_sizes.append(len(value))
        else:
            fields[head.split(b'"')[1].decode()] = value[:-2].decode(errors="replace")
    return fields, file_sizes


def _is_streamed(body: Json) -> bool:
    return body.get("stream") in (True, "true")


def _image(body: Json, images_in: int, content: bytes, provider: str) -> Exchange:
    model, count = body["model"], int(body.get("n") or 1)
    if _is_streamed(body) and count > 1:
        raise unmetered("a stream of several images")
    small = model.startswith("gpt-image-1") or body.get("quality") in ("low", "medium")
    prompt_bytes = len(str(body.get("prompt")).encode(errors="replace"))
    bound = prompt_bytes + images_in * IMAGE_TOKENS + _SPARE_TOKENS
    output = count * (_SMALL_IMAGE_TOKENS if small else _LARGE_IMAGE_TOKENS)
    plan = Plan(provider, model, bound, output, prompt_bytes)
    return Exchange(plan, content, Events if _is_streamed(body) else None)


def _speech(body: Json, content: bytes, provider: str) -> Exchange:
    model, text = body["model"], str(body.get("input"))
    if "gpt" not in model:
        plan = Plan(provider, model, len(text), 0, len(text))
        return Exchange(plan, content, lambda turn: _PricedByCharacter(turn, len(text)))
    prompt_bytes = len(f"{text}{body.get('instructions') or ''}".encode(errors="replace"))
    output = math.ceil(len(text) * _SPEECH_TOKENS_PER_CHARACTER / (body.get("speed") or 1))
    plan = Plan(provider, model, prompt_bytes + _SPARE_TOKENS, output + _SPARE_TOKENS, prompt_bytes)
    if body.get("stream_format") == "sse":
        return Exchange(plan, content, Events)
    # Plain audio comes without usage, so events are asked for and turned back into audio.
    audio_format = body.get("response_format") or "mp3"
    content_type = f"audio/{'mpeg' if audio_format == 'mp3' else audio_format}"
    content = amended(content, body, {"stream_format": "sse"})
    return Exchange(plan, content, _AudioFromEvents, content_type=content_type)


class _PricedByCharacter(StreamReader):
    def __init__(self, turn: Turn, characters: int) -> None:
        super().__init__(turn)
        turn.report({"characters": characters})

    def conclude(self, complete: bool) -> None:
        """The whole text is charged, however much of its audio arrives."""


class _AudioFromEvents(Events):
    _is_audio: bool | None = None

    def feed(self, item: bytes) -> bytes:
        # A compatible server may ignore `stream_format`. Its audio is passed on, and estimated.
        if self._is_audio is None:
            self._is_audio = not item.startswith((b"data", b"event", b": "))
        return item if self._is_audio else super().feed(item)

    def for_app(self, raw: bytes, event: Json | None) -> bytes:
        return base64.b64decode(event.get("audio") or "") if event else b""


def _transcription(body: Json, audio_bytes: int, content: bytes, provider: str) -> Exchange:
    tokens = audio_bytes // _RECORDING_BYTES_PER_TOKEN + len(body.get("prompt", ""))
    # An estimate counts four bytes to a token, and most recordings are far above the lowest rate.
    plan = Plan(provider, body["model"], tokens + _SPARE_TOKENS, tokens + _SPARE_TOKENS, tokens)
    answer_format = body.get("response_format", "json")
    if _is_streamed(body):
        return Exchange(plan, content, Events)
    if answer_format == "text":
        # Plain text comes without usage, so JSON is asked for and turned back into text.
        content = content.replace(_TEXT_FORMAT, _TEXT_FORMAT.replace(b"text", b"json"), 1)
        return Exchange(plan, content, None, _text_from_json, "text/plain; charset=utf-8")
    if "json" not in answer_format:
        raise unmetered(
            f"a transcription as {answer_format}, which has no usage (verbose_json has)"
        )
    return Exchange(plan, content)


def _text_from_json(turn: Turn, content: bytes) -> bytes:
    return f"{json.loads(read_answer(turn, content))['text']}\n".encode()
