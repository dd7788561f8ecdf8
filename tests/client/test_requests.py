"""What a wrapped client sends, reserves and refuses."""

import json

import pytest

from tests.client.apps import ANTHROPIC, CHAT, MESSAGES, RESPONSES, done
from turnledger_client import Unmetered
from turnledger_client.metering.meter import Meter
from turnledger_client.metering.plan import provider_at
from turnledger_client.sdk.endpoints import text_exchange
from turnledger_client.sdk.events import Events

DATA = "A" * 400_000


def planned(api="chat/completions", provider="openai", **body):
    content = json.dumps({"model": "m"} | body).encode()
    exchange = text_exchange(api, content, provider, Meter(None))
    return exchange.plan, json.loads(exchange.content)


def said(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def test_an_output_limit_is_sent_and_held_for_each_choice(new_ledger, gateway, account, provider):
    client = new_ledger(gateway.url).wrap(CHAT.client(provider.url), account.id)

    CHAT.call(client, n=3)
    CHAT.call(client, extra_body={"max_tokens": 50})
    RESPONSES.call(client, input="naïve 日本")

    chat, limited, response = provider.requests
    assert (chat["max_completion_tokens"], chat["messages"]) == (4096, MESSAGES)
    assert "max_completion_tokens" not in limited
    assert (response["max_output_tokens"], response["input"]) == (4096, "naïve 日本")
    assert [hold["max_output_tokens"] for hold in gateway.bodies("/v1/holds")] == [12288, 50, 4096]


def test_other_providers_get_their_own_name_and_limit():
    assert provider_at("https://api.deepseek.com", "openai") == "deepseek"
    assert provider_at("https://notopenrouter.ai", "openai") == "openai"
    assert planned(provider="deepseek")[1]["max_tokens"] == 4096


@pytest.mark.parametrize(
    ("body", "least", "prompt_bytes"),
    [
        (said({"type": "text", "text": "é" * 100}), 200, 200),
        (said({"type": "tool_use", "id": "a", "input": {}}), 2, 2),
        (said({"type": "image_url", "image_url": {"url": DATA}}), 12_000, 0),
        (said({"type": "image", "source": {"type": "url", "url": "u"}}), 12_000, 0),
        (said({"type": "input_audio", "input_audio": {"data": DATA}}), 16_000, 0),
        (said({"type": "document", "source": {"type": "text", "data": DATA}}), 400_000, 400_000),
        (said({"type": "document", "source": {"type": "base64", "data": DATA}}), 128_000, 0),
        (said({"type": "file", "file": {"file_id": "f"}}), 128_000, 0),
        ({"input": "hi", "previous_response_id": "r"}, 128_000, 2),
        ({"tools": [{"type": "mcp"}]}, 129_000, 16),
    ],
)
def test_the_input_is_bounded(body, least, prompt_bytes):
    plan, _ = planned(**body)

    assert least <= plan.max_input_tokens <= least + 1000
    assert plan.prompt_bytes == prompt_bytes


async def test_work_that_cannot_be_billed_is_refused(sdk, ledger, account, provider):
    gpt, claude = ledger.wrap(sdk(CHAT), account.id), ledger.wrap(sdk(ANTHROPIC), account.id)

    for call in (
        lambda: gpt.images.generate(prompt="a cat"),
        lambda: gpt.with_options(timeout=5).fine_tuning.jobs.create(model="m", training_file="f"),
        lambda: gpt.audio.transcriptions.create(model="m", file=b"a", response_format="srt"),
        lambda: RESPONSES.call(gpt, background=True),
        lambda: RESPONSES.call(gpt, tools=[{"type": "image_generation"}]),
        lambda: claude.messages.batches.create(requests=[]),
    ):
        with pytest.raises(Unmetered):
            await done(call())
    with pytest.raises((Unmetered, TypeError), match="cannot bill a WebSocket"):
        gpt.responses.connect()._prepare_url()
    assert not provider.requests

    count = await done(claude.messages.count_tokens(model="m", messages=MESSAGES))
    assert (count.input_tokens, account.charges()) == (1000, [])


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_running_counts_are_replaced_however_the_bytes_arrive(newline, ledger, account):
    chunks = [
        {"choices": [{"delta": {"content": "é"}}], "usage": {"prompt_tokens": n}}
        for n in (3000, 5000, 4000)
    ]
    lines = [": ping", *(f"data: {json.dumps(c, ensure_ascii=False)}" for c in chunks)]
    raw = (newline * 2).join([*lines, "data: [DONE]"]).encode()
    bounds = {"max_input_tokens": 5000, "max_output_tokens": 0}

    with ledger.turn(account.id, provider="test", model="penny", **bounds) as turn:
        events = Events(turn, hide_usage=True)
        passed = b"".join(events.feed(bytes([byte])) for byte in raw) + events.rest()

    assert (passed, events.ended, turn.so_far.completion_bytes) == (raw, True, 6)
    assert account.charges() == ["0.004"]
