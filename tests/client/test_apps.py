"""Whole apps in child processes, with default settings: killed, exiting, forked and documented."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from examples.mock_provider import ANSWER, Script
from tests.client.apps import CLAUDE, GPT
from tests.harness import eventually, run_cli

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
_START = """
import asyncio, os, sys
from turnledger_client import Turnledger
ledger, tenant, hi = Turnledger(), sys.argv[1], [{"role": "user", "content": "Hi"}]
"""
OPENAI = f"""{_START}
import openai
client = ledger.wrap(openai.OpenAI(), tenant)
def ask(**more): return client.chat.completions.create(model="gpt-4o", messages=hi, **more)
"""
ASYNC_ANTHROPIC = f"""{_START}
import anthropic
client = ledger.wrap(anthropic.AsyncAnthropic(), tenant)
def ask(**more):
    return client.messages.create(model="claude-sonnet-4-6", max_tokens=500, messages=hi, **more)
"""


@contextmanager
def app(source, account, environment):
    command = [sys.executable, "-c", source, account.id]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as child:
        try:
            yield child
        finally:
            child.kill()


@pytest.mark.parametrize(
    ("source", "charge"),
    [(f"{OPENAI}ask()", GPT), (f"{ASYNC_ANTHROPIC}asyncio.run(ask())", CLAUDE)],
    ids=["openai", "anthropic"],
)
def test_an_app_killed_after_the_answer_is_billed_once(
    source, charge, new_ledger, gateway, account, environment
):
    gateway.refusing = "/v1/turns"
    with app(f"{source}\ninput()", account, environment(TURNLEDGER_URL=gateway.url)) as child:
        eventually(lambda: gateway.bodies("/v1/turns"))
    assert (child.returncode, account.usage()) == (-signal.SIGKILL, [])
    gateway.refusing = None

    ledger = new_ledger(gateway.url)

    eventually(lambda: not ledger.spool.entries())
    assert account.charges() == [charge]


def test_an_app_killed_in_mid_stream_is_not_free(ledger, account, environment, provider, pause):
    provider.scripts.append(Script(pause=pause))
    source = f"{OPENAI}for chunk in ask(stream=True): print('chunk', flush=True)"

    with app(source, account, environment()) as child:
        assert child.stdout.readline() == "chunk\n"
        assert (ledger.flush(), account.usage()) == (True, [])

    assert (ledger.flush(), account.charges()) == (True, ["~0.001"])


@pytest.mark.parametrize(
    ("source", "charge"),
    [
        (f"{OPENAI}stream = ask(stream=True)\n", GPT),
        (f"{ASYNC_ANTHROPIC}async def main(): return await ask(stream=True)\n", CLAUDE),
    ],
    ids=["sync", "async"],
)
def test_an_app_that_exits_drains_first(source, charge, account, environment, provider, pause):
    provider.scripts.append(Script(pause=pause))
    # The provider goes on only once the exit has abandoned the stream.
    announce = """
from turnledger_client.drains import Drain
abandon = Drain.abandon
Drain.abandon = lambda drain: (abandon(drain), print("leaving", flush=True))
if "main" in globals(): stream = asyncio.run(main())
"""
    with app(source + announce, account, environment()) as child:
        assert child.stdout.readline() == "leaving\n"
        pause.set()
        assert child.wait(60) == 0

    assert account.charges() == [charge]


def test_forked_workers_share_a_client(account, environment):
    source = f"""{_START}
def work(name):
    for n in range(10):
        assert ledger.event(tenant, f"{{name}}-{{n}}", event_type="page", units=1).duplicate is False
work("before")
child = os.fork()
work(os.getpid())
sys.exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    with app(source, account, environment()) as child:
        assert child.wait(60) == 0

    assert account.charges() == ["0.01"] * 30


def test_the_readme_example_runs(account, environment):
    example = re.search(r"```python\n(.*?)```", (ROOT / "client/README.md").read_text(), re.S)[1]

    ran = run_cli(environment(), "-c", example.replace("acme", account.id), program=sys.executable)

    assert (ran.stdout, ran.stderr, account.charges()) == (f"{ANSWER}\n", "", [GPT])


def test_the_example_chat_runs(account, environment):
    chat = ROOT / "examples/chat.py"

    ran = run_cli(environment(), chat, account.id, stdin="Hi\n\nAgain\n", program=sys.executable)

    assert (ran.stdout.count(ANSWER), ran.stderr, account.charges()) == (2, "", [GPT] * 2)


def test_the_client_installs_and_works_alone(account, environment, tmp_path):
    def run(program, *args):
        variables = {k: v for k, v in environment().items() if k != "PYTHONPATH"}
        ran = run_cli(variables, *args, program=os.fspath(program), cwd=tmp_path)
        assert ran.returncode == 0, ran.stderr
        return ran.stdout

    uv, python = Path(sys.executable).with_name("uv"), tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, ROOT / "client")
    run(uv, "venv", "--python", sys.executable, "venv")
    run(uv, "pip", "install", "--offline", "--python", python, *tmp_path.glob("*.whl"))

    assert run(uv, "pip", "freeze", "--python", python).count("\n") == 1
    assert list(tmp_path.glob("venv/lib/*/site-packages/turnledger_client/py.typed"))
    run(python, "-c", f"{_START}ledger.event(tenant, 'a', event_type='page', units=1)", account.id)
    assert account.charges() == ["0.01"]
    assert run(python.with_name("turnledger-spool"), "list") == ""
