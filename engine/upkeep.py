"""What follows from recent debits and must not slow them: rollups, seals, alerts, collection."""

import logging
from functools import partial

from sqlalchemy import func, select

from engine.billing import Billing
from engine.core import deployment, set_aside
from engine.core.models.guard import UnpaidTurn
from engine.core.models.tenants import Wallet
from engine.errors import Unavailable
from engine.metering import budget_alerts, unpaid
from engine.reporting import digest, rollups
from engine.reporting.rollups import Span
from engine.tenants import balance_alerts, tenants

ROLLUPS, COLLECTION = "rollups", unpaid.JOB
_NEW_ROWS = "the newest usage rows"

log = logging.getLogger(__name__)


def catch_up(billing: Billing) -> bool:
    """Work through one bounded share of the new rows. True if more are left."""
    with billing.database.transaction(read_only=True) as tx:
        noted = set_aside.noted(tx, ROLLUPS)
        backlog = [s for s in rollups.pending(tx) if not noted.get((s.tenant, _NEW_ROWS))]
    spans = rollups.within_one_fold(backlog)
    suspects = [span for span in spans if (span.tenant, _NEW_ROWS) in noted]
    try:
        _fold(billing, [span for span in spans if (span.tenant, _NEW_ROWS) not in noted])
    except Unavailable:
        raise
    except Exception:
        log.exception("the shared fold failed, so each tenant is folded alone")
        suspects = spans
    if suspects:
        set_aside.each(
            billing.database,
            ROLLUPS,
            suspects,
            lambda span: (span.tenant, _NEW_ROWS),
            lambda span: _fold(billing, [span]),
        )
    return set(spans) != set(backlog)


def _fold(billing: Billing, spans: list[Span]) -> None:
    if not spans:
        return
    by_key = {span.tenant: span for span in spans}
    with billing.database.transaction() as tx:
        rollups.fold(tx, spans)
        digest.seal(tx, list(by_key))
        currency = deployment.load(tx).currency
        balance_alerts.watch(tx, currency, by_key.keys())
        budget_alerts.watch(tx, currency, spans, billing.clock())


def collect_unpaid(billing: Billing) -> None:
    """Money also becomes available when a hold ends, with no credit to set collection off."""
    with billing.database.transaction() as tx:
        owing = tx.execute(
            select(Wallet.tenant_key, func.min(UnpaidTurn.charge) <= Wallet.balance)
            .join(UnpaidTurn, UnpaidTurn.tenant_key == Wallet.tenant_key)
            .group_by(Wallet.tenant_key, Wallet.balance)
        ).all()
        if not owing:
            return
        balance_alerts.watch(tx, deployment.load(tx).currency, [key for key, _ in owing])

    able = [key for key, covered in owing if covered]
    collect = partial(collect_unpaid_of, billing)
    set_aside.each(billing.database, COLLECTION, able, lambda key: (key, "all of them"), collect)


def collect_unpaid_of(billing: Billing, tenant_key: int) -> None:
    with billing.database.transaction(by_key=True) as tx:
        tx.execute(select(func.set_config("lock_timeout", "200ms", True)))
        billing.collect_unpaid(tx, tenants.by_key(tx, tenant_key))
