"""The manual's recipes run, and what it lists is what exists."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from engine.payments.stripe_events import EVENT_TYPES
from engine.tenants import tenants
from portal.cli import main
from tests.harness import usd

ROOT = Path(__file__).parents[1]
RUNNERS = {
    "sh": ("curl", ["bash", "-e"]),
    "js": ("node", ["node", "--input-type=module"]),
    "python": (sys.executable, [sys.executable]),
}


def page(name):
    return (ROOT / "docs" / name).read_text()


@pytest.mark.parametrize("language", RUNNERS)
def test_each_recipe_bills_its_turn(site, language):
    needs, command = RUNNERS[language]
    if not shutil.which(needs):
        pytest.skip(f"{needs} is not installed")
    with site.staff() as tx:
        acme, _ = tenants.create(tx, "acme", "Acme")
    site.top_up(acme, "1")
    before = site.balance(acme)
    [recipe] = re.findall(rf"```{language}\n(.*?)```", page("api.md"), re.DOTALL)
    environment = site.environment | {"TURNLEDGER_URL": site.url, "TURNLEDGER_API_KEY": site.key}

    said = subprocess.run(command, input=recipe, env=environment, capture_output=True, text=True)

    assert ("0.006" in said.stdout, before - site.balance(acme)) == (True, usd("0.006")), (
        said.stderr
    )


def test_every_command_setting_and_stripe_event_is_in_the_manual():
    settings = re.findall(r'get\("(\w+)"\)', (ROOT / "portal" / "settings.py").read_text())
    assert [
        name for name in (*main.commands, *settings) if f"`{name}" not in page("production.md")
    ] == []
    rows = re.findall(r"^\| `([a-z_.]+\.)` \| (.*) \|$", page("payments.md"), re.MULTILINE)
    assert {start + end for start, ends in rows for end in re.findall(r"`(\w+)`", ends)} == set(
        EVENT_TYPES
    )


def test_no_link_between_pages_is_broken():
    pages = [ROOT / "README.md", ROOT / "client" / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        p.parent / to for p in pages for to in re.findall(r"\]\((?!http|#)([^)#]+)", p.read_text())
    ]
    assert len(links) > 20
    assert [link for link in links if not link.exists()] == []
