"""The operator's figures across tenants. Read them in one staff snapshot."""

from dataclasses import dataclass
from datetime import date

from engine.core.database import Tx
from engine.core.plain_sql import as_json
from engine.money import Nanos
from engine.reporting import rollups

GROUPINGS = ("month", "model", "tenant")


@dataclass(frozen=True, slots=True)
class Revenue:
    """Meter events have a sale price and no provider cost."""

    key: str
    count: int
    estimates: int
    charge: Nanos
    cost: Nanos

    @property
    def margin(self) -> Nanos:
        return self.charge - self.cost


class Report:
    """Months are each tenant's own, by when the usage occurred."""

    def __init__(self, tx: Tx) -> None:
        self._tx = tx
        self._unrolled = as_json(rollups.revenue_rows(rollups.revenue(tx, rollups.pending(tx))))

    def by(
        self, grouping: str, month: date | None = None, limit: int | None = None
    ) -> list[Revenue]:
        """Months newest first; models and tenants by revenue."""
        key = "to_char(month, 'YYYY-MM')" if grouping == "month" else "key"
        rows = self._tx.plain.tuples(
            f"""SELECT {key}, sum(count), sum(estimates), sum(charge), sum(cost) FROM (
                    SELECT * FROM revenue_rollups UNION ALL
                    SELECT * FROM json_populate_recordset(NULL::revenue_rollups, %(unrolled)s)) r
                WHERE grouping = %(grouping)s {"AND month = %(month)s" if month else ""}
                GROUP BY 1 ORDER BY {"1 DESC" if grouping == "month" else "4 DESC, 1"}
                LIMIT %(limit)s""",
            {
                "unrolled": self._unrolled,
                "grouping": "tenant" if grouping == "tenant" else "model",
                "month": month,
                "limit": limit,
            },
        )
        if grouping == "tenant":
            keys = [int(row[0]) for row in rows]
            names = dict(
                self._tx.plain.tuples(
                    "SELECT tenant, id FROM tenants WHERE tenant = ANY (%s)", [keys]
                )
            )
            rows = [(names[int(row[0])], *row[1:]) for row in rows]
        return [Revenue(*row) for row in rows]


@dataclass(frozen=True, slots=True)
class Takings:
    """Top-ups confirmed in a UTC month: credit = cash + promotions. Tax is neither."""

    month: date
    cash: Nanos
    promotions: Nanos
    tax: Nanos
    reversed: Nanos


def takings(tx: Tx) -> list[Takings]:
    rows = tx.plain.tuples(
        """SELECT date_trunc('month', p.confirmed_at AT TIME ZONE 'UTC')::date,
                  sum(p.paid - p.tax), sum(p.discount), sum(p.tax),
                  coalesce(sum(t.refunded + t.disputed), 0)
           FROM payments p LEFT JOIN topups t
               ON t.tenant = p.tenant AND t.id = p.topup_id AND t.refunded + t.disputed > 0
           GROUP BY 1 ORDER BY 1 DESC"""
    )
    return [Takings(*row) for row in rows]


@dataclass(frozen=True, slots=True)
class Position:
    unspent: Nanos
    overdrawn: Nanos
    unpaid: Nanos
    unbilled: Nanos


def position(tx: Tx) -> Position:
    [(unspent, overdrawn, accrued)] = tx.plain.tuples(
        """SELECT coalesce(sum(greatest(balance, 0)), 0), coalesce(-sum(least(balance, 0)), 0),
                  coalesce(sum(accrued), 0) FROM wallets"""
    )
    unpaid = tx.plain.value("SELECT coalesce(sum(charge), 0) FROM unpaid_turns")
    invoiced = tx.plain.value("SELECT coalesce(sum(total), 0) FROM invoices")
    return Position(unspent, overdrawn, unpaid, accrued - invoiced)
