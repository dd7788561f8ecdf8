"""What follows from recent debits and must not slow them: alerts, seals, rollups, collection."""

import logging

from engine.billing import Billing
from engine.core import deployment
from engine.errors import Unavailable
from engine.metering import budgets
from engine.reporting import digest, rollups
from engine.tenants import alerts, tenants

log = logging.getLogger(__name__)


def catch_up(billing: Billing) -> bool:
    """Work through one bounded share of the new rows. True if more are left."""
    with billing.database.transaction() as tx:
        backlog = rollups.pending(tx)
        spans = rollups.within_one_fold(backlog)
        if not spans:
            return False
        currency, keys = deployment.load(tx).currency, [span.tenant for span in spans]
        for shard in tx.plain.shards(keys):
            alerts.watch_balances(tx, currency, shard)
        for key in tx.plain.column(
            "SELECT DISTINCT tenant FROM budgets WHERE tenant = ANY (%s)", [keys]
        ):
            budgets.watch(tx, currency, tenants.by_key(tx, key), billing.clock())
    # Apart from the alerts: a debit that raises the same alert would wait for this transaction.
    with billing.database.transaction() as tx:
        rollups.fold(tx, spans)
        digest.seal(tx, keys)
    return set(spans) != set(backlog)


def collect_unpaid(billing: Billing) -> None:
    """Money also becomes available when a hold ends, with no credit to set collection off."""
    with billing.database.transaction(read_only=True) as tx:
        keys = tx.plain.column(
            """SELECT DISTINCT tenant FROM unpaid_turns u JOIN wallets w USING (tenant)
               WHERE u.charge <= w.balance"""
        )
    for key in keys:
        try:
            with billing.database.transaction(by_key=True) as tx:
                tx.plain.run("SET LOCAL lock_timeout = '200ms'")
                billing.collect_unpaid(tx, tenants.by_key(tx, key))
        except Unavailable as error:
            log.warning("unpaid turns will be collected later: %s", error)
