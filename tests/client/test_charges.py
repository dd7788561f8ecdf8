"""What a wrapped SDK client charges beyond plain tokens: names, tools, fallbacks and media."""

import asyncio
import base64

import openai
import pytest

from examples.mock_provider import Script
from tests.client import stacks
from tests.client.apps import ANTHROPIC, BETA, CHAT, CLAUDE, GEMINI, GPT, RESPONSES, done, read
from tests.client.test_requests import planned
from tests.harness import unique
from turnledger_client import AlreadyBilled, InsufficientBalance, RequestError, Unmetered


def test_azure_is_billed_by_its_deployments_own_price(site, ledger, account, provider):
    deployment, rates = unique("deployment"), {"input": "5", "output": "20"}
    site.api.post("/v1/prices", {"provider": "azure", "model": deployment, "per_million": rates})
    azure = openai.AzureOpenAI(azure_endpoint=provider.url, api_key="mock", api_version="1")
    provider.scripts.append(Script(extra={"model": "gpt-4o-2024-08-06"}))

    CHAT.call(ledger.wrap(azure, account.id), model=deployment)

    [row] = account.usage()
    assert (row["provider"], row["model"], row["charge"]) == ("azure", deployment, "0.009")


def test_mistral_is_not_sent_stream_options():
    assert "stream_options" not in planned(provider="mistral", stream=True)[1]
    assert planned(provider="groq", stream=True)[1]["stream_options"] == {"include_usage": True}


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        ({"model": "gpt-4o"}, 4096),
        ({"model": "gpt-5-chat-latest"}, 4096),
        ({"model": "my-deployment", "reasoning_effort": "none"}, 4096),
        ({"model": "my-deployment", "reasoning_effort": "high"}, 32_000),
        ({"model": "gpt-5.4"}, 32_000),
        ({"model": "openai/o3"}, 32_000),
    ],
)
def test_a_reasoning_model_gets_room_to_think(body, limit):
    assert planned(**body)[1]["max_completion_tokens"] == limit


@pytest.mark.parametrize("stream", [False, True])
def test_only_the_clients_own_limit_is_called_a_truncation(
    stream, ledger, account, provider, caplog
):
    provider.scripts += [Script(at_limit=True)] * 2
    client = ledger.wrap(CHAT.client(provider.url), account.id)

    for own_limit in ({"max_tokens": 50}, {}):
        list(CHAT.call(client, stream=stream, **own_limit))

    assert [row["tags"] for row in account.usage()] == [["turnledger:truncated"], []]
    assert caplog.text.count("was cut off at 4096 tokens") == 1


def test_anthropics_running_counts_replace_each_other(ledger, account, provider):
    start = {"model": "claude-sonnet-4-6", "usage": {"input_tokens": 1000, "output_tokens": 1}}
    events = [{"type": "message_start", "message": start}]
    for so_far in (100, 200):
        usage = {"input_tokens": None, "output_tokens": so_far}
        events.append({"type": "message_delta", "delta": {}, "usage": usage})
    provider.scripts.append(Script(events=[*events, {"type": "message_stop"}]))

    list(ANTHROPIC.call(ledger.wrap(ANTHROPIC.client(provider.url), account.id), stream=True))

    assert account.charges() == [CLAUDE]


def test_each_fallback_is_held_and_the_one_that_serves_is_billed(
    site, new_ledger, gateway, account, provider
):
    ledger, raw = new_ledger(gateway.url), BETA.client(provider.url)
    fallbacks = [{"model": "claude-haiku-4-5", "max_tokens": 9000}]
    provider.scripts.append(Script(extra={"model": "claude-haiku-4-5"}))
    # The first model needs 0.01, and the fallback 0.045 more.
    poor = site.tenant("0.05")

    BETA.call(ledger.wrap(raw, account.id), fallbacks=fallbacks)
    with pytest.raises(InsufficientBalance):
        BETA.call(ledger.wrap(raw, poor.id), fallbacks=fallbacks)

    held = [(hold["model"], hold["max_output_tokens"]) for hold in gateway.bodies("/v1/holds")]
    assert held[:2] == [("claude-haiku-4-5", 9000), ("claude-sonnet-4-6", 500)]
    assert (account.charges(), site.wallet(poor).held) == (["0.002"], 0)


SEARCH = {
    "type": "web_search_call",
    "id": "ws",
    "status": "completed",
    "action": {"type": "search"},
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("extra", "charge"),
    # A web search is 0.01 and a file search 0.0025. Opening a page is free.
    [
        ({"tool_usage": {"web_search": {"num_requests": 5}}, "output": [SEARCH]}, "0.0545"),
        ({"output": [SEARCH, SEARCH, SEARCH | {"action": {"type": "open_page"}}]}, "0.0245"),
        ({"output": [{"type": "file_search_call", "status": "completed"}]}, "0.007"),
    ],
)
def test_openais_searches_are_charged(extra, charge, stream, ledger, account, provider):
    provider.scripts.append(Script(extra=extra))

    list(RESPONSES.call(ledger.wrap(RESPONSES.client(provider.url), account.id), stream=stream))

    assert account.charges() == [charge]


@pytest.mark.parametrize("how", ["sync", "sync stream"])
def test_langchain_passes_on_openais_searches_and_tier(how, ledger, account, provider):
    stack = stacks.LangChain(ledger, provider.url)
    stack.model = ledger.wrap(stack.chat_model(provider.url, model="gpt-5", use_responses_api=True))
    usage = {"input_tokens": 1000, "output_tokens": 200, "total_tokens": 1200}
    response = {"id": "r", "model": "gpt-5", "status": "completed", "service_tier": "flex"}
    response |= {"output": [SEARCH], "usage": usage}
    events = [
        {"type": "response.output_item.done", "output_index": 0, "item": SEARCH},
        {"type": "response.completed", "response": response},
    ]
    provider.scripts.append(Script(extra=response, events=events if "stream" in how else None))

    with ledger.paying(account.id):
        stacks.call(stack, how)

    # Flex halves gpt-5's 1.25 and 10 a million, and the search is 0.01.
    assert account.charges() == ["0.011625"]


def test_geminis_grounding_is_charged(new_ledger, gateway, account, provider):
    ledger = new_ledger(gateway.url)
    grounded = Script(extra={"groundingMetadata": {"webSearchQueries": ["a", "b", "a"]}})
    provider.scripts += [grounded] * 4

    with ledger.paying(account.id):
        for kind in (stacks.Google, stacks.LangChainGemini):
            for how in ("sync", "sync stream"):
                stacks.call(kind(ledger, provider.url), how)

    assert [turn["tools"] for turn in gateway.bodies("/v1/turns")] == [{"web_search": 2}] * 4
    assert account.charges() == ["0.0358"] * 4


def test_geminis_other_endpoints(ledger, account, provider):
    google = stacks.Google(ledger, provider.url)
    client, request = google.client, google.request
    usage = {"total_input_tokens": 1000, "total_output_tokens": 200, "total_tokens": 1200}
    interaction = {"id": "i", "status": "completed", "usage": usage}
    completed = {"event_type": "interaction.completed", "interaction": interaction}
    provider.scripts += [Script(extra=interaction), Script(events=[completed]), Script()]
    provider.scripts.append(Script(extra={"embeddings": [{"values": [0.5]}]}))

    with ledger.paying(account.id):
        client.interactions.create(model=request["model"], input="Hi")
        list(client.interactions.create(model=request["model"], input="Hi", stream=True))
        assert client.models.count_tokens(**request).total_tokens == 1000
        with pytest.raises(Unmetered):
            client.caches.create(model=request["model"], config={"contents": "Hi"})
        with pytest.raises(Unmetered, match="Live API"):
            asyncio.run(client.aio.live.connect(model=request["model"]).__aenter__())
        client.models.embed_content(model="gemini-embedding-001", contents="x" * 40_000)

    # The embedding is estimated as 10,000 tokens at 0.15 a million.
    assert (len(provider.requests), account.charges()) == (4, ["~0.0015", GEMINI, GEMINI])


def test_an_event_id_serves_a_whole_agent_once(ledger, account, provider):
    def agent():
        client = ledger.wrap(CHAT.client(provider.url), account.id, event_id="job")
        for step in ("plan", "act", "check"):
            CHAT.call(client, messages=[{"role": "user", "content": step}])
        return client

    client = agent()
    with pytest.raises(AlreadyBilled):
        agent()
    with pytest.raises(AlreadyBilled):
        CHAT.call(client, messages=[{"role": "user", "content": "act"}])
    CHAT.call(client)

    assert [row["event_id"] for row in account.usage()] == ["job:4", "job:3", "job:2", "job"]
    assert account.charges() == [GPT] * 4


async def test_images_are_billed(sdk, ledger, account, provider):
    client, cat = ledger.wrap(sdk(CHAT), account.id), {"model": "gpt-image-1", "prompt": "a cat"}
    details = {"text_tokens": 100, "image_tokens": 400}
    usage = {"input_tokens": 500, "input_tokens_details": details, "output_tokens": 1000}
    image = {"created": 1, "data": [{"b64_json": "AAAA"}], "usage": usage}
    completed = {"type": "image_generation.completed", "b64_json": "AAAA", "usage": usage}
    provider.scripts += [Script(extra=image), Script(extra=image), Script(events=[completed])]

    await done(client.images.generate(**cat))
    await done(client.images.edit(**cat, image=b"\x89PNG\r\n--"))
    await read(await done(client.images.generate(**cat, stream=True)))
    with pytest.raises(RequestError, match="unknown_model"):
        await done(client.images.generate(**cat | {"model": "dall-e-3"}))

    # Text is 5 a million, images 10, and output 40.
    assert (len(provider.requests), account.charges()) == (3, ["0.0445"] * 3)


async def test_speech_is_billed(sdk, ledger, account, provider):
    client, say = ledger.wrap(sdk(CHAT), account.id), {"voice": "ash", "input": "é" * 1000}
    audio = {"type": "speech.audio.delta", "audio": base64.b64encode(b"ID3").decode()}
    usage = {"input_tokens": 500, "output_tokens": 2000, "total_tokens": 2500}
    events = [audio, audio, {"type": "speech.audio.done", "usage": usage}]
    provider.scripts += [Script(text="ID3ID3"), Script(events=events), Script(text="ID3ID3")]

    for model in ("tts-1", "gpt-4o-mini-tts", "gpt-4o-mini-tts"):
        assert (await done(client.audio.speech.create(model=model, **say))).content == b"ID3ID3"

    # Tokens are 0.60 and 12 a million; characters are 15 a million. The last had no usage.
    assert account.charges() == ["~0.001", "0.0243", "0.015"]


async def test_transcription_is_billed(sdk, ledger, account, provider):
    create = ledger.wrap(sdk(CHAT), account.id).audio.transcriptions.create
    recording = {"file": ("call.mp3", b"ID3" * 1000)}
    by_second = {"text": "Hi", "usage": {"type": "duration", "seconds": 90}}
    usage = {"type": "tokens", "input_tokens": 1000, "output_tokens": 200, "total_tokens": 1200}
    usage["input_token_details"] = {"audio_tokens": 1000, "text_tokens": 0}
    provider.scripts += [Script(extra=by_second), Script(extra=by_second)]
    provider.scripts.append(Script(events=[{"type": "transcript.text.done", "usage": usage}]))

    assert (await done(create(model="whisper-1", **recording))).text == "Hi"
    assert await done(create(model="whisper-1", **recording, response_format="text")) == "Hi\n"
    await read(await done(create(model="gpt-4o-transcribe", **recording, stream=True)))

    # Audio tokens are 6 a million and output 10; an hour of whisper is 0.36.
    assert account.charges() == ["0.008", "0.009", "0.009"]
    assert "\r\n\r\njson\r\n" in provider.requests[1]["form"]
