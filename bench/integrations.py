"""The time that each integration adds to a call, and to the first token of a stream.

Three ways to make the same call take turns: bare, bare between a hold and a report that are posted
by hand, and metered. The last two differ by the integration's own work.
"""

import asyncio
import json
import os
import subprocess
import tempfile
import threading
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median
from typing import Any

from bench.setting import Setting, heading, row
from examples.mock_provider import OFFLINE, MockProvider, Script
from tests.client import litellm_proxy, stacks
from tests.harness import clean_environment
from turnledger_client import Turnledger
from turnledger_client.transport import Transport, encode

_WARM_UP_ROUNDS = 5
_STACKS = {
    "OpenAI SDK": (stacks.OpenAi, ("sync", "async")),
    "LangChain": (stacks.LangChain, ("sync", "async")),
    "pydantic-ai": (stacks.PydanticAi, ("async",)),
    "Agents SDK": (stacks.Agents, ("async",)),
    "google-genai": (stacks.Google, ("sync", "async")),
    "LiteLLM": (stacks.LiteLlm, ("sync", "async")),
}

# Makes one call, metered or not, and calls its second argument at the first piece of the answer.
Call = Callable[[bool, Callable[[], None]], Awaitable[None]]


class _Bench:
    def __init__(self, site: Any, provider: MockProvider, seconds: float) -> None:
        self.tenant: str = site.tenant("1000").id
        self._provider, self._seconds = provider, seconds
        self._transport = Transport(site.url, site.key, timeout_seconds=10, retries=0)

    async def compare(self, name: str, whole: Call, streamed: Call) -> None:
        _row(name, await self._medians(whole, False), await self._medians(streamed, True))

    async def _medians(self, call: Call, streamed: bool) -> list[float]:
        rounds: list[list[float]] = []
        deadline = time.monotonic() + self._seconds
        while len(rounds) < 4 * _WARM_UP_ROUNDS or time.monotonic() < deadline:
            ways = ("bare", "by hand", "metered")
            rounds.append([await self._time(call, way, streamed) for way in ways])
        return [median(times) for times in zip(*rounds[_WARM_UP_ROUNDS:], strict=True)]

    async def _time(self, call: Call, way: str, streamed: bool) -> float:
        turn = {"tenant": self.tenant, "event_id": str(uuid.uuid4())}
        turn |= {"provider": "openai", "model": "gpt-4o"}
        first_piece: list[float] = []
        # As with a real model, the rest of a stream comes later than its first token.
        resume = threading.Event()
        self._provider.scripts.append(Script(pause=resume if streamed else None, after=1))

        def at_first_piece() -> None:
            first_piece.append(time.perf_counter())
            resume.set()

        started = time.perf_counter()
        if way == "by hand":
            self._post("/v1/holds", turn, max_input_tokens=300, max_output_tokens=4096)
        await call(way == "metered", at_first_piece)
        if way == "by hand":
            self._post("/v1/turns", turn, usage={"prompt_tokens": 1000, "completion_tokens": 200})
        return (first_piece[0] if streamed else time.perf_counter()) - started

    def _post(self, path: str, turn: dict[str, str], **more: object) -> None:
        status, reply = self._transport.post(path, encode(turn | more))
        if status != 201:
            raise RuntimeError(f"{path} answered {status}: {reply}")


def _row(name: str, *measures: list[float]) -> None:
    cells = []
    for bare, by_hand, metered in measures:
        added, beyond = (metered - bare) * 1000, (metered - by_hand) * 1000
        cells += [f"{added:.1f} ms ({metered / bare:.1f}×)", f"{beyond:.2f} ms"]
    row(name, *cells)


async def _library(bench: _Bench, ledger: Turnledger, name: str, stack: Any, how: str) -> None:
    def block(metered: bool) -> AbstractContextManager[object]:
        return ledger.paying(bench.tenant) if metered else ledger.unbilled()

    async def whole(metered: bool, _: Callable[[], None]) -> None:
        with block(metered):
            stack.ask() if how == "sync" else await stack.aask()

    async def streamed(metered: bool, at_piece: Callable[[], None]) -> None:
        with block(metered):
            if how == "sync":
                for _ in filter(None, stack.stream()):
                    at_piece()
            else:
                async for text in stack.astream():
                    at_piece() if text else None

    await bench.compare(f"{name}, {how}", whole, streamed)


async def _proxy(bench: _Bench, site: Any, provider: MockProvider, folder: Path) -> None:
    def start(billed: bool) -> Any:
        own = Path(tempfile.mkdtemp(dir=folder))
        return litellm_proxy.running(own, provider, site.url, site.key, billed)

    with start(False) as bare, start(True) as billed:
        clients = [each.client(team_id=bench.tenant).chat.completions for each in (bare, billed)]
        request = {"model": "smart", "messages": [{"role": "user", "content": "Hi"}]}

        async def whole(metered: bool, _: Callable[[], None]) -> None:
            clients[metered].create(**request)

        async def streamed(metered: bool, at_piece: Callable[[], None]) -> None:
            for _ in clients[metered].create(**request, stream=True):
                at_piece()

        await bench.compare("LiteLLM proxy", whole, streamed)


def _typescript(tenant: str, site: Any, provider: MockProvider, seconds: float) -> None:
    package = Path(__file__).parents[1] / "client-js"
    subprocess.run([package / "node_modules/.bin/tsc"], cwd=package, check=True)
    script = ["scripts/bench.js", provider.url, tenant, str(seconds)]
    printed = subprocess.check_output(
        ["node", "--experimental-global-webcrypto", *script],
        cwd=package,
        env=clean_environment(TURNLEDGER_URL=site.url, TURNLEDGER_API_KEY=site.key),
    )
    _row("Vercel AI SDK", *json.loads(printed))


def run(setting: Setting) -> None:
    os.environ.update(OFFLINE)
    seconds = setting.seconds / 2

    async def all_in_python(bench: _Bench) -> None:
        for name, (kind, ways) in _STACKS.items():
            for how in ways:
                await _library(bench, ledger, name, kind(ledger, provider.url), how)
        await _proxy(bench, site, provider, setting.folder)

    with (
        setting.site() as site,
        MockProvider() as provider,
        Turnledger(site.url, site.key, spool_dir=setting.folder / "spool") as ledger,
    ):
        columns = ("Beyond the hold and report", "Added to the first token", "Beyond the hold")
        heading("Integration, at the median", "Added to a call", *columns)
        bench = _Bench(site, provider, seconds)
        asyncio.run(all_in_python(bench))
        _typescript(bench.tenant, site, provider, seconds)
