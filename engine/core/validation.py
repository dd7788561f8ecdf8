"""Reading JSON into typed requests, with errors that name the field at fault."""

import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw

from engine.errors import Invalid

_NAME = r"^(?=\s*\S)[^\x00-\x1f\x7f-\x9f]*$(?!\n)"
_NAME_RULE = "must be 1 to 255 characters, not blank, with no control characters"
Name = Annotated[str, Meta(min_length=1, max_length=255, pattern=_NAME)]

_DECODERS: dict[type, msgspec.json.Decoder[Any]] = {}


def decode[T](body: bytes | Raw, kind: type[T]) -> T:
    """Parse and validate JSON. The error names the field at fault."""
    decoder = _DECODERS.get(kind) or _DECODERS.setdefault(kind, msgspec.json.Decoder(kind))
    try:
        value: T = decoder.decode(body)
    except msgspec.ValidationError as error:
        raise explain(error) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Invalid(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise Invalid("the body is nested too deeply") from None
    return value


def explain(error: msgspec.ValidationError) -> Invalid:
    message, _, path = str(error).rpartition(" - at `$")
    message, path = (message, path.strip(".`")) if message else (path, "")
    if named := re.match(r"Object (missing required|contains unknown) field `(.*)`", message, re.S):
        field = f"{path}.{named[2][:100]}".lstrip(".")
        missing = named[1] == "missing required"
        return Invalid(f"{field} is {'required' if missing else 'not a known field'}", field)
    if repr(_NAME) in message:
        return Invalid(f"{path} {_NAME_RULE}", path)
    return Invalid(f"{path or 'the body'}: {message[0].lower()}{message[1:300]}", path or None)


def check_name(text: str, field: str) -> str:
    """The same rule as `Name`, for text that did not arrive as JSON."""
    if len(text) > 255 or not re.match(_NAME, text):
        raise Invalid(f"{field} {_NAME_RULE}", field)
    return text
