"""Finding the tenants whose rollups differ from their usage rows, without grouping those rows.

A checksum weighs each count and charge by a hash of the rollup row that it belongs in, so it can
be added up from either side in any order. A difference escapes it once in two billion times.
"""

from collections import Counter

from engine.core.database import Tx
from engine.reporting.rollups import ALL_ROLLED, FACETS, GRAIN, Span

_PRIME = 2**31 - 1
_WEIGHT_OF_A_COUNT = 715_827_883


def _hash(columns: str) -> str:
    """`hash_record` only adds up its columns' hashes, so its result is mixed once more."""
    return f"(hashint4(hash_record(ROW({columns}))) & {_PRIME})::bigint"


def _checksums(tx: Tx, hashed: str, count: str, rows: str) -> dict[int, int]:
    weight = f"((charge + {count} * {_WEIGHT_OF_A_COUNT}) % {_PRIME})::bigint"
    return dict(
        tx.plain.tuples(
            f"""SELECT tenant, sum(hashed % {_PRIME} * weight)
                FROM (SELECT tenant, {hashed} AS hashed, {weight} AS weight FROM {rows}) each
                GROUP BY tenant"""
        )
    )


def differing(tx: Tx) -> list[Span]:
    """All the rolled-up rows of each such tenant."""
    difference = Counter(_checksums(tx, _hash(f"facet, {GRAIN}"), "count", "usage_rollups"))
    # A usage row counts once in some facets, and once for each of its tags in the others.
    for by_tag in (False, True):
        hashed = " + ".join(
            _hash(f"'{facet}'::text, {grain}") + f" * ({covered})::int"
            for facet, (grain, covered) in FACETS.items()
            if ("unnest(tags)" in grain) == by_tag
        )
        rows = f"({ALL_ROLLED}) rolled" + (" WHERE tags IS NOT NULL" if by_tag else "")
        difference.subtract(_checksums(tx, hashed, "1", rows))
    marks = tx.plain.tuples("SELECT tenant, rolled_id FROM rollup_marks ORDER BY tenant")
    return [Span(key, 0, mark) for key, mark in marks if difference[key] % _PRIME]
