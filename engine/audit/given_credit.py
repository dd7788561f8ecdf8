"""`verify`'s check of the credit that no money paid for: corrections and opening balances."""

_CORRECTIONS = """
    SELECT coalesce(c.id, r.correction_id), CASE
        WHEN c.id IS NULL THEN 'is missing, though rows name it'
        WHEN r.excessive THEN 'gives back more than a row was charged'
        ELSE 'is not the sum of its rows' END
    FROM (SELECT * FROM corrections WHERE tenant = %(tenant)s::int) c
    FULL JOIN (
        SELECT correction_id, count(*) AS count, sum(r.amount) AS amount,
               bool_or(r.amount > coalesce(u.charge, 0)) AS excessive
        FROM corrected_rows r LEFT JOIN usage_events u ON u.tenant = r.tenant AND u.id = r.usage_id
        WHERE r.tenant = %(tenant)s::int GROUP BY 1
    ) r ON r.correction_id = c.id
    WHERE (c.count = r.count AND c.amount = r.amount AND NOT r.excessive AND c.amount = (
        SELECT sum(amount) FROM correction_sums s
        WHERE s.tenant = %(tenant)s::int AND s.correction_id = c.id)) IS NOT TRUE
    LIMIT 1"""

_TOPUPS = """
    SELECT t.id, CASE t.purpose WHEN 'opening' THEN 'is an opening balance but not the first entry'
        ELSE 'is not what its correction gives back' END
    FROM topups t LEFT JOIN corrections c ON c.tenant = t.tenant AND c.topup_id = t.id
    WHERE t.tenant = %(tenant)s::int AND CASE t.purpose
        WHEN 'opening' THEN EXISTS (
            SELECT FROM ledger_entries e WHERE e.tenant = %(tenant)s::int AND e.topup_id = t.id
                AND e.kind = 'topup' AND e.seq > 1)
        WHEN 'correction' THEN
            (t.amount IN (ceil(c.amount * 1e-7) * 1e7, ceil(c.amount * 1e-9) * 1e9)) IS NOT TRUE
        ELSE c.id IS NOT NULL END
    LIMIT 1"""


# Each gives the id at fault, and what is wrong with it.
CHECKS = (_CORRECTIONS, _TOPUPS)
