"""The TypeScript package: its types, linter and tests, and its tarball in an app of its own."""

import json
import re
from pathlib import Path

import pytest

from examples.mock_provider import ANSWER
from portal.api.openapi import document
from tests.client.apps import GPT
from tests.harness import free_port, run_cli

pytestmark = pytest.mark.slow

PACKAGE = Path(__file__).parents[2] / "client-js"


@pytest.fixture
def run(environment, provider):
    assert (PACKAGE / "node_modules").exists(), "`./run test --all` installs the package's tools"
    variables = environment(
        MOCK_PROVIDER_URL=provider.url,
        NOWHERE_URL=f"http://127.0.0.1:{free_port()}",
    )

    def run(program, *args, cwd=PACKAGE, stdin=None):
        ran = run_cli(variables, *args, program=program, cwd=cwd, stdin=stdin)
        assert ran.returncode == 0, ran.stdout[-6000:] + ran.stderr
        return ran.stdout

    return run


def test_the_types_are_those_of_the_openapi_document(run):
    generated = run("node", "scripts/types.js", stdin=json.dumps(document()))

    assert generated == (PACKAGE / "src/schema.ts").read_text(), "run `./run types`"


def test_the_linter_the_compiler_and_the_tests_pass(run):
    run("npm", "run", "lint")

    assert re.search(r"pass [1-9]\d+\n. fail 0\n", run("npm", "test"))


def test_the_lock_file_names_no_registry():
    packages = json.loads((PACKAGE / "package-lock.json").read_text())["packages"]

    assert [name for name, package in packages.items() if "resolved" in package] == []


def test_the_tarball_installs_alone_and_runs_the_readmes_recipes(run, account, tmp_path):
    run("npm", "pack", "--pack-destination", tmp_path)
    (tmp_path / "package.json").write_text('{"type": "module"}')
    run("npm", "install", "--offline", "--no-audit", *tmp_path.glob("*.tgz"), cwd=tmp_path)
    modules = tmp_path / "node_modules"
    assert [path.name for path in modules.glob("[!.]*")] == ["turnledger-client"]

    for name in ("ai", "@ai-sdk"):
        (modules / name).symlink_to(PACKAGE / "node_modules" / name)
    recipes = re.findall(r"```ts\n(.*?)```", (PACKAGE / "README.md").read_text(), re.S)
    for number, recipe in enumerate(recipes):
        (tmp_path / f"recipe{number}.ts").write_text(recipe.replace("acme", account.id))
    options = [
        "--ignoreConfig",
        "--strict",
        "--skipLibCheck",
        "--module",
        "nodenext",
        "--target",
        "es2022",
    ]
    run(PACKAGE / "node_modules/typescript-7/bin/tsc", *options, *tmp_path.glob("*.ts"))
    said = [run("node", f"recipe{number}.js", cwd=tmp_path) for number in range(len(recipes))]

    assert (said[0], "billed" in said[1], account.charges()) == (f"{ANSWER}\n", True, [GPT] * 2)
