"""Rates in SQL, for a usage row `u`. Exports and `verify` work through millions of rows."""

from engine.pricing.counts import MAIN

# The provider's rate for the extra line `x`, from its card `xr`, and the rate that it replaces.
EXTRA_RATE = "coalesce((xr.others ->> x.kind)::numeric, {})".format(
    "CASE x.kind " + " ".join(f"WHEN '{kind}' THEN xr.{kind}" for kind in MAIN) + " END"
)
REPLACED_RATE = (
    "CASE x.within " + " ".join(f"WHEN '{kind}' THEN xr.{kind}" for kind in MAIN) + " ELSE 0 END"
)
EXTRA_LINES = """
    jsonb_to_recordset(u.extras) AS x (kind text, count bigint, rate_id int, within text, model text)
    JOIN price_rates xr ON xr.id = x.rate_id"""


def exchange(card: str) -> str:
    return f"CASE WHEN {card}.usd THEN coalesce(u.per_usd, 1) ELSE 1 END"
