"""Naming many turns in one statement."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from engine.core.plain_sql import as_json

# A tenant's key and an event id.
type Key = tuple[int, str]

# SQL for the parameter `keys` as a table `k`: each tenant `t`, with its event `ids`.
KEYS = "json_to_recordset(%(keys)s::json) AS k (t int, ids text[])"


class _Ids(Struct, gc=False):
    t: int
    ids: list[str]


def by_tenant(keys: Iterable[Key]) -> str:
    """The value of that parameter."""
    ids: dict[int, list[str]] = defaultdict(list)
    for tenant_key, event_id in keys:
        ids[tenant_key].append(event_id)
    return as_json([_Ids(*each) for each in ids.items()])
