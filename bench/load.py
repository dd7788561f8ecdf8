"""Load over HTTP, from wrk. Only turns that were billed count."""

import re
import secrets
import subprocess
from pathlib import Path

import psycopg

_SCRIPTS = Path(__file__).parent


def _billed(database_url: str) -> int:
    with psycopg.connect(database_url) as connection:
        return int(connection.execute("SELECT sum(last_seq) FROM wallets").fetchall()[0][0])


def rate(
    url: str,
    key: str,
    database_url: str,
    seconds: int,
    *,
    kind: str = "tokens",
    wallets: int = 1000,
    batch: int = 0,
) -> float:
    """Ledger entries written a second; for duplicates, which must write none, answers.

    The kind "calls" sends a hold before each turn.
    """
    script, given = (
        ("calls", [wallets]) if kind == "calls" else ("requests", [kind, wallets, batch])
    )
    options = ["-t1", f"-c{4 if batch else 32}", f"-d{seconds}", "--timeout", "10"]
    options += ["-s", str(_SCRIPTS / f"{script}.lua")]
    arguments = map(str, (key, *given, secrets.randbits(48)))
    before = _billed(database_url)
    said = subprocess.run(
        ["wrk", *options, url, "--", *arguments], capture_output=True, text=True, check=True
    )
    billed = _billed(database_url) - before
    [(answered, microseconds)] = re.findall(r"answered (\d+) in (\d+)", said.stdout)
    answered = int(answered) * (batch or 1)
    if kind == "duplicates" and billed > 1000:
        raise RuntimeError("duplicates were billed")
    return (answered if kind == "duplicates" else min(billed, answered)) / int(microseconds) * 1e6
