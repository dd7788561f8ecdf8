"""A base for objects that take the place of a library's own, and change only a few methods."""

from typing import Any


class StandIn:
    """Passes the library's `isinstance` checks, and forwards attributes to `inner`."""

    inner: Any

    def __init__(self, inner: object, **own: object) -> None:
        vars(self).update(own, inner=inner)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.inner, name, value)
