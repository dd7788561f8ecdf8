"""The vocabulary of a family's table of fields, and the walk that applies one to a usage object.

A table maps a field's name to the count in `Stated` that it fills, to the table of the object
that it holds, or to a `Rule`. Where several fields fill one count, the largest stands.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from decimal import ROUND_CEILING, Decimal

from engine.errors import Invalid
from engine.usage.counts import MAX_COUNT, Counts
from engine.usage.stated import Stated

type Json = dict[str, object]
type Fields = "dict[str, str | Fields | Rule]"

_ATTRIBUTES = frozenset(Stated.__struct_fields__)
MAX_LISTED = 1000
_LEAST_USD, _MAX_USD = Decimal("1e-12"), 1_000_000
_MAX_UNKNOWN = 20
_NUMBER = re.compile(r"-?[0-9]{1,30}(\.[0-9]{1,40})?([eE][-+]?[0-9]{1,3})?")
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_OF_A_CACHE = re.compile(r"cach|ephemeral|(?<![a-z])ttl", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Family:
    name: str
    # The fields by which it is told from the families after it.
    marks: frozenset[str]
    fields: Fields
    # Takes what the object states, the provider's canonical name and the model.
    count: Callable[[Stated, str, str], Counts]
    # A test for objects that have these marks but are of another family, and that family.
    unless: tuple[Callable[[Json], bool], Family] | None = None


def take(source: Json, fields: Fields, into: Stated, path: str = "") -> Stated:
    for name, value in source.items():
        if not value:
            continue
        field = fields.get(name)
        if type(field) is str:
            if type(value) is not int or not 0 < value <= MAX_COUNT:
                value = _count(value, path + name)
            if field in _ATTRIBUTES:
                if value > getattr(into, field):
                    setattr(into, field, value)
            elif value > into.parts.get(field, 0):
                into.parts[field] = value
        elif type(field) is dict:
            if type(value) is not dict:
                raise _unreadable(path + name, "an object")
            # Most details are all zeros.
            if any(value.values()):
                take(value, field, into, f"{path}{name}.")
        elif field is None:
            _note_unknown(value, into, path + name)
        elif field is not FREE and isinstance(field, Rule):
            field.take(value, into, path + name)
    return into


def camel_too(fields: Fields) -> Fields:
    """The table with each name also in camel case, as JavaScript and REST APIs spell it."""
    both: Fields = {}
    for name, field in fields.items():
        first, *rest = name.split("_")
        camel = first + "".join(word.capitalize() for word in rest)
        both[name] = both[camel] = camel_too(field) if isinstance(field, dict) else field
    return both


class Rule:
    def take(self, value: object, into: Stated, path: str) -> None:
        raise NotImplementedError


class _Free(Rule):
    """Costs nothing, or repeats what other fields say."""

    def take(self, value: object, into: Stated, path: str) -> None:
        pass


class _Unpriced(Rule):
    """May cost money, but says too little to find a price for. Staff are shown it."""

    def take(self, value: object, into: Stated, path: str) -> None:
        if len(into.unpriced) < _MAX_UNKNOWN and (
            isinstance(value, list) or any(_numbers(value, path))
        ):
            into.unpriced += (shown(path),)


class _Seconds(Rule):
    def take(self, value: object, into: Stated, path: str) -> None:
        seconds = _number(value)
        if seconds is None or not 0 <= seconds <= MAX_COUNT:
            raise _unreadable(path, f"a number of seconds from 0 to {MAX_COUNT:,}")
        rounded = Decimal(seconds).quantize(Decimal("0.001"), ROUND_CEILING)
        exact = int(rounded) if rounded == int(rounded) else rounded.normalize()
        into.audio_seconds = max(into.audio_seconds, exact)


FREE, UNPRICED, SECONDS = _Free(), _Unpriced(), _Seconds()


@dataclass(frozen=True, slots=True)
class Label(Rule):
    slot: str

    def take(self, value: object, into: Stated, path: str) -> None:
        if not isinstance(value, str) or len(value) > 255 or not value.isprintable():
            raise _unreadable(path, "text of up to 255 printable characters")
        setattr(into, self.slot, value)


@dataclass(frozen=True, slots=True)
class Flag(Rule):
    slot: str

    def take(self, value: object, into: Stated, path: str) -> None:
        setattr(into, self.slot, True)


@dataclass(frozen=True, slots=True)
class Dollars(Rule):
    """An amount in units of 10 to the power of `exponent` dollars. Below zero it says nothing."""

    slot: str
    exponent: int = 0

    def take(self, value: object, into: Stated, path: str) -> None:
        amount, most = _number(value), _MAX_USD * 10**-self.exponent
        if amount is None or amount > most:
            raise _unreadable(path, f"a number up to {most:,}")
        if amount > 0:
            # The provider sends a float; past twelve places its digits are residue, not money.
            dollars = Decimal(amount).scaleb(self.exponent).quantize(_LEAST_USD)
            setattr(into, self.slot, max(dollars, _LEAST_USD))


@dataclass(frozen=True, slots=True)
class NumberOr(Rule):
    """A field that is a number for some and an object for others."""

    number: Rule
    fields: Fields

    def take(self, value: object, into: Stated, path: str) -> None:
        if isinstance(value, dict):
            take(value, self.fields, into, f"{path}.")
        else:
            self.number.take(value, into, path)


@dataclass(frozen=True, slots=True)
class Split(Rule):
    """A list of counts, each labelled in the field `by`. They are added to what is there."""

    by: str
    counts: tuple[str, ...]
    slots: Mapping[str, str | Rule]

    def take(self, value: object, into: Stated, path: str) -> None:
        for item in _objects(value, path):
            label, count = "unspecified", 0
            for name, each in item.items():
                if name == self.by:
                    label = str(each or label).lower()
                elif name not in self.counts:
                    _note_unknown(each, into, f"{path}.{name}")
                elif each:
                    count = _count(each, path)
            slot = self.slots.get(label)
            if isinstance(slot, str):
                into.parts[slot] = into.parts.get(slot, 0) + count
            elif slot is None:
                _note_unknown(count, into, f"{path}.{label}")
            elif slot is not FREE:
                slot.take(count, into, f"{path}.{label}")


@dataclass(frozen=True, slots=True)
class Steps(Rule):
    """A list of objects that each have counts of their own."""

    fields: Fields

    def take(self, value: object, into: Stated, path: str) -> None:
        into.steps = [take(i, self.fields, Stated(), f"{path}.") for i in _objects(value, path)]
        for step in into.steps:
            _pass_up(step, into)


@dataclass(frozen=True, slots=True)
class Inner(Rule):
    """An object with counts of its own."""

    fields: Fields

    def take(self, value: object, into: Stated, path: str) -> None:
        into.inner = take(_object(value, path), self.fields, Stated(), f"{path}.")
        _pass_up(into.inner, into)


# An app may add the first three to any usage object. Gateways add their own estimates.
EVERYWHERE: Fields = {
    "service_tier": Label("tier"),
    "speed": Label("speed"),
    "inference_geo": Label("region"),
    "pydantic_ai_gateway": FREE,
    "logfire_ai_gateway": FREE,
}


def speaks_of_a_cache(path: str) -> bool:
    return bool(_OF_A_CACHE.search(path))


def shown(name: str) -> str:
    """Someone's name for a field or tool, made safe to store and to quote."""
    return _UNPRINTABLE.sub("?", name if len(name) <= 100 else f"{name[:49]}…{name[-50:]}")


def _note_unknown(value: object, into: Stated, path: str) -> None:
    for where, number in _numbers(value, path):
        unknown = into.unknown = into.unknown or {}
        # The limit must never hide the one field for which the turn is refused.
        if len(unknown) < _MAX_UNKNOWN + speaks_of_a_cache(where):
            unknown[shown(where)] = number


def _pass_up(part: Stated, whole: Stated) -> None:
    for path, number in (part.unknown or {}).items():
        _note_unknown(number, whole, path)
    whole.unpriced = (*whole.unpriced, *part.unpriced)[:_MAX_UNKNOWN]


def _numbers(value: object, path: str) -> Iterator[tuple[str, int | Decimal]]:
    """Every number other than zero within a value, with its path."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _numbers(item, shown(f"{path}.{name}"))
    elif isinstance(value, list):
        for item in value:
            yield from _numbers(item, path)
    elif number := _number(value):
        yield path, number


def _number(value: object) -> int | Decimal | None:
    """Protocol buffers write large numbers as text, and Cohere writes counts as floats."""
    if type(value) is Decimal or type(value) is int:
        return value
    return Decimal(value) if isinstance(value, str) and _NUMBER.fullmatch(value) else None


def _count(value: object, path: str) -> int:
    if type(value) is int and 0 <= value <= MAX_COUNT:
        return value
    number = _number(value)
    if number is None or not 0 <= number <= MAX_COUNT or number != int(number):
        raise _unreadable(path, f"a whole number from 0 to {MAX_COUNT:,}")
    return int(number)


def _object(value: object, path: str) -> Json:
    if not isinstance(value, dict):
        raise _unreadable(path, "an object")
    return value


def _objects(value: object, path: str) -> list[Json]:
    if not isinstance(value, list) or len(value) > MAX_LISTED:
        raise _unreadable(path, f"a list of up to {MAX_LISTED:,} objects")
    for item in value:
        _object(item, path)
    return value


def _unreadable(path: str, expected: str) -> Invalid:
    return Invalid(f"usage.{shown(path)} must be {expected}", "usage")
