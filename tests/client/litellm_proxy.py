"""Runs the real LiteLLM proxy from its own virtual environment, configured as the manual says."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
import requests
import yaml

from examples.mock_provider import OFFLINE
from tests.client.apps import MESSAGES
from tests.harness import clean_environment, eventually, free_port

ROOT = Path(__file__).parents[2]
LITELLM = Path(sys.prefix) / "litellm-proxy/bin/litellm"
# Stands in for the proxy's database of keys: a key is the hex of its own fields.
KEYS = """
import json
from litellm.proxy._types import UserAPIKeyAuth

async def look_up(request, api_key):
    return UserAPIKeyAuth(api_key=api_key, **json.loads(bytes.fromhex(api_key[3:])))
"""


def key(**fields):
    return f"sk-{json.dumps(fields).encode().hex()}"


class Proxy:
    def __init__(self, url, provider):
        self.url, self.provider = url, provider

    def client(self, **fields):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key(**fields), max_retries=0)

    def chat(self, team, model="smart", **more):
        create = self.client(team_id=team).chat.completions.create
        return create(model=model, messages=MESSAGES, **more)

    def is_ready(self):
        with suppress(requests.RequestException):
            return requests.get(f"{self.url}/health/liveliness", timeout=5).ok


def configuration(provider_url, billed):
    gpt = {"model": "openai/gpt-4o", "api_base": f"{provider_url}/v1", "api_key": "mock"}
    claude = {"model": "anthropic/claude-sonnet-4-6", "api_base": provider_url, "api_key": "mock"}
    deployments = {
        "smart": gpt | {"max_retries": 0},
        "spare": claude,
        "vectors": gpt | {"model": "openai/text-embedding-3-small"},
        "painter": gpt | {"model": "openai/gpt-image-1"},
        "unpriced": gpt | {"model": "openai/invented"},
    }
    manual = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/stacks.md").read_text(), re.S)[1]
    return (yaml.safe_load(manual) if billed else {}) | {
        "model_list": [{"model_name": n, "litellm_params": p} for n, p in deployments.items()],
        "router_settings": {
            "model_group_alias": {"best": "smart"},
            "fallbacks": [{"smart": ["spare"]}],
            "num_retries": 1,
            "retry_after": 0,
        },
        "general_settings": {
            "custom_auth": "keys.look_up",
            "master_key": f"sk-{os.urandom(24).hex()}",
        },
    }


@contextmanager
def running(folder, provider, turnledger_url, api_key, billed=True):
    assert LITELLM.exists(), "`./run test --all` installs the proxy"
    (folder / "keys.py").write_text(KEYS)
    (folder / "config.yaml").write_text(yaml.safe_dump(configuration(provider.url, billed)))
    environment = clean_environment(
        **OFFLINE,
        TURNLEDGER_URL=turnledger_url,
        TURNLEDGER_API_KEY=api_key,
        XDG_STATE_HOME=str(folder),
        ANTHROPIC_API_BASE=provider.url,
        ANTHROPIC_API_KEY="mock",
    )
    port = str(free_port())
    command = [LITELLM, "--config", folder / "config.yaml", "--host", "127.0.0.1", "--port", port]
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        proxy = Proxy(f"http://127.0.0.1:{port}", provider)
        eventually(lambda: process.poll() is not None or proxy.is_ready(), 180)
        assert process.poll() is None, (folder / "log").read_text()[-3000:]
        yield proxy
    finally:
        process.terminate()
        process.wait(90)
