"""Which of a tenant's usage rows a list, a sum or an export is about."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal

from sqlalchemy import ColumnElement, Select, and_, any_, literal, select
from sqlalchemy.orm import QueryableAttribute

from engine.core.models.books import Usage, UsageTag
from engine.core.models.tenants import Tenant
from engine.core.periods import DAY, start_of
from engine.money import Nanos
from engine.reporting.rollups import FLAGS

FIRST_DAY, LAST_DAY = date(2000, 1, 1), date(2999, 12, 31)
# No end user has this name, so it stands for the usage that names none.
NO_USER = ""


@dataclass(frozen=True, slots=True)
class Claim:
    """The rows of one invoice line: those of its month and item, numbered in this range."""

    after: int
    upto: int
    unit_price: Decimal | None
    count: int
    amount: Nanos


@dataclass(frozen=True, slots=True)
class Filter:
    """Dates are the tenant's, both included. `items` are models and meters as rows spell them."""

    start: date | None = None
    end: date | None = None
    items: tuple[str, ...] | None = None
    metered: bool | None = None
    user: str | None = None
    tag: str | None = None
    estimated: bool | None = None
    late: bool | None = None
    postpaid: bool | None = None
    event_id: str | None = None
    claim: Claim | None = None
    # It changes only how the rows are found. `usage.by_shortest_index` sets it.
    tag_leads: bool = True

    @property
    def since(self) -> date:
        return min(max(self.start or FIRST_DAY, FIRST_DAY), LAST_DAY)

    @property
    def until(self) -> date:
        """The first day after the last."""
        return min(max(self.end or LAST_DAY, FIRST_DAY), LAST_DAY) + DAY

    @property
    def flags(self) -> dict[str, bool]:
        """Those that it asks about, by their names in the rollups."""
        return {flag: asked for flag in FLAGS if (asked := getattr(self, flag)) is not None}

    @property
    def lead(self) -> type[Usage] | type[UsageTag]:
        """The table whose index has the matching rows in order of time."""
        by_tag = self.tag is not None and self.tag_leads and self.event_id is None
        return UsageTag if by_tag else Usage

    def matching(self, tenant: Tenant) -> Select[Usage]:
        """The rows, in no order."""
        lead = self.lead
        rows = select(Usage).where(
            Usage.tenant_key == tenant.key,
            lead.occurred_at >= start_of(self.since, tenant.zone),
            lead.occurred_at < start_of(self.until, tenant.zone),
            *self._conditions(),
        )
        if lead is UsageTag:
            tagged = and_(UsageTag.tenant_key == Usage.tenant_key, UsageTag.id == Usage.id)
            rows = rows.join(UsageTag, tagged)
            return rows.where(UsageTag.tenant_key == tenant.key, UsageTag.tag == self.tag)
        return rows if self.tag is None else rows.where(literal(self.tag) == any_(Usage.tags))

    def _conditions(self) -> list[ColumnElement[bool]]:
        where = []
        if self.items is not None:
            # Only plain equality lets the index by item return its rows in order of time.
            one = len(self.items) == 1
            several = any_(literal(list(self.items), Usage.tags.type))
            where.append(Usage.item == (self.items[0] if one else several))
        if self.user is not None:
            where.append(Usage.end_user == (self.user or None))
        if self.event_id is not None:
            where.append(Usage.event_id == self.event_id)
        for wanted, condition in [
            (self.metered, Usage.meter_id.is_not(None)),
            (self.estimated, and_(Usage.estimated)),
            (self.late, and_(Usage.late)),
            (self.postpaid, Usage.accrual_id.is_not(None)),
        ]:
            if wanted is not None:
                where.append(condition if wanted else ~condition)
        if self.claim is not None:
            where.append(off_index(Usage.id).between(self.claim.after + 1, self.claim.upto))
            where.append(Usage.unit_price.is_not_distinct_from(self.claim.unit_price))
        return where


def off_index(number: QueryableAttribute[int]) -> ColumnElement[int]:
    """The same number, which no index matches. A bound on it then cannot draw the planner to the
    index by number, where it would read and sort the tenant's whole history."""
    return number + 0
