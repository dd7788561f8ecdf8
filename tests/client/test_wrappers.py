"""The official SDKs bill the right amount once, whatever the provider does."""

import asyncio
import gc
import json

import pydantic
import pytest

from examples.mock_provider import ANSWER, Script
from tests.client.apps import (
    ANTHROPIC,
    BETA,
    CHAT,
    GPT,
    RESPONSES,
    SDK_ERRORS,
    done,
    entered,
    first,
    read,
)
from tests.harness import eventually, free_port, usd
from turnledger_client import AlreadyBilled, AlreadyHeld, InsufficientBalance, Unavailable


def each(*endpoints):
    return pytest.mark.parametrize("api", endpoints, ids=lambda endpoint: endpoint.path)


every_api, each_sdk = each(CHAT, RESPONSES, ANTHROPIC, BETA), each(CHAT, ANTHROPIC)


class Answer(pydantic.BaseModel):
    ok: bool


@every_api
async def test_each_way_to_call_is_billed_once(api, sdk, ledger, account, provider):
    raw = sdk(api)
    client = ledger.wrap(raw, account.id)
    assert type(client) is type(raw)

    assert ANSWER in (await done(api.call(client))).to_json()
    assert account.charges() == [api.charge]

    assert len(await read(await done(api.call(client, stream=True)))) > 6
    assert account.charges() == [api.charge] * 2

    async with entered(api.call(client, "stream")) as stream:
        assert ANSWER in str(await read(stream))
    assert account.charges() == [api.charge] * 3

    provider.scripts.append(Script(text='{"ok": true}'))
    name = {"chat.completions": "response_format", "responses": "text_format"}.get(api.path)
    parsed = await done(api.call(client, "parse", **{name or "output_format": Answer}))
    assert "Answer(ok=True)" in repr(parsed)

    await done(api.call(client.with_options(timeout=30), "with_raw_response.create"))
    async with entered(api.call(client, "with_streaming_response.create")) as response:
        assert ANSWER in (await done(response.parse())).to_json()
    assert account.charges() == [api.charge] * 6

    await done(api.call(raw))
    assert (len(account.usage()), len(provider.requests), ledger.spool.entries()) == (6, 7, [])


async def test_embeddings_are_billed(sdk, ledger, account):
    client = ledger.wrap(sdk(CHAT), account.id)

    reply = await done(client.embeddings.create(model="text-embedding-3-small", input="a"))

    assert (reply.data[0].embedding, account.charges()) == ([0.5, 0.25], ["0.00002"])


@pytest.mark.parametrize("asked", [False, True])
async def test_the_usage_chunk_is_shown_only_if_asked_for(asked, sdk, ledger, account):
    more = {"stream_options": {"include_usage": True}} if asked else {}
    stream = await done(CHAT.call(ledger.wrap(sdk(CHAT), account.id), stream=True, **more))

    assert sum(not chunk.choices for chunk in await read(stream)) == asked
    assert account.charges() == [GPT]


@pytest.mark.parametrize(
    ("api", "charge"),
    # 10 tokens of prompt and 3 of answer are under the minimum. Anthropic has counted its input.
    [(CHAT, "~0.001"), (RESPONSES, "~0.001"), (ANTHROPIC, "0.003045")],
)
async def test_a_stream_that_is_cut_off_is_not_free(api, charge, sdk, ledger, account, provider):
    provider.scripts.append(Script(cut=True))
    stream = await done(api.call(ledger.wrap(sdk(api), account.id), stream=True))

    with pytest.raises(SDK_ERRORS):
        await read(stream)

    assert account.charges() == [charge]


@pytest.mark.parametrize("stream", [False, True])
async def test_an_answer_without_usage_is_estimated(stream, sdk, ledger, account, provider):
    provider.scripts.append(Script(usage=False, extra={"max_output_tokens": 4096}))
    client = ledger.wrap(sdk(RESPONSES), account.id)

    reply = await done(RESPONSES.call(client, input="x" * 4000, stream=stream))
    if stream:
        await read(reply)

    # 1,000 tokens at 2.50 a million, and the answer's 34 bytes as 9 tokens at 10.
    assert account.charges() == ["~0.00259"]


@each(CHAT, RESPONSES, ANTHROPIC)
@pytest.mark.parametrize("how", ["closed", "collected", "forgotten"])
async def test_an_abandoned_stream_is_drained(how, api, sdk, ledger, account, provider, pause):
    provider.scripts.append(Script(pause=pause))
    stream = await done(api.call(ledger.wrap(sdk(api), account.id), stream=True))
    await first(stream)
    if how == "closed":
        await done(stream.close())
    elif how == "collected":
        del stream
        gc.collect(1)
    assert account.usage() == []

    pause.set()

    await asyncio.to_thread(eventually, account.usage)
    assert account.charges() == [api.charge]


@pytest.mark.parametrize("how", ["closed", "collected"])
async def test_a_drain_has_a_time_limit(how, sdk, new_ledger, account, provider, pause):
    provider.scripts.append(Script(pause=pause))
    client = new_ledger(drain_seconds=0.05).wrap(sdk(CHAT), account.id)
    stream = await done(CHAT.call(client, stream=True))
    if how == "closed":
        await done(stream.close())
    del stream
    gc.collect()

    await asyncio.to_thread(eventually, account.usage)
    assert account.charges() == ["~0.001"]


async def test_closing_the_client_waits_for_its_streams(sdk, ledger, account):
    async with entered(ledger.wrap(sdk(CHAT), account.id)) as client:
        await done(CHAT.call(client, stream=True))

    assert account.charges() == [GPT]


async def test_cancelling_a_reader_keeps_the_usage(ledger, account, provider, pause):
    provider.scripts.append(Script(pause=pause))
    client = ledger.wrap(CHAT.client(provider.url, True), account.id)

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(read(await CHAT.call(client, stream=True)), 0.05)
    pause.set()

    await asyncio.to_thread(eventually, account.usage)
    assert account.charges() == [GPT]


@each_sdk
async def test_the_sdks_retries_share_one_hold(api, sdk, new_ledger, gateway, account, provider):
    provider.scripts += [Script(status=429), Script(status=504)]

    await done(api.call(new_ledger(gateway.url).wrap(sdk(api), account.id)))

    assert (len(provider.requests), account.charges()) == (3, [api.charge])
    assert [path for path, *_ in gateway.seen] == ["/v1/holds", "/v1/turns"]
    assert "private" not in json.dumps(gateway.seen)


@each_sdk
async def test_a_rejection_releases_the_hold(api, sdk, ledger, account, provider):
    provider.scripts += [Script(status=400), Script(status=529)]
    overloaded = {"type": "error", "error": {"type": "overloaded_error", "message": "busy"}}
    provider.scripts.append(Script(events=[overloaded]))
    client = ledger.wrap(sdk(api, max_retries=0), account.id, event_id="one")
    nowhere = client.with_options(base_url=f"http://127.0.0.1:{free_port()}/v1")

    async def streamed(client):
        await read(await done(api.call(client, stream=True)))

    for each_client in (client, client, client, nowhere):
        with pytest.raises(SDK_ERRORS):
            await streamed(each_client)
        assert account.charges() == []

    await done(api.call(client))
    assert account.charges() == [api.charge]


@each_sdk
async def test_a_call_that_may_have_worked_is_not_free(api, sdk, ledger, account, provider, pause):
    provider.scripts += [Script(pause=pause), Script(status=504), Script(status=400)]
    client = ledger.wrap(sdk(api), account.id)

    with pytest.raises(SDK_ERRORS, match=r"(?i)timed out"):
        await done(api.call(client.with_options(timeout=0.3, max_retries=0)))
    with pytest.raises(SDK_ERRORS, match="400"):
        await done(api.call(client))

    assert account.charges() == ["~0.001", "~0.001"]


@each_sdk
async def test_the_guard_speaks_before_the_provider(api, sdk, site, new_ledger, account, provider):
    ledger, raw = new_ledger(), sdk(api)
    offline = new_ledger(f"http://127.0.0.1:{free_port()}", retries=0)
    bounds = {"provider": "test", "model": "penny", "max_input_tokens": 1, "max_output_tokens": 1}

    with pytest.raises(InsufficientBalance) as refusal:
        await done(api.call(ledger.wrap(raw, site.tenant().id)))
    with pytest.raises(Unavailable):
        await done(api.call(offline.wrap(raw, account.id)))
    client = ledger.wrap(raw, account.id, event_id="one")
    with ledger.turn(account.id, event_id="one", **bounds), pytest.raises(AlreadyHeld):
        await done(api.call(client))
    with pytest.raises(AlreadyBilled):
        await done(api.call(client))

    assert refusal.value.required > refusal.value.available == 0
    assert not provider.requests


@pytest.mark.parametrize(
    ("asked", "served", "charge"),
    # gpt-5 is 1.25 and 10 a million; flex halves that.
    [("flex", "flex", "0.001625"), ("flex", "default", "0.00325"), ("warp", "warp", "0.00325")],
)
def test_the_served_tier_sets_the_price(asked, served, charge, ledger, account, provider):
    provider.scripts.append(Script(extra={"service_tier": served}))

    CHAT.call(ledger.wrap(CHAT.client(provider.url), account.id), model="gpt-5", service_tier=asked)

    assert account.charges() == [charge]


def test_wrapping_again_replaces_the_tenant(site, ledger, account, provider):
    other = site.tenant("5")

    CHAT.call(ledger.wrap(ledger.wrap(CHAT.client(provider.url), other.id), account.id))

    assert (account.charges(), site.balance(other)) == ([GPT], usd("5"))


def test_middleware_that_asks_twice_is_billed_twice(ledger, account, provider):
    def twice(request, call_next):
        call_next(request)
        return call_next(request)

    raw = ANTHROPIC.client(provider.url, middleware=[twice])
    ANTHROPIC.call(ledger.wrap(raw, account.id, event_id="one"))

    assert account.charges() == [ANTHROPIC.charge] * 2


def test_a_stream_is_billed_to_the_model_that_took_it_over(ledger, account, provider):
    usage = {"input_tokens": 1000, "output_tokens": 200}
    block = {"type": "fallback", "to": {"model": "claude-haiku-4-5"}}
    events = [
        {"type": "message_start", "message": {"model": "claude-sonnet-4-6", "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "message_delta", "delta": {}, "usage": usage},
        {"type": "message_stop"},
    ]
    provider.scripts.append(Script(events=events))

    list(BETA.call(ledger.wrap(BETA.client(provider.url), account.id), stream=True))

    assert account.charges() == ["0.002"]


def test_a_tool_runner_is_billed(ledger, account, provider):
    client = ledger.wrap(BETA.client(provider.url), account.id)

    BETA.call(client, "tool_runner", tools=[]).until_done()

    assert account.charges() == [BETA.charge]


async def test_parallel_calls_keep_their_own_turns(ledger, account, provider):
    client = ledger.wrap(CHAT.client(provider.url, True), account.id)

    await asyncio.gather(*(CHAT.call(client) for _ in range(20)))

    assert account.charges() == [GPT] * 20
