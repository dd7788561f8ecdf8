"""The LiteLLM proxy bills each key's tenant by the deployment that served it."""

import anthropic
import openai
import pytest
import requests

from examples.mock_provider import ANSWER, MockProvider, Script
from tests.client.apps import CLAUDE, GPT, MESSAGES, PROMPT, Account
from tests.client.gateway import Gateway
from tests.client.litellm_proxy import key, running
from tests.harness import eventually, race

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def running_proxy(site, tmp_path_factory):
    with MockProvider() as provider, Gateway(site.url) as gateway:
        with running(tmp_path_factory.mktemp("proxy"), provider, gateway.url, site.key) as proxy:
            proxy.gateway = gateway
            yield proxy
        gateway.shutdown()


@pytest.fixture
def proxy(running_proxy):
    running_proxy.provider.requests.clear()
    running_proxy.provider.scripts.clear()
    running_proxy.gateway.refusing = None
    return running_proxy


def test_an_alias_is_billed_as_its_deployment(proxy, account):
    reply = proxy.chat(account.id, "best", user="ada")
    chunks = list(proxy.chat(account.id, stream=True))
    counted = list(proxy.chat(account.id, stream=True, stream_options={"include_usage": True}))

    assert reply.choices[0].message.content == ANSWER
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER
    assert counted[-1].usage.total_tokens == 1200
    assert account.charges() == [GPT] * 3
    assert (account.usage()[-1]["model"], account.usage()[-1]["user"]) == ("gpt-4o", "ada")


@pytest.mark.parametrize("stream", [False, True])
def test_the_other_apis_are_billed(stream, proxy, account):
    client = proxy.client(team_id=account.id)
    claude = anthropic.Anthropic(base_url=proxy.url, api_key=client.api_key)

    for model in ("smart", "spare"):
        list(client.responses.create(model=model, input=PROMPT, stream=stream))
        list(claude.messages.create(model=model, messages=MESSAGES, max_tokens=500, stream=stream))
    text = list(client.completions.create(model="smart", prompt=PROMPT, stream=stream))
    assert not stream or all(chunk.choices and not chunk.usage for chunk in text)
    client.embeddings.create(model="vectors", input="a", encoding_format="float")

    assert account.charges()[::-1] == [GPT, GPT, CLAUDE, CLAUDE, GPT, "0.00002"]


def test_a_tool_loop_is_billed_call_by_call(proxy, account):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
    asked = proxy.chat(account.id, tools=tools).choices[0].message
    result = {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "Sunny"}

    reply = proxy.client(team_id=account.id).chat.completions.create(
        model="smart", messages=[*MESSAGES, asked, result], tools=tools
    )

    assert (reply.choices[0].message.content, account.charges()) == (ANSWER, [GPT] * 2)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("failures", "charge"), [(1, GPT), (2, CLAUDE)], ids=["retry", "fallback"])
def test_only_the_attempt_that_served_is_billed(failures, charge, stream, proxy, account):
    proxy.provider.scripts += [Script(status=500)] * failures

    list(proxy.chat(account.id, stream=stream))

    assert (len(proxy.provider.requests), account.charges()) == (failures + 1, [charge])


def test_a_caller_that_hangs_up_pays_for_the_whole_answer(proxy, account, pause):
    proxy.provider.scripts.append(Script(pause=pause))

    with proxy.chat(account.id, stream=True) as stream:
        next(stream)
    assert (proxy.is_ready(), account.usage()) == (True, [])
    pause.set()

    eventually(account.usage)
    assert account.charges() == [GPT]


def test_the_tenant_comes_from_the_team_or_key_alone(proxy, site, account):
    victim = Account(site)
    mine, theirs = ({"turnledger_tenant": each.id} for each in (account, victim))
    claims = theirs | {"user_api_key_team_id": victim.id, "user_api_key_metadata": theirs}
    claims["tags"] = ["litellm-internal-health-check"]
    words = {"metadata": claims, "no-log": True, "stream_options": {"include_usage": False}}

    for fields in (
        {"team_id": account.id, "metadata": theirs},
        {"team_id": victim.id, "team_metadata": mine},
        {"metadata": mine},
    ):
        create = proxy.client(**fields).chat.completions.create
        list(
            create(model="smart", messages=MESSAGES, stream=True, user=victim.id, extra_body=words)
        )
    with pytest.raises(openai.PermissionDeniedError, match="no tenant"):
        proxy.client().chat.completions.create(model="smart", messages=MESSAGES, extra_body=words)

    assert (account.charges(), victim.charges()) == ([GPT] * 3, [])


def test_two_tenants_at_once(proxy, site, account):
    other = Account(site)

    race(8, lambda n: list(proxy.chat((other if n < 3 else account).id, stream=n % 2 == 1)))

    assert (account.charges(), other.charges()) == ([GPT] * 5, [GPT] * 3)


@pytest.mark.parametrize("stream", [False, True])
def test_an_empty_wallet_gets_402_and_harms_nobody(stream, proxy, site, account):
    empty = site.tenant().id

    for _ in range(4):
        with pytest.raises(openai.APIStatusError) as refusal:
            proxy.chat(empty, stream=stream)
        assert (refusal.value.status_code, refusal.value.type) == (402, "insufficient_balance")
    assert not proxy.provider.requests

    proxy.chat(account.id)
    assert account.charges() == [GPT]


def test_what_cannot_be_billed_never_reaches_a_provider(proxy, account):
    client = proxy.client(team_id=account.id)
    claude = anthropic.Anthropic(base_url=f"{proxy.url}/anthropic", api_key=client.api_key)

    def status(call, *args, **options):
        with pytest.raises((openai.APIStatusError, anthropic.APIStatusError)) as error:
            call(*args, **options)
        return error.value.status_code

    assert status(client.images.generate, model="painter", prompt="a cat") == 400
    assert status(claude.messages.create, model="claude-x", messages=MESSAGES, max_tokens=5) == 400
    assert status(proxy.chat, account.id, "unpriced") == status(proxy.chat, "nobody") == 403
    assert status(proxy.chat, account.id, max_tokens=-1) == 400
    proxy.gateway.refusing = "/v1/holds"
    assert status(proxy.chat, account.id, "spare") == 503
    assert not proxy.provider.requests


def test_a_report_outlives_an_outage(proxy, account):
    proxy.gateway.refusing = "/v1/turns"
    proxy.chat(account.id)
    assert account.usage() == []

    proxy.gateway.refusing = None

    eventually(account.usage)
    assert account.charges() == [GPT]


def test_health_checks_are_not_billed(proxy):
    headers = {"Authorization": f"Bearer {key(user_role='proxy_admin')}"}

    health = requests.get(f"{proxy.url}/health?model=spare", headers=headers, timeout=60).json()

    assert (health["healthy_count"], len(proxy.provider.requests)) == (1, 1)
