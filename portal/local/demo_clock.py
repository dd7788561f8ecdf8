"""Dates the demo's sample rows in the past, so that its ledger reads like months of use.

While it runs, triggers in the demo's own database set the times of new tenants, top-ups and ledger
entries. No row is rewritten and no amount is touched: the debit and settlement run as they always
do. A usage row keeps the true time of its arrival, which the schema lets nobody choose.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime

from engine.admin.owner import as_owner

_INSTALL = """
CREATE SCHEMA demo_clock;
CREATE TABLE demo_clock.hands AS SELECT now() AS at;

CREATE FUNCTION demo_clock.stamp() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, public, pg_temp AS $$
DECLARE
    clock timestamptz := (SELECT at FROM demo_clock.hands);
BEGIN
    CASE TG_TABLE_NAME
    WHEN 'ledger_entries' THEN
        NEW.posted_at := greatest(
            clock,
            (SELECT least(occurred_at + interval '2 s', recorded_at) FROM usage_events
             WHERE tenant = NEW.tenant AND id = NEW.usage_id),
            (SELECT posted_at FROM ledger_entries WHERE tenant = NEW.tenant ORDER BY id DESC LIMIT 1));
    WHEN 'payments' THEN
        NEW.confirmed_at := clock;
    ELSE
        NEW.created_at := clock;
    END CASE;
    RETURN NEW;
END $$;
"""
_TABLES = ("tenants", "topups", "payments", "ledger_entries")
_REMOVE = "DROP SCHEMA IF EXISTS demo_clock CASCADE"


@contextmanager
def running(owner_url: str) -> Iterator[Callable[[datetime], None]]:
    """Yields a function that sets the clock."""

    def run(sql: str, *params: object) -> None:
        with as_owner(owner_url) as tx:
            tx.plain.run(sql, params or None)

    run(_REMOVE)
    run(_INSTALL)
    try:
        # One table at a time, so that this cannot deadlock with the worker.
        for table in _TABLES:
            run(f"""CREATE TRIGGER demo_clock BEFORE INSERT ON {table}
                    FOR EACH ROW EXECUTE FUNCTION demo_clock.stamp()""")
        yield lambda at: run("UPDATE demo_clock.hands SET at = %s", at)
    finally:
        for table in _TABLES:
            run(f"DROP TRIGGER IF EXISTS demo_clock ON {table}")
        run(_REMOVE)
