"""The second reference: pgledger, driven by pgbench with no HTTP at all.

Each wallet pays an account of its own, so that no shared account is a bottleneck.
"""

import re
import subprocess
from pathlib import Path

import psycopg

from portal.local import postgres_binaries

_PREPARE = """
    DROP TABLE IF EXISTS bench_pairs;
    TRUNCATE pgledger_entries, pgledger_transfers, pgledger_accounts CASCADE;
    CREATE TABLE bench_pairs AS SELECT n,
        (SELECT id FROM pgledger_create_account('wallet ' || n, 'USD')) AS wallet,
        (SELECT id FROM pgledger_create_account('revenue ' || n, 'USD')) AS revenue
    FROM generate_series(0, 999) n;
    ALTER TABLE bench_pairs ADD PRIMARY KEY (n);
    ANALYZE bench_pairs, pgledger_accounts"""
_SINGLE = """\\set n random(0, {last})
SELECT t.id FROM bench_pairs, pgledger_create_transfer(wallet, revenue, 0.0075) t WHERE n = :n"""
_BATCH = """SELECT id FROM pgledger_create_transfers(ARRAY(
    SELECT (wallet, revenue, 0.0075)::transfer_request
    FROM (SELECT floor(random() * ({last} + 1))::int AS n FROM generate_series(1, {batch})) picks
    JOIN bench_pairs USING (n)))"""


def prepare(url: str) -> None:
    with psycopg.connect(url) as connection:
        others = "SELECT count(*) FROM pgledger_accounts WHERE name !~ '^(wallet|revenue) [0-9]+$'"
        if connection.execute(others).fetchall()[0][0]:
            raise RuntimeError("the pgledger database has accounts of its own; give an empty one")
        connection.execute(_PREPARE)


def rate(url: str, folder: Path, seconds: int, wallets: int, batch: int) -> float:
    """Transfers a second."""
    script = folder / "pgledger.sql"
    script.write_text((_BATCH if batch else _SINGLE).format(last=wallets - 1, batch=batch) + ";\n")
    pgbench = max(postgres_binaries.installed().items())[1] / "pgbench"
    options = ["-n", "-M", "prepared", "-j2", f"-c{4 if batch else 32}", f"-T{seconds}"]
    said = subprocess.run(
        [pgbench, *options, "-f", script, url], capture_output=True, text=True, check=True
    )
    return float(re.findall(r"tps = ([\d.]+)", said.stdout)[0]) * (batch or 1)
