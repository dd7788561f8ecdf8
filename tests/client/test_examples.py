"""The example apps and the manual's recipes run as written, each in a process of its own."""

import re
import sys
import tomllib
from decimal import Decimal
from pathlib import Path

import pytest

from examples.mock_provider import ANSWER
from tests.client.apps import CLAUDE, GEMINI, GPT
from tests.harness import run_cli

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
EXTRAS = tomllib.loads((ROOT / "client/pyproject.toml").read_text())["project"][
    "optional-dependencies"
]
SECTIONS = (ROOT / "docs/stacks.md").read_text().split("\n## ")[1:]
RECIPES = {
    section.partition("\n")[0]: recipe[1]
    for section in SECTIONS
    if (recipe := re.search(r"```python\n(.*?)```", section, re.S))
}
CHARGES = {"Who pays": [GPT] * 2, "google-genai": [GEMINI], "LiteLLM": [CLAUDE]}


@pytest.mark.parametrize("extra", EXTRAS)
def test_each_extras_example_bills_its_agent_or_exits_1(extra, site, account, environment):
    app = ROOT / "examples" / f"{extra.replace('-', '_')}_app.py"
    charge = GEMINI if extra == "google" else GPT

    paid = run_cli(environment(), app, account.id, program=sys.executable)
    refused = run_cli(environment(), app, site.tenant().id, program=sys.executable)

    assert (paid.returncode, paid.stderr, account.charges()) == (0, "", [charge] * 2)
    assert paid.stdout.startswith(f"{ANSWER}\nCharged {account.id} {2 * Decimal(charge)} ")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert refused.stderr.splitlines()[-1].startswith("Refused: ")


@pytest.mark.parametrize("section", RECIPES)
def test_each_recipe_bills_its_calls(section, account, environment):
    recipe = RECIPES[section].replace("acme", account.id)

    ran = run_cli(environment(), "-c", recipe, program=sys.executable)

    assert (ANSWER in ran.stdout, ran.stderr) == (True, "")
    assert account.charges() == CHARGES.get(section, [GPT])
