"""Objects and parameters take their shapes from the SDK's own type definitions."""

import re
import types
import typing
from functools import cache
from typing import Any

import stripe
import typing_extensions
from werkzeug.datastructures import MultiDict

from sandbox.store import Object, Refusal, new_id, now

_CLIENT_OPTIONS = set(stripe.RequestOptions.__annotations__)


def _blank(kind: type) -> Object:
    return {
        name: _blank_value(hint)
        for name, hint in kind.__annotations__.items()
        if name not in ("OBJECT_NAME", "deleted")
    }


def _blank_value(hint: Any) -> Any:
    origin = typing.get_origin(hint) or hint
    if not isinstance(origin, type) or origin is types.UnionType:
        return None
    if issubclass(origin, stripe.ListObject):
        return {"object": "list", "data": [], "has_more": False, "url": ""}
    if issubclass(origin, stripe.StripeObject) and origin is hint:
        return _blank(origin)
    return origin() if origin in (bool, int, str, list) else None


def make(kind: Any, prefix: str, **fields: Any) -> Object:
    """An object with every field that the SDK declares."""
    blank = _blank(kind)
    common = {"id": new_id(prefix), "object": kind.OBJECT_NAME, "created": now(), "metadata": {}}
    return blank | {k: v for k, v in common.items() if k in blank} | fields


def pick(fields: Object, *names: str) -> Object:
    return {name: fields[name] for name in names if name in fields}


def read_params(form: MultiDict[str, str], definition: type) -> Object:
    """Stripe's bracketed form encoding, typed and checked against an SDK definition."""
    tree: Object = {}
    for key, value in form.items(multi=True):
        *path, last = re.findall(r"[^\[\]]+|(?<=\[)(?=\])", key) or [key]
        node = tree
        for step in path:
            node = node.setdefault(step, {})
            if not isinstance(node, dict):
                raise Refusal(f"Invalid value for {key}", param=key)
        if "\0" in key + value:
            raise Refusal("Parameters cannot contain NUL")
        node[last or str(len(node))] = value
    typed: Object = _coerce(tree, definition, "")
    return typed


@cache
def _fields(definition: type) -> dict[str, Any]:
    """What goes over the wire, without the options that only the client sees."""
    sent = {k: v for k, v in definition.__annotations__.items() if k not in _CLIENT_OPTIONS}
    holder = type("Sent", (), {"__annotations__": sent, "__module__": definition.__module__})
    return typing.get_type_hints(holder, include_extras=True)


def _coerce(value: Any, hint: Any, path: str) -> Any:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.NotRequired:
        return _coerce(value, args[0], path)
    if origin is typing.Union:
        refusals = []
        for option in args:
            try:
                return _coerce(value, option, path)
            except Refusal as refusal:
                refusals.append(refusal)
        raise next((r for r in refusals if "code" in r.body["error"]), refusals[0])
    if isinstance(value, dict):
        if typing_extensions.is_typeddict(hint):
            return _record(value, _fields(hint), path)
        if origin is list:
            return [_coerce(item, args[0], f"{path}[{n}]") for n, item in value.items()]
        if origin is dict:
            return {name: _coerce(item, str, f"{path}[{name}]") for name, item in value.items()}
    elif hint is str or (origin is typing.Literal and value in args):
        return value
    elif hint is int and re.fullmatch(r"-?[0-9]{1,15}", value):
        return int(value)
    elif hint is float and re.fullmatch(r"[0-9]{1,15}(\.[0-9]+)?", value):
        return float(value)
    elif hint is bool and value.lower() in ("true", "false"):
        return value.lower() == "true"
    raise Refusal(f"Invalid value for {path}", param=path)


def _record(value: Object, fields: dict[str, Any], path: str) -> Object:
    def name(field: str) -> str:
        return f"{path}[{field}]" if path else field

    for field in map(name, value.keys() - fields.keys()):
        raise Refusal(f"Received unknown parameter: {field}", param=field, code="parameter_unknown")
    for field, hint in fields.items():
        if field not in value and typing.get_origin(hint) is not typing.NotRequired:
            raise Refusal(
                f"Missing required param: {name(field)}",
                param=name(field),
                code="parameter_missing",
            )
    return {field: _coerce(item, fields[field], name(field)) for field, item in value.items()}
