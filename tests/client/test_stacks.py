"""Every framework bills each provider call once, with the real library and a real server."""

import asyncio
import contextlib
import threading
from decimal import Decimal

import pytest

from examples.mock_provider import ANSWER, WORDS, Script
from tests.client import stacks
from tests.client.apps import Account
from tests.client.stacks import call, in_thread
from tests.harness import eventually, free_port
from turnledger_client import InsufficientBalance, NoTenant, Unavailable

QUICK = [stacks.LangChain]
SLOW = [
    stacks.LangChainAnthropic,
    stacks.LangChainGemini,
    stacks.PydanticAi,
    stacks.PydanticAiAnthropic,
    stacks.Agents,
    stacks.Google,
    stacks.LiteLlm,
    stacks.LiteLlmAnthropic,
    stacks.LiteLlmGemini,
]


@pytest.fixture(params=[*QUICK, *(pytest.param(kind, marks=pytest.mark.slow) for kind in SLOW)])
def kind(request):
    return request.param


@pytest.fixture
def stack(kind, ledger, provider):
    return kind(ledger, provider.url)


def ways(kind):
    return ["sync", "async", "async stream", *["sync stream"] * hasattr(kind, "stream")]


def test_each_way_to_call_is_billed_once(kind, ledger, account, provider):
    for count, how in enumerate(ways(kind), 1):
        with ledger.paying(account.id):
            assert call(kind(ledger, provider.url), how) == ANSWER
        assert (how, account.charges()) == (how, [kind.charge] * count)
    assert len(provider.requests) == count


# 800 of the 1,000 tokens are read from the cache, at a half (OpenAI) or a tenth of the price.
# Anthropic also writes 1,000 for an hour at 6 a million, and makes two searches at 0.01.
CACHED = {"cached_tokens": 800}
RICHER_USAGE = {
    stacks.GPT: ({"prompt_tokens_details": CACHED, "input_tokens_details": CACHED}, "0.0035"),
    stacks.GEMINI: ({"cachedContentTokenCount": 800}, "0.000584"),
    stacks.CLAUDE: (
        {
            "input_tokens": 200,
            "cache_read_input_tokens": 800,
            "cache_creation_input_tokens": 1000,
            "cache_creation": {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 1000},
            "server_tool_use": {"web_search_requests": 2, "web_fetch_requests": 0},
        },
        "0.02984",
    ),
}


@pytest.mark.parametrize("how", ["async", "async stream"])
def test_the_cache_and_searches_keep_their_prices(how, stack, ledger, account, provider):
    usage, charge = RICHER_USAGE[stack.charge]
    other_api = (
        "prompt_tokens_details" if isinstance(stack, stacks.Agents) else "input_tokens_details"
    )
    provider.scripts.append(Script(more_usage={k: v for k, v in usage.items() if k != other_api}))

    with ledger.paying(account.id):
        call(stack, how)

    assert account.charges() == [charge]


@pytest.mark.parametrize("streamed", [False, True])
async def test_each_call_of_a_tool_loop_is_a_turn_of_its_run(streamed, stack, ledger, account):
    with ledger.paying(account.id, user="ada", tags=["support"], run_id="chat-7") as run:
        assert await stack.run_agent(streamed) == ANSWER

    rows = account.usage(tag="run:chat-7")
    assert account.charges() == [stack.charge] * 2
    assert [(row["user"], row["tags"]) for row in rows] == [("ada", ["support", "run:chat-7"])] * 2
    assert run.charged == 2 * Decimal(stack.charge)


async def test_a_stream_that_the_app_leaves_is_billed_in_full(
    kind, ledger, account, provider, pause
):
    provider.scripts.append(Script(pause=pause))

    with ledger.paying(account.id):
        async with contextlib.aclosing(kind(ledger, provider.url).astream()) as stream:
            assert await anext(text async for text in stream if text) == WORDS[0]
    assert account.usage() == []
    pause.set()

    await asyncio.to_thread(eventually, account.usage)
    assert account.charges() == [kind.charge]

    def leave_sync_stream():
        provider.scripts.append(Script(pause=(resume := threading.Event())))
        with contextlib.closing(kind(ledger, provider.url).stream()) as stream:
            assert next(filter(None, stream)) == WORDS[0]
            threading.Timer(0.1, resume.set).start()

    if hasattr(kind, "stream"):
        with ledger.paying(account.id):
            in_thread(leave_sync_stream)
        eventually(lambda: account.usage()[1:])
        assert account.charges() == [kind.charge] * 2


async def test_a_cancelled_stream_is_billed_in_full(stack, ledger, account, provider, pause):
    provider.scripts.append(Script(pause=pause))
    started = asyncio.Event()

    async def read():
        async for _ in stack.astream():
            started.set()

    with ledger.paying(account.id):
        reading = asyncio.create_task(read())
    await asyncio.wait_for(started.wait(), 20)
    reading.cancel()
    await asyncio.wait([reading])
    pause.set()

    await asyncio.to_thread(eventually, account.usage)
    assert account.charges() == [stack.charge]


def test_a_stream_that_breaks_off_is_not_free(stack, ledger, account, provider):
    provider.scripts.append(Script(cut=True))

    with ledger.paying(account.id), pytest.raises(Exception):  # noqa: B017, PT011
        call(stack, "async stream")

    # With no counts it is an estimate, here the minimum. Anthropic has counted its 1,000 tokens of
    # input, and 11 bytes of text make 3 tokens. Gemini has counted 1,000 and 2, which
    # the client raises to those 3 in the frameworks' shapes.
    measured = {
        stacks.LangChainAnthropic: "0.003045",
        stacks.PydanticAiAnthropic: "0.003045",
        stacks.LiteLlmAnthropic: "0.003045",
        stacks.Google: "0.000305",
        stacks.LangChainGemini: "0.0003075",
        stacks.LiteLlmGemini: "0.0003075",
    }
    assert account.charges() == [measured.get(type(stack), "~0.001")]


@pytest.mark.parametrize("how", ["sync", "async"])
def test_a_retried_call_is_billed_once(how, kind, ledger, account, provider):
    provider.scripts.append(Script(status=503))

    with ledger.paying(account.id):
        assert call(kind(ledger, provider.url, retries=1), how) == ANSWER

    assert (len(provider.requests), account.charges()) == (2, [kind.charge])


def test_a_call_that_the_provider_rejects_or_never_gets_is_free(kind, ledger, account, provider):
    nowhere = f"http://127.0.0.1:{free_port()}"

    for how in ways(kind):
        provider.scripts.append(Script(status=400))
        for url in (provider.url, nowhere)[: 1 + how.startswith("sync")]:
            with ledger.paying(account.id), pytest.raises(Exception, match=r"(?i)refused|connect"):
                call(kind(ledger, url), how)
            assert (how, url, account.charges()) == (how, url, [])


async def test_two_tenants_at_once_each_pay_for_their_own(stack, site, ledger, account):
    other = Account(site)

    async def work(tenant, calls):
        with ledger.paying(tenant):
            await asyncio.gather(*(stack.aask() for _ in range(calls)))

    await asyncio.gather(work(account.id, 3), work(other.id, 5))

    assert (account.charges(), other.charges()) == ([stack.charge] * 3, [stack.charge] * 5)


def test_the_provider_is_not_called_unless_someone_can_pay(kind, site, new_ledger, provider):
    ledger, offline = new_ledger(), new_ledger(f"http://127.0.0.1:{free_port()}", retries=0)
    empty = site.tenant().id

    for how in ways(kind):
        with pytest.raises(InsufficientBalance), ledger.paying(empty):
            call(kind(ledger, provider.url), how)
        with pytest.raises(Unavailable), offline.paying(empty):
            call(kind(offline, provider.url), how)
        with pytest.raises(NoTenant):
            call(kind(ledger, provider.url), how)

    assert not provider.requests


def test_a_report_outlives_an_outage(kind, new_ledger, gateway, account, provider):
    ledger, gateway.refusing = new_ledger(gateway.url), "/v1/turns"

    with ledger.paying(account.id):
        assert call(kind(ledger, provider.url), "async") == ANSWER
    assert account.usage() == []
    gateway.refusing = None

    assert (ledger.flush(), account.charges()) == (True, [kind.charge])
    assert "private" not in str(gateway.seen)


def test_the_apps_own_calls_are_not_billed(kind, ledger, account, provider):
    for how in ways(kind):
        with ledger.paying(account.id), ledger.unbilled():
            assert call(kind(ledger, provider.url), how) == ANSWER

    assert account.charges() == []


@pytest.mark.parametrize("how", ["async", "async stream"])
def test_an_answer_cut_off_by_the_default_limit_is_noticed(
    how, stack, ledger, account, provider, caplog
):
    provider.scripts.append(Script(at_limit=True))

    with ledger.paying(account.id), contextlib.suppress(Exception):
        call(stack, how)

    has_own_limit = isinstance(stack, stacks.LangChainAnthropic)
    assert account.usage()[0]["tags"] == ([] if has_own_limit else ["turnledger:truncated"])
    assert ("was cut off at" in caplog.text) != has_own_limit
