"""Finding PostgreSQL's server programs. `./run` uses this before anything is installed."""

import glob
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

OLDEST = 15
_PLACES = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
    "/Applications/Postgres.app/Contents/Versions/*/bin",
)


def installed() -> dict[int, Path]:
    """The folder of each usable major version."""
    folders = [Path(folder) for place in _PLACES for folder in glob.glob(place)]
    if on_path := shutil.which("initdb"):
        folders.append(Path(on_path).resolve().parent)
    if chosen := os.environ.get("TURNLEDGER_POSTGRES_BIN"):
        folders = [Path(chosen)]
    found: dict[int, Path] = {}
    for folder in dict.fromkeys(folders):
        if (folder / "postgres").exists() and (folder / "initdb").exists():
            said = subprocess.run([folder / "postgres", "-V"], capture_output=True, text=True)
            if (version := re.search(r"\) (\d+)", said.stdout)) and int(version[1]) >= OLDEST:
                found.setdefault(int(version[1]), folder)
    return found


if __name__ == "__main__":
    sys.exit(0 if installed() else 1)
