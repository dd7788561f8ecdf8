"""`paying` says who pays, across threads, tasks and layers of libraries."""

import asyncio
import contextvars
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from examples.mock_provider import Script
from tests.client import stacks
from tests.client.apps import ANTHROPIC, CHAT, CLAUDE, GPT, PROMPT, Account
from tests.client.test_wrappers import Answer
from turnledger_client import NoTenant, Unmetered, runs


@pytest.fixture
def client(ledger, provider):
    return ledger.wrap(CHAT.client(provider.url))


def test_a_thread_is_billed_once_it_is_bound_and_refused_until_then(client, ledger, account):
    with ledger.paying(account.id) as run, ThreadPoolExecutor(4) as pool:
        with pytest.raises(NoTenant, match=r"run\.bind"):
            pool.submit(CHAT.call, client).result()
        list(pool.map(run.bind(CHAT.call), [client] * 8))
        asyncio.run(asyncio.to_thread(CHAT.call, client))
    with pytest.raises(NoTenant):
        CHAT.call(client)

    assert (account.charges(), run.charged) == ([GPT] * 9, 9 * Decimal(GPT))
    assert {row["event_id"].partition(":")[0] for row in account.usage()} == {run.id}


def test_an_inner_block_adds_to_the_same_tenants_and_hides_anothers(client, site, ledger, account):
    other = Account(site)

    with ledger.paying(account.id, user="ada", tags=["a"]) as outer:
        with ledger.paying(account.id, tags=["b"]):
            CHAT.call(client)
        with ledger.paying(other.id):
            CHAT.call(client)
        CHAT.call(ledger.wrap(client, other.id))

    assert [(row["user"], row["tags"]) for row in account.usage()] == [("ada", ["a", "b"])]
    assert [(row["user"], row["tags"]) for row in other.usage()] == [(None, [])] * 2
    assert outer.charged == Decimal(GPT)


def test_a_run_can_be_taken_up_again(client, ledger, account):
    for _ in range(2):
        with ledger.paying(account.id, run_id="chat-1"):
            CHAT.call(client)

    assert len(account.usage(tag="run:chat-1")) == 2


def test_a_generator_may_end_its_block_in_another_context(ledger):
    def body():
        with ledger.paying("acme"):
            yield 1

    pieces = body()

    assert [contextvars.copy_context().run(next, pieces, None) for _ in range(2)] == [1, None]


@pytest.mark.parametrize("bad", [{"tenant": None}, {"user": 7}, {"tags": [""]}, {"run_id": "\n"}])
def test_a_bad_name_is_refused_at_once(bad, ledger):
    with pytest.raises(ValueError, match="printable characters"):
        ledger.paying(**{"tenant": "acme"} | bad)


def test_a_langchain_model_that_was_not_wrapped_is_stopped(client, ledger, account, provider):
    model = stacks.LangChain.chat_model(provider.url, root_client=client)

    with ledger.paying(account.id):
        with pytest.raises(Unmetered, match="ChatOpenAI"):
            model.invoke(PROMPT)
        with pytest.raises(Unmetered, match="ChatOpenAI"):
            asyncio.run(model.ainvoke(PROMPT))
    with pytest.raises(TypeError, match="before bind_tools"):
        ledger.wrap(model.bind_tools([stacks.weather]))

    assert not provider.requests


@pytest.mark.parametrize("how", ["sync", "sync stream"])
def test_layers_that_are_each_wrapped_bill_once(how, client, ledger, account, provider):
    stack = stacks.LangChain(ledger, provider.url)
    inner = {"root_client": client, "client": client.chat.completions}
    stack.model = ledger.wrap(ledger.wrap(stack.chat_model(provider.url, **inner)), account.id)

    stacks.call(stack, how)

    assert account.charges() == [GPT]


def test_any_langchain_model_is_billed_but_not_its_cache_or_its_mistakes(ledger, account):
    from langchain_core.caches import InMemoryCache
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult

    class ChatTest(BaseChatModel):
        model: str = "penny"
        _llm_type = property(lambda _: "test")

        def _generate(self, messages, stop=None, run_manager=None):
            usage = {"input_tokens": 10_000, "output_tokens": 0, "total_tokens": 10_000}
            message = AIMessage("Hi", usage_metadata=usage)
            return ChatResult(generations=[ChatGeneration(message=message)])

    model = ledger.wrap(ChatTest(cache=InMemoryCache()))
    with ledger.paying(account.id):
        model.batch(["one", "two"])
        asyncio.run(model.ainvoke("three"))
        model.invoke("one")
        with pytest.raises(TypeError, match="temprature"):
            model.invoke("four", temprature=1)

    assert account.charges() == ["0.01"] * 3


def test_a_langchain_model_stays_metered_when_it_is_rebuilt(ledger, account, provider):
    from langchain_core.runnables import ConfigurableField

    model = stacks.LangChain(ledger, provider.url).model
    chosen = model.configurable_fields(model_name=ConfigurableField("model"))
    provider.scripts += [Script(), Script(text='{"ok": true}')]

    with ledger.paying(account.id):
        chosen.invoke(PROMPT, {"configurable": {"model": "gpt-4.1"}})
        assert model.with_structured_output(Answer).invoke(PROMPT).ok

    # gpt-4.1 is 2 and 8 a million.
    assert account.charges() == [GPT, "0.0036"]
    assert "turnledger" not in str([model, model.to_json(), *provider.requests])


def test_a_process_that_has_metered_nothing_is_told_once(ledger, caplog):
    runs.metering_seen.clear()

    for _ in range(2):
        with ledger.paying("acme"):
            pass

    assert caplog.text.count("no call has been metered yet") == 1


def test_a_langchain_fallback_pays_only_for_the_model_that_answers(ledger, account, provider):
    first = stacks.LangChain(ledger, provider.url).model
    second = stacks.LangChainAnthropic(ledger, provider.url).model
    provider.scripts.append(Script(status=500))

    with ledger.paying(account.id):
        first.with_fallbacks([second]).invoke(PROMPT)

    assert account.charges() == [CLAUDE]


def test_a_langchain_stream_that_loses_its_input_count_is_an_estimate(ledger, account, provider):
    from langchain_anthropic import ChatAnthropic

    class ChatElsewhere(ChatAnthropic):
        pass

    model = ChatElsewhere(model="claude-sonnet-4-6", base_url=provider.url, api_key="mock")
    usage = {"input_tokens": 1000, "output_tokens": 1}
    events = [
        {"type": "message_start", "message": {"model": "claude-sonnet-4-6", "usage": usage}},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "end_turn"},
            "usage": {"output_tokens": 200},
        },
        {"type": "message_stop"},
    ]
    provider.scripts.append(Script(events=events))

    with ledger.paying(account.id):
        list(ledger.wrap(model).stream("x" * 4000))

    assert account.charges() == [f"~{ANTHROPIC.charge}"]


@pytest.mark.slow
def test_a_pydantic_ai_fallback_pays_only_for_the_model_that_answers(ledger, account, provider):
    from pydantic_ai import Agent
    from pydantic_ai.models.fallback import FallbackModel

    models = [kind.model(provider.url) for kind in (stacks.PydanticAi, stacks.PydanticAiAnthropic)]
    provider.scripts.append(Script(status=500))

    with ledger.paying(account.id):
        asyncio.run(Agent(ledger.wrap(FallbackModel(*models))).run(PROMPT))

    assert account.charges() == [CLAUDE]


@pytest.mark.slow
def test_an_agent_that_hands_off_or_uses_litellm_is_billed(ledger, account, provider):
    import agents
    from agents.extensions.models.litellm_model import LitellmModel

    stack, _ = stacks.Agents(ledger, provider.url), stacks.LiteLlm(ledger, provider.url)
    claude = LitellmModel("anthropic/claude-sonnet-4-6", base_url=provider.url, api_key="mock")
    triage = stack.agent.clone(handoffs=[agents.Agent("expert", model=claude)])

    with ledger.paying(account.id):
        asyncio.run(agents.Runner.run(triage, PROMPT))

    assert account.charges() == [CLAUDE, GPT]
