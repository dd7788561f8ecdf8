"""What an erasure would touch, and its steps in order. Each step is safe to run again."""

from collections.abc import Callable
from dataclasses import dataclass

from sqlalchemy import func, select

from engine.core import deployment
from engine.core.database import Database, Tx
from engine.core.models.books import Usage
from engine.core.models.guard import Budget, Hold
from engine.core.models.tenants import Tenant
from engine.erasure import records as books
from engine.erasure import usage
from engine.erasure.erasure import PSEUDONYM, Erasure
from engine.errors import Invalid
from engine.metering.budgets import EACH_USER, WHOLE_TENANT
from portal.accounts import audit_log
from portal.erasure import people, records
from portal.erasure.people import People


@dataclass(frozen=True, slots=True)
class Scope:
    """For a whole tenant, `usage_rows` counts all of its rows, since each is looked at."""

    usage_rows: int
    holds: int
    budgets: int
    people: People


def scope(tx: Tx, tenant: Tenant, user: str | None) -> Scope:
    if user is not None and (user in (WHOLE_TENANT, EACH_USER) or PSEUDONYM.fullmatch(user)):
        raise Invalid("--user must be the id of one end user, as your app sends it")

    def count(model: type[Usage | Hold | Budget]) -> int:
        theirs = select(func.count()).where(model.tenant_key == tenant.key)
        return tx.scalars(theirs.where(model.end_user == user) if user else theirs).one()

    members = People([], []) if user else people.of_tenant(tx, tenant)
    return Scope(count(Usage), count(Hold), count(Budget), members)


def erase(
    database: Database,
    actor: str,
    tenant: Tenant,
    user: str | None,
    members: People,
    progress: Callable[[int], object],
) -> str:
    """Returns the pseudonym of the end user, or else the tenant's new name."""
    erasure = Erasure.begin(database, tenant, user, progress)
    if user is None:
        people.end_access(erasure, members)
        books.erase_payment_details(erasure, members.emails)
    books.erase_guard(erasure)
    usage.erase(erasure)
    books.erase_alerts(erasure, members.emails)
    records.erase_outbox(erasure, members.emails)
    if user is None:
        people.erase(erasure, members)
        with database.transaction(read_only=True) as tx:
            sandbox = deployment.load(tx).sandbox
        if sandbox:
            records.erase_stand_in(erasure)
    # The audit log and the tenant's own row go last: they tell a second run whom to look for.
    records.erase_audit_log(erasure, members.emails)
    pseudonym = erasure.pseudonym(user or tenant.name)
    with erasure.batch() as tx:
        if user is None:
            row = tx.get_one(Tenant, tenant.key)
            row.name, row.email = pseudonym, None
        whom = f"The end user who is now {pseudonym}" if user else "Everyone at the tenant"
        audit_log.record(tx, actor, "erased", tenant.key, whom)
        erasure.finish(tx)
    if user is None:
        # Until the name changed, the worker could queue an email with it.
        records.erase_outbox(erasure, members.emails)
    return pseudonym
