"""How many input tokens a request can come to, without a tokenizer."""

import json
from dataclasses import dataclass

from turnledger_client.transport import Json, encode

_PROMPT_FIELDS = ("messages", "input", "system", "instructions", "system_instruction")
_SCHEMA_FIELDS = ("tools", "functions", "response_format", "text", "output_config")
# Each brings in input that the provider holds or fetches, whose size cannot be seen from here.
_CONTEXT_FIELDS = (
    "previous_response_id",
    "conversation",
    "prompt",
    "thread",
    "container",
    "mcp_servers",
    "resumption",
    "web_search_options",
)
_UNSEEN_PARTS = (
    "file",
    "input_file",
    "document",
    "item_reference",
    "container_upload",
    "audio",
    "video",
    "media",
)
_IMAGE_PARTS = ("image", "image_url", "input_image", "computer_screenshot")
_OWN_TOOLS = (None, "function", "custom", "namespace")

_TEMPLATE_TOKENS = 100
_TOOL_PREAMBLE_TOKENS = 1000
IMAGE_TOKENS = 12_000
# This model prices images by counting some thirty times as many tokens for them.
_GPT_4O_MINI_IMAGE_TOKENS = 50_000
_AUDIO_BYTES_PER_TOKEN = 25


@dataclass(slots=True)
class _PromptSize:
    text_bytes: int = 0
    encoded_bytes: int = 0
    images: int = 0
    audio_tokens: int = 0
    unseen: bool = False

    def add(self, value: object) -> None:
        if isinstance(value, str):
            self.text_bytes += len(value.encode(errors="replace"))
        elif isinstance(value, int):
            # Embeddings take token ids, and an estimate counts four bytes to a token.
            self.text_bytes += 4
        elif isinstance(value, list):
            for item in value:
                self.add(item)
        elif isinstance(value, dict):
            self._add_part(value)

    def _add_part(self, part: Json) -> None:
        kind, source = part.get("type"), part.get("source")
        if kind in _IMAGE_PARTS:
            self.images += 1
            self.encoded_bytes += _longest(part)
        elif kind == "input_audio":
            self.audio_tokens += _longest(part) // _AUDIO_BYTES_PER_TOKEN
            self.encoded_bytes += _longest(part)
        elif isinstance(source, dict) and source.get("type") in ("text", "content"):
            self.add(source)
        elif kind == "tool_use":
            # Its input is the app's own JSON, in which "type" and "id" mean nothing to us.
            self.text_bytes += len(encode(part.get("input")))
        elif kind in _UNSEEN_PARTS or ("id" in part and part.keys() <= {"id", "type"}):
            self.unseen = True
            self.encoded_bytes += _longest(part)
        else:
            self.unseen |= bool(part.get("role") and part.get("audio"))
            self.add([item for name, item in part.items() if name not in ("role", "type")])


def _longest(value: object) -> int:
    """The length of the base64 data in a part, which is not read as text."""
    if isinstance(value, dict):
        return max(map(_longest, value.values()), default=0)
    return len(value) if isinstance(value, str) else 0


def tool_types(body: Json) -> list[object]:
    tools = body.get("tools")
    return [t.get("type") for t in tools if isinstance(t, dict)] if isinstance(tools, list) else []


def as_json(body: Json) -> tuple[Json, int]:
    """A framework's arguments as the plain JSON that `measure` takes, and its size."""

    def plain(value: object) -> object:
        dump = None if isinstance(value, type) else getattr(value, "model_dump", None)
        if schema := None if dump else getattr(value, "model_json_schema", None):
            return schema()
        return dump(exclude_none=True, warnings=False) if dump else str(value)

    text = json.dumps(body, ensure_ascii=False, default=plain, skipkeys=True)
    return json.loads(text), len(text.encode(errors="replace"))


def media_part(media_type: object, data: str = "") -> Json:
    """Describe an attachment to `measure`. Only an image has a size that can be bounded."""
    return {"type": "image" if str(media_type).startswith("image") else "file", "data": data}


def measure(body: Json, body_bytes: int, context_tokens: int) -> tuple[int, int]:
    """The bound on input tokens, and the size of the prompt's text for an estimate.

    No token is shorter than a byte, so the size of the request bounds its text.
    """
    size = _PromptSize()
    for name in _PROMPT_FIELDS:
        size.add(body.get(name))
    schema_bytes = sum(len(encode(body[name])) for name in _SCHEMA_FIELDS if body.get(name))
    per_image = _GPT_4O_MINI_IMAGE_TOKENS if "gpt-4o-mini" in body["model"] else IMAGE_TOKENS

    bound = _TEMPLATE_TOKENS + body_bytes - size.encoded_bytes
    bound += size.images * per_image + size.audio_tokens
    if schema_bytes:
        bound += _TOOL_PREAMBLE_TOKENS
    if (
        size.unseen
        or any(body.get(name) is not None for name in _CONTEXT_FIELDS)
        or any(kind not in _OWN_TOOLS for kind in tool_types(body))
    ):
        bound += context_tokens
    return bound, size.text_bytes + schema_bytes
