"""Listing Stripe's objects, recognising ours, and making each exactly once."""

from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

import stripe

type Object = dict[str, Any]

TOPUP_TAG, INVOICE_TAG, TENANT_TAG = "turnledger_topup", "turnledger_invoice", "turnledger_tenant"


def every(service: Any, *parent: str, **params: object) -> Iterator[Object]:
    """All of a list's pages. Nothing is fetched until it is read."""
    for item in service.list(*parent, params | {"limit": 100}).auto_paging_iter():
        yield item.to_dict()


def find(service: Any, object_id: str, **params: object) -> Object | None:
    """None if Stripe has no such object, or has deleted it."""
    try:
        found: Object = service.retrieve(object_id, params).to_dict()
    except stripe.InvalidRequestError as error:
        if error.code != "resource_missing":
            raise
        return None
    return None if found.get("deleted") else found


def since(moment: datetime) -> dict[str, int]:
    """A `created` filter, with room for a difference between our clock and Stripe's."""
    return {"gte": int((moment - timedelta(minutes=10)).timestamp())}


def moment_of(seconds: int | None) -> datetime | None:
    return datetime.fromtimestamp(seconds, UTC) if seconds else None


def tagged(item: Object, tag: str) -> str | None:
    value: str | None = (item.get("metadata") or {}).get(tag)
    return value


def once(
    existing: Iterable[Object],
    tag: tuple[str, str],
    attempt: int | str,
    create: Callable[..., Any],
    params: Object,
) -> Object:
    """Create an object unless one with our tag exists.

    An idempotency key is not enough: Stripe forgets it after a day, and replays a stored 500
    for it until then. So each attempt looks first, and has a key of its own.
    """
    for item in existing:
        if tagged(item, tag[0]) == tag[1]:
            return item
    key = f"turnledger:{create.__qualname__}:{tag[1]}:{attempt}"
    made: Object = create(params, {"idempotency_key": key}).to_dict()
    return made
