"""How the stand-in's account is set up, and how it misbehaves. The defaults are a new account's."""

from typing import Annotated, Literal

import msgspec

from sandbox.store import Object, Objects

_Chance = Annotated[float, msgspec.Meta(ge=0, le=1)]


class Failure(msgspec.Struct, forbid_unknown_fields=True):
    """Answer `status` to calls whose "METHOD /path" contains `call`. Only a 500 can come after
    the call has been done."""

    call: str
    when: Literal["before", "after"] = "before"
    times: int = 1
    status: Literal[400, 401, 403, 429, 500] = 500


class Controls(msgspec.Struct, forbid_unknown_fields=True):
    """`default_tax` applies where a request does not mention tax. `minimum` is the smallest
    charge in minor units, which at Stripe depends on the currency that the account settles in."""

    duplicate: _Chance = 0
    drop: _Chance = 0
    shuffle: bool = False
    hold: bool = False
    seed: int = 0
    failures: list[Failure] = []
    default_tax: Literal["inclusive", "exclusive"] | None = None
    minimum: int | None = None


def stored(wanted: Controls) -> Object:
    fields: Object = msgspec.to_builtins(wanted)
    return {"id": "controls", "object": "controls"} | fields


def controls(objects: Objects) -> Object:
    return stored(Controls()) | (objects.find("controls", "controls") or {})


def minimum(objects: Objects, currency: str) -> int:
    return controls(objects)["minimum"] or (30 if currency == "gbp" else 50)
