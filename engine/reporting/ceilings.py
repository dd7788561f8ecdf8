"""The most that each end user can have spent under a filter, without summing them all.

An index keeps some facets as leader boards: for one day or month, and perhaps one item or tag, the
end users from the largest down. Whoever is not near the top of any board cannot have spent much.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from engine.core.database import Tx
from engine.core.models.tenants import Tenant
from engine.core.periods import DAY, utcnow
from engine.money import Nanos
from engine.reporting import rollups
from engine.reporting.filters import Filter

_COLUMNS = ("day", "item", *rollups.FLAGS)
# A facet's boards, as made from the rows of the facet `all` that the filter matches.
_BOARDS = {
    "user_day": f"day, ''::text, {rollups.NO_FLAGS}",
    "user_month": f"{rollups.MONTH}, ''::text, {rollups.NO_FLAGS}",
    "user_item_month": f"{rollups.MONTH}, item, {rollups.BY_FLAGS}",
    "user_tag_month": f"{rollups.MONTH}, %(tag)s::text, {rollups.NO_FLAGS}",
}
# For a span this short, a whole month says too little.
_FEW_DAYS = 4 * DAY


class Ceilings(NamedTuple):
    """`known` has those who lead a board, and `others` holds for everyone else."""

    known: Counter[str]
    others: Nanos


def of_users(tx: Tx, tenant: Tenant, wanted: Filter, depth: int) -> Ceilings:
    """From the first `depth` on each board. Where no kind of board fits the whole filter, this
    takes the kind that says most."""
    fitting = {
        "user_day": min(wanted.until, utcnow().date() + DAY) - wanted.since <= _FEW_DAYS,
        "user_item_month": wanted.items is not None or wanted.flags,
        "user_tag_month": wanted.tag is not None,
    }
    facets = [facet for facet, fits in fitting.items() if fits]
    found = (_from_boards(tx, tenant, wanted, facet, depth) for facet in facets or ["user_month"])
    return min(found, key=lambda each: each.others)


def _from_boards(tx: Tx, tenant: Tenant, wanted: Filter, facet: str, depth: int) -> Ceilings:
    matching, params = rollups.within(wanted.since, wanted.until, wanted.items, wanted.flags)
    on_board = " AND ".join(f"{column} = boards.{column}" for column in _COLUMNS)
    tagged = "" if wanted.tag is None else "AND %(tag)s = ANY (tags)"
    rows = tx.plain.tuples(
        f"""SELECT number, value, charge, at_most FROM (
                SELECT *, row_number() OVER () FROM (
                    SELECT DISTINCT {_BOARDS[facet]} FROM {rollups.rolled("all")}
                    WHERE value = '' AND {matching}) each
                ) boards ({", ".join(_COLUMNS)}, number), LATERAL (
                SELECT value, charge, at_most FROM usage_rollups
                WHERE tenant = %(tenant)s::int AND facet = '{facet}' AND {on_board}
                  AND at_most IS NOT NULL
                ORDER BY at_most DESC LIMIT {rollups.few("depth")}) leaders
            UNION ALL
            SELECT NULL, end_user, sum(charge), NULL FROM {rollups.ABOVE_MARK}
            WHERE end_user <> '' AND {matching} {tagged} GROUP BY end_user""",
        params | {"tenant": tenant.key, "tag": wanted.tag, "depth": depth},
    )
    bounds: dict[int, list[float]] = defaultdict(list)
    for board, _, _, at_most in rows:
        if board:
            bounds[board].append(at_most)
    # Whoever is missing from a full board spent no more on it than the last one listed.
    unlisted = {board: int(min(each)) for board, each in bounds.items() if len(each) == depth}
    others = sum(unlisted.values())
    known = Counter({user: others for _, user, _, _ in rows})
    for board, user, charge, _ in rows:
        known[user] += charge - unlisted.get(board, 0)
    return Ceilings(known, others)
