"""The operator's figures across tenants. Read them in one staff snapshot."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any

from sqlalchemy import ColumnElement, Date, cast, func, select

from engine.core.database import Tx
from engine.core.models.corrections import Correction, CorrectionSum
from engine.core.models.guard import UnpaidTurn
from engine.core.models.invoices import Collection, Invoice
from engine.core.models.payments import Payment, Purpose, Topup
from engine.core.models.tenants import Tenant, Wallet
from engine.core.plain_sql import as_array, as_json
from engine.core.queries import among
from engine.money import Nanos
from engine.pricing.book import Edition
from engine.reporting import model_names, rollups

_FIGURES = "sum(count), sum(estimates), sum(charge), sum(cost), sum(metered)"
_TENANTS_IN_MONTH = "revenue_rollups WHERE grouping = 'tenant' AND month = %(month)s"


@dataclass(frozen=True, slots=True)
class Revenue:
    """Net of corrections. `metered` is the part of `charge` that is from meters, whose cost is
    not known, so margin leaves it out."""

    key: str
    count: int
    estimates: int
    charge: Nanos
    cost: Nanos
    metered: Nanos

    @property
    def from_models(self) -> Nanos:
        return self.charge - self.metered

    @property
    def has_margin(self) -> bool:
        return bool(self.from_models or self.cost)

    @property
    def margin(self) -> Nanos:
        return self.from_models - self.cost


class RevenueReader:
    """Months are each tenant's own, by when the usage occurred. What is not rolled up yet is read
    once, for all the questions that follow: everyone's, unless these are only about some tenants."""

    def __init__(self, tx: Tx, tenant_keys: Sequence[int] | None = None) -> None:
        self._tx, self._tenant_keys = tx, tenant_keys

    @cached_property
    def _unrolled(self) -> dict[rollups.RevenueKey, list[int]]:
        return rollups.revenue(self._tx, rollups.pending(self._tx, self._tenant_keys))

    def by_month(self) -> list[Revenue]:
        """Newest first."""
        rows = self._sums("model", f"to_char(month, 'YYYY-MM'), {_FIGURES}", order="1 DESC")
        return [Revenue(*row) for row in rows]

    def by_model(self, book: Edition, month: date | None) -> list[Revenue]:
        """Largest first, with all of a model's spellings as one."""
        spelt = [Revenue(*row) for row in self._sums("model", f"key, {_FIGURES}", month)]
        names = model_names.across_tenants(self._tx, book, (row.key for row in spelt))
        return sorted(_renamed(spelt, names.__getitem__), key=lambda row: (-row.charge, row.key))

    def by_tenant(
        self, month: date | None, offset: int = 0, limit: int | None = None
    ) -> list[Revenue]:
        """Largest first, under each tenant's id."""
        only = list(self.spending(month, offset + limit)) if month and limit else None
        order = f"sum(charge) DESC, 1 OFFSET {offset:d} LIMIT {'ALL' if limit is None else limit}"
        rows = self._sums("tenant", f"key, {_FIGURES}", month, order=order, only=only)
        named = select(Tenant.key, Tenant.id).where(among(Tenant.key, (int(r[0]) for r in rows)))
        ids = dict(self._tx.execute(named).all())
        return [Revenue(ids[int(key)], *figures) for key, *figures in rows]

    def spending(self, month: date, count: int, *, least: bool = False) -> dict[int, Nanos]:
        """What the `count` tenants that spent most, or `least`, spent in a month. It has all that
        are tied with one of them, and may have others. Those with no usage are left to `idle`."""
        corrected = select(CorrectionSum.tenant_key).where(CorrectionSum.month == month).distinct()
        changed = {*self._tx.scalars(corrected), *self._not_rolled_up(month)}
        # Each tenant whose figure has changed since it was rolled up may make room for another.
        rolled = self._tx.plain.tuples(
            f"""SELECT key::int, charge FROM {_TENANTS_IN_MONTH}
                ORDER BY charge {"ASC" if least else "DESC"}
                FETCH FIRST {rollups.few("count")} ROWS WITH TIES""",
            {"month": month, "count": count + len(changed)},
        )
        return dict(rolled) | self.charges(month, list(changed))

    def idle(self, month: date, count: int) -> list[int]:
        """The first tenants, by id, that have no usage in a month."""
        # A full join reads each side once. Any other would seek through all the month's rows for
        # each tenant, since row security keeps the cast out of an index.
        return self._tx.plain.column(
            f"""SELECT tenant FROM (SELECT tenant, id FROM tenants OFFSET 0) everyone FULL JOIN (
                    SELECT key::int FROM {_TENANTS_IN_MONTH}
                    UNION ALL SELECT unnest(%(active)s::int[])) active (key) ON tenant = key
                WHERE key IS NULL ORDER BY id LIMIT %(count)s""",
            {"month": month, "active": as_array(self._not_rolled_up(month)), "count": count},
        )

    def _not_rolled_up(self, month: date) -> list[int]:
        return [int(key) for by, of, key in self._unrolled if (by, of) == ("tenant", month)]

    def charges(self, month: date, tenant_keys: Sequence[int]) -> dict[int, Nanos]:
        """What these tenants spent in a month."""
        rows = (
            self._sums("tenant", "key, sum(charge)", month, only=tenant_keys) if tenant_keys else []
        )
        return {int(key): charge for key, charge in rows}

    def _sums(
        self,
        grouping: str,
        columns: str,
        month: date | None = None,
        *,
        order: str = "1",
        only: Sequence[int] | None = None,
    ) -> list[Any]:
        """Grouped by the first of `columns`."""
        corrected = "item" if grouping == "model" else "tenant::text"
        unrolled = {key: sums for key, sums in self._unrolled.items() if key[0] == grouping}
        return self._tx.plain.tuples(
            f"""SELECT {columns} FROM (
                    SELECT * FROM revenue_rollups UNION ALL
                    SELECT * FROM json_populate_recordset(NULL::revenue_rollups, %(unrolled)s)
                    UNION ALL
                    SELECT %(grouping)s, month, {corrected}, 0, 0, -amount, -cost,
                           CASE WHEN item IN (SELECT event_type FROM meters) THEN -amount ELSE 0 END
                    FROM correction_sums) r
                WHERE grouping = %(grouping)s {"AND month = %(month)s" if month else ""}
                      {"" if only is None else "AND key = ANY (%(only)s::text[])"}
                GROUP BY 1 ORDER BY {order}""",
            {
                "unrolled": as_json(rollups.revenue_rows(unrolled)),
                "grouping": grouping,
                "month": month,
                "only": as_array(only or ()),
            },
        )


def _renamed(rows: list[Revenue], name_of: Callable[[str], str]) -> list[Revenue]:
    """Rows that come to share a name are added up."""
    figures: dict[str, list[tuple[int, int, Nanos, Nanos, Nanos]]] = defaultdict(list)
    for row in rows:
        figures[name_of(row.key)].append(
            (row.count, row.estimates, row.charge, row.cost, row.metered)
        )
    return [Revenue(name, *map(sum, zip(*each, strict=True))) for name, each in figures.items()]


@dataclass(frozen=True, slots=True)
class Takings:
    """Top-ups confirmed in a UTC month: credit = cash + promotions + moved in + corrections.

    Tax is none of these.
    """

    month: date
    cash: Nanos
    promotions: Nanos
    tax: Nanos
    reversed: Nanos
    moved_in: Nanos
    corrections: Nanos


def takings(tx: Tx) -> list[Takings]:
    in_utc = func.timezone("UTC", Payment.confirmed_at)
    month = cast(func.date_trunc("month", in_utc), Date).label("month")
    undone = Topup.refunded + Topup.disputed

    def unpaid_for(*purposes: Purpose) -> ColumnElement[Nanos]:
        return func.coalesce(func.sum(Payment.discount).filter(Topup.purpose.in_(purposes)), 0)

    sums = select(
        month,
        func.sum(Payment.paid - Payment.tax),
        unpaid_for(Purpose.PURCHASE, Purpose.PLAN),
        func.sum(Payment.tax),
        func.sum(undone),
        unpaid_for(Purpose.OPENING),
        unpaid_for(Purpose.CORRECTION),
    )
    by_month = sums.join_from(Payment, Topup).group_by(month).order_by(month.desc())
    return [Takings(*row) for row in tx.execute(by_month)]


@dataclass(frozen=True, slots=True)
class Position:
    unspent: Nanos
    overdrawn: Nanos
    unpaid: Nanos
    unbilled: Nanos
    outstanding: Nanos


_UNSPENT = func.sum(Wallet.balance).filter(Wallet.balance > 0)


def unspent_credit(tx: Tx) -> Nanos:
    return tx.scalar(select(_UNSPENT)) or 0


def position(tx: Tx) -> Position:
    in_wallets = select(
        _UNSPENT, func.sum(Wallet.balance).filter(Wallet.balance < 0), func.sum(Wallet.accrued)
    )
    unspent, overdrawn, accrued = (total or 0 for total in tx.execute(in_wallets).one())
    unpaid = tx.scalar(select(func.sum(UnpaidTurn.charge))) or 0
    invoiced = tx.scalar(select(func.sum(Invoice.amount_due))) or 0
    given_back = tx.scalar(select(func.sum(Correction.amount)).where(Correction.postpaid)) or 0
    left = func.sum(func.coalesce(Collection.remaining, Invoice.amount_due))
    unsettled = select(left).join_from(Collection, Invoice)
    outstanding = tx.scalar(unsettled.where(Collection.status.in_(("open", "failed")))) or 0
    return Position(unspent, -overdrawn, unpaid, accrued - given_back - invoiced, outstanding)


def tenant_names(tx: Tx) -> dict[str, str]:
    return dict(tx.execute(select(Tenant.id, Tenant.name)).all())
