"""LiteLLM's other ways to call: its router, fallbacks, cache and other APIs."""

import asyncio
import sys

import pytest

from examples.mock_provider import Script
from tests.client import stacks
from tests.client.apps import CLAUDE, GPT, MESSAGES, PROMPT, read
from tests.harness import run_cli
from turnledger_client import InsufficientBalance, Unmetered

pytestmark = pytest.mark.slow


@pytest.fixture
def stack(ledger, provider):
    return stacks.LiteLlm(ledger, provider.url)


@pytest.fixture
def at_mock(provider):
    return {"api_base": f"{provider.url}/v1", "api_key": "mock"}


@pytest.fixture
def claude(provider):
    return {"model": "anthropic/claude-sonnet-4-6", "api_base": provider.url, "api_key": "mock"}


@pytest.mark.parametrize("stream", [False, True])
async def test_a_router_bills_the_deployment_that_served(
    stream, stack, at_mock, claude, site, ledger, account, provider
):
    deployments = [
        {"model_name": "smart", "litellm_params": {"model": "gpt-4o"} | at_mock},
        {"model_name": "spare", "litellm_params": claude},
    ]
    router = stack.litellm.Router(deployments, fallbacks=[{"smart": ["spare"]}], num_retries=0)
    provider.scripts.append(Script(status=500))

    with ledger.paying(account.id):
        reply = await router.acompletion("smart", MESSAGES, stream=stream)
        if stream:
            await read(reply)
    with ledger.paying(site.tenant().id), pytest.raises(InsufficientBalance):
        router.completion("smart", MESSAGES)

    assert (len(provider.requests), account.charges()) == (2, [CLAUDE])


@pytest.mark.parametrize("how", ["ask", "aask"])
def test_a_fallback_is_billed_at_its_own_price(how, stack, claude, ledger, account, provider):
    provider.scripts += [Script(status=500)]

    with ledger.paying(account.id):
        answer = getattr(stack, how)(fallbacks=[claude])
        if how == "aask":
            asyncio.run(answer)

    assert (len(provider.requests), account.charges()) == (2, [CLAUDE])


@pytest.mark.parametrize("stream", [False, True])
async def test_the_other_apis_are_billed(stream, stack, at_mock, claude, ledger, account):
    litellm = stack.litellm
    calls = [
        lambda: litellm.aresponses(PROMPT, "gpt-4o", stream=stream, **at_mock),
        lambda: litellm.aresponses(PROMPT, stream=stream, **claude),
        lambda: litellm.anthropic.messages.acreate(500, MESSAGES, stream=stream, **claude),
        lambda: litellm.anthropic_messages(500, MESSAGES, "gpt-4o", stream=stream, **at_mock),
        lambda: litellm.atext_completion(PROMPT, "gpt-4o", stream=stream, **at_mock),
    ]

    with ledger.paying(account.id):
        for call in calls:
            reply = await call()
            if stream:
                await read(reply)
        litellm.embedding("text-embedding-3-small", ["a"], **at_mock)
        await litellm.aembedding("text-embedding-3-small", ["a"], **at_mock)

    assert account.charges()[::-1] == [GPT, CLAUDE, CLAUDE, GPT, GPT, "0.00002", "0.00002"]


def test_an_answer_from_the_cache_is_free(stack, ledger, account, provider, monkeypatch):
    monkeypatch.setattr(stack.litellm, "cache", stack.litellm.Cache())

    with ledger.paying(account.id):
        answers = {stack.ask(), stack.ask()}

    assert (len(answers), len(provider.requests), account.charges()) == (1, 1, [GPT])


def test_a_timeout_is_not_free_and_made_up_usage_is_not_believed(
    stack, ledger, account, provider, pause
):
    provider.scripts += [Script(pause=pause), Script(usage=False)]

    with ledger.paying(account.id):
        with pytest.raises(stack.litellm.Timeout):
            stack.ask(timeout=0.3)
        list(stack.stream())

    assert account.charges() == ["~0.001", "~0.001"]


async def test_what_cannot_be_billed_is_refused(stack, at_mock, ledger, account, provider):
    with ledger.paying(account.id):
        with pytest.raises(Unmetered, match="image_generation"):
            stack.litellm.image_generation("a cat", model="gpt-image-1", **at_mock)
        with pytest.raises(Unmetered, match="aspeech"):
            await stack.litellm.aspeech(model="tts-1", input="Hi", voice="ash", **at_mock)

    assert not provider.requests


def test_a_function_imported_earlier_is_billed_once_wrapped_and_logged_before(account, environment):
    source = """
import sys, litellm
from litellm import completion as complete
from turnledger_client import Turnledger
ledger, hi = Turnledger(), [{"role": "user", "content": "Hi"}]
with ledger.paying(sys.argv[1]):
    complete("anthropic/claude-sonnet-4-6", hi)
    ledger.wrap(litellm)
    complete("gpt-4o", hi)
"""
    ran = run_cli(environment(), "-c", source, account.id, program=sys.executable)

    assert (ran.returncode, ran.stderr.count("NOT BILLED"), account.charges()) == (0, 1, [GPT])
