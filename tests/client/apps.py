"""The real SDKs, called as an app calls them. One test body drives sync and async clients."""

import inspect
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anthropic
import openai

from tests.harness import usd

PROMPT = "a private prompt, of forty bytes in all."
MESSAGES = [{"role": "user", "content": PROMPT}]
# The mock's 1,000 tokens in and 200 out, at list prices.
GPT = "0.0045"  # gpt-4o: 2.50 and 10 a million
CLAUDE = "0.006"  # claude-sonnet-4-6: 3 and 15
GEMINI = "0.0008"  # gemini-2.5-flash: 0.30 and 2.50
_CLAUDE = {"model": "claude-sonnet-4-6", "messages": MESSAGES, "max_tokens": 500}


@dataclass(frozen=True)
class Endpoint:
    sdk: str
    path: str
    arguments: dict
    charge: str

    def client(self, url, is_async=False, **options):
        if self.sdk == "openai":
            kind, url = openai.AsyncOpenAI if is_async else openai.OpenAI, f"{url}/v1"
        else:
            kind = anthropic.AsyncAnthropic if is_async else anthropic.Anthropic
        return kind(base_url=url, api_key="mock", **options)

    def call(self, client, method="create", **more):
        for name in f"{self.path}.{method}".split("."):
            client = getattr(client, name)
        return client(**self.arguments | more)


CHAT = Endpoint("openai", "chat.completions", {"model": "gpt-4o", "messages": MESSAGES}, GPT)
RESPONSES = Endpoint("openai", "responses", {"model": "gpt-4o", "input": PROMPT}, GPT)
ANTHROPIC = Endpoint("anthropic", "messages", _CLAUDE, CLAUDE)
BETA = Endpoint("anthropic", "beta.messages", _CLAUDE, CLAUDE)
SDK_ERRORS = (openai.APIError, anthropic.APIError)


async def done(result):
    return await result if inspect.isawaitable(result) else result


async def read(stream):
    return [event async for event in stream] if hasattr(stream, "__aiter__") else list(stream)


async def first(stream):
    return await anext(stream) if hasattr(stream, "__anext__") else next(stream)


@asynccontextmanager
async def entered(manager):
    if hasattr(manager, "__aenter__"):
        async with manager as value:
            yield value
    else:
        with manager as value:
            yield value


class Account:
    """A tenant that starts with 5.00."""

    def __init__(self, site, **options):
        self.site, self.tenant = site, site.tenant("5", **options)
        self.id = self.tenant.id

    def usage(self, **filters):
        return self.site.api.all(f"/v1/tenants/{self.id}/usage", limit=1000, **filters)

    def held(self):
        return self.site.wallet(self.tenant).held

    def charges(self):
        """Each turn's charge, with a ~ on estimates, once the wallet is seen to agree."""
        rows = self.usage()
        assert self.site.balance(self.tenant) == usd("5") - sum(usd(r["charge"]) for r in rows)
        assert self.held() == 0
        return [("~" if row["estimated"] else "") + row["charge"] for row in rows]
