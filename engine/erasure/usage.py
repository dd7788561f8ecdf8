"""Erasing end users and tags from usage rows, and from the tag index and rollups made from them.

Each batch moves its rows' share of the rollups with them, so the books reconcile at every commit.
"""

from engine.core.database import Tx
from engine.core.plain_sql import as_array, as_json
from engine.erasure.erasure import Erasure
from engine.reporting import ledger, rollups
from engine.reporting.rollups import GRAIN, USED

ROWS_AT_A_TIME = 2000

_ROWS = "FROM usage_events WHERE tenant = %(tenant)s"
_NEXT = f"SELECT id, end_user, tags {_ROWS} AND id > %(after)s ORDER BY id LIMIT %(limit)s"
# Erased rows leave the index of this end user's rows, so each batch starts at its beginning.
_NEXT_OF_USER = f"""
    SELECT id, end_user, tags {_ROWS} AND end_user = %(user)s ORDER BY occurred_at LIMIT %(limit)s"""

_SHARE = rollups.summed(f"SELECT tenant, {USED} {_ROWS} AND id = ANY (%(rolled)s::bigint[])")
_NEGATED = f"SELECT tenant, facet, {GRAIN}, -count, -charge FROM ({_SHARE}) s"
_SUBTRACT = f"{rollups.adding(_NEGATED)} RETURNING facet, value, day, count"
_DROP_EMPTY = """
    DELETE FROM usage_rollups WHERE tenant = %(tenant)s AND count = 0
        AND facet = ANY (%(facets)s) AND value = ANY (%(values)s) AND day = ANY (%(days)s)"""
_ADD = rollups.adding(_SHARE)
_RENAME = """
    UPDATE usage_events u SET end_user = n.end_user, tags = n.tags
    FROM json_to_recordset(%(rows)s::json) AS n (id bigint, end_user text, tags text[])
    WHERE u.tenant = %(tenant)s AND u.id = n.id AND u.id = ANY (%(ids)s::bigint[])"""
_RETAG = """
    UPDATE usage_tags t SET tag = n.new FROM (
        SELECT n.*, (SELECT occurred_at FROM usage_events WHERE tenant = %(tenant)s AND id = n.id)
        FROM json_to_recordset(%(tags)s::json) AS n (id bigint, old text, new text) OFFSET 0) n
    WHERE t.tenant = %(tenant)s AND t.tag = n.old AND t.occurred_at = n.occurred_at AND t.id = n.id"""


def erase(erasure: Erasure) -> None:
    """It covers every row that was committed before it began, and so ends however busy ingest is."""
    key, user, after = erasure.tenant.key, erasure.user, 0
    with erasure.database.transaction(read_only=True) as tx:
        last = ledger.last_number(tx, key)
    while True:
        with erasure.batch() as tx:
            # No debit asks for this lock. It keeps the worker from folding these rows meanwhile.
            rollups.lock(tx)
            params = {"tenant": key, "user": user, "after": after, "limit": ROWS_AT_A_TIME}
            rows = tx.plain.tuples(_NEXT if user is None else _NEXT_OF_USER, params)
            _rename(tx, erasure, rows)
        erasure.progress(len(rows))
        if len(rows) < ROWS_AT_A_TIME or (user is None and (after := rows[-1][0]) >= last):
            return


def _rename(tx: Tx, erasure: Erasure, rows: list[tuple[int, str | None, list[str] | None]]) -> None:
    renamed, retagged, numbers = [], [], []
    for number, user, tags in rows:
        new_user = user and erasure.pseudonym(user)
        new_tags = tags and [erasure.tag(tx, tag) for tag in tags]
        if (new_user, new_tags) != (user, tags):
            numbers.append(number)
            renamed.append({"id": number, "end_user": new_user, "tags": new_tags})
            pairs = zip(tags or (), new_tags or (), strict=True)
            retagged += [{"id": number, "old": old, "new": new} for old, new in pairs if old != new]
    if not renamed:
        return
    key = erasure.tenant.key
    mark = tx.plain.value("SELECT rolled_id FROM rollup_marks WHERE tenant = %s", [key])
    params = {"tenant": key, "rolled": as_array(number for number in numbers if number <= mark)}
    if empty := [place for *place, count in tx.plain.tuples(_SUBTRACT, params) if not count]:
        facets, values, days = (list(set(column)) for column in zip(*empty, strict=True))
        tx.plain.run(_DROP_EMPTY, {"tenant": key, "facets": facets, "values": values, "days": days})
    tx.plain.run(_RETAG, {"tenant": key, "tags": as_json(retagged)})
    tx.plain.run(_RENAME, {"tenant": key, "rows": as_json(renamed), "ids": as_array(numbers)})
    tx.plain.run(_ADD, params)
