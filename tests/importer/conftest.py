from datetime import timedelta

import pytest
from click.testing import CliRunner

from engine.core.periods import utcnow
from portal.cli import main

# Recent enough to bill, and with a day that cannot be taken for a month.
DAY = (utcnow() - timedelta(days=45)).replace(day=20, hour=14, minute=5, second=0, microsecond=0)


def totals(result):
    return dict(line.split(": ") for line in result.stdout.splitlines())


@pytest.fixture
def importing(site, tmp_path):
    """Runs the command in this process, on `usage.csv` with the given content or on a path."""

    def run(content, *args, name="usage.csv", url=None, key=None):
        path = content
        if isinstance(content, str | bytes):
            path = tmp_path / name
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        environment = {
            "TURNLEDGER_URL": url or site.url,
            "TURNLEDGER_API_KEY": site.key if key is None else key,
            "NO_PROXY": "127.0.0.1",
        }
        command = ["import", str(path), *map(str, args)]
        return CliRunner().invoke(main, command, env=environment, catch_exceptions=False)

    return run
