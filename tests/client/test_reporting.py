"""`turn.report()` takes each library's own object, and the charge is the right one."""

from decimal import Decimal
from types import SimpleNamespace

import pytest

from turnledger_client import Rejected

# A million tokens of this model cost 3 in, 0.30 read, 3.75 written and 15 out.
MODEL = {"provider": "test", "model": "model"}
BOUNDS = {"max_input_tokens": 1000, "max_output_tokens": 1000}
# 1,000 plain, 8,000 read, 1,000 written and 1,000 out.
CACHED = "0.02415"
AI_SDK = {
    "inputTokens": 10_000,
    "outputTokens": 1000,
    "inputTokenDetails": {"cacheReadTokens": 8000, "cacheWriteTokens": 1000},
}
OLLAMA = {
    "model": "llama3",
    "message": {"role": "assistant", "content": "12345"},
    "context": [101, 102],
    "total_duration": 5_000_000,
    "prompt_eval_count": 10_000,
    "eval_count": 1000,
}
COHERE = {
    "billed_units": {"input_tokens": 400, "output_tokens": 100},
    "tokens": {"input_tokens": 900, "output_tokens": 110},
    "cached_tokens": 500,
}
SPAN = {
    "gen_ai.request.max_tokens": 50,
    "gen_ai.usage.input_tokens": 10_000,
    "gen_ai.usage.output_tokens": 1000,
    "gen_ai.usage.cache_read.input_tokens": 8000,
    "gen_ai.usage.cache_creation.input_tokens": 1000,
}


@pytest.fixture
def charge(ledger, account):
    def bill(*responses, **model):
        with ledger.turn(account.id, **MODEL | BOUNDS | model) as turn:
            for response in responses:
                turn.report(response)
        return turn.outcome if isinstance(turn.outcome, Rejected) else account.charges()[0]

    return bill


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (AI_SDK, CACHED),
        ({"text": "Hi", "usage": AI_SDK | {"cachedInputTokens": 8000}}, CACHED),
        (COHERE, "0.0027"),
        (SimpleNamespace(text="Hi", meta=COHERE), "0.0027"),
        ({"type": "message-end", "delta": {"usage": COHERE}}, "0.0027"),
        (OLLAMA, "0.045"),
        (SimpleNamespace(**OLLAMA), "0.045"),
        (SPAN, CACHED),
        (SimpleNamespace(name="chat", attributes=SPAN), CACHED),
    ],
)
def test_plain_shapes(response, expected, charge):
    assert charge(response) == expected


def test_ai_sdk_5_leaves_the_cache_out_of_anthropics_input(charge):
    usage = {"inputTokens": 1000, "outputTokens": 1000, "cachedInputTokens": 8000}

    assert charge(usage, provider="anthropic.messages", model="claude-sonnet-4-6") == "0.0204"


@pytest.mark.parametrize("write", ["cache_creation", "ephemeral_5m_input_tokens"])
def test_langchain(write, charge):
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, LLMResult

    usage = {"input_tokens": 10_000, "output_tokens": 1000, "total_tokens": 11_000}
    usage["input_token_details"] = {"cache_read": 8000, write: 1000}
    message = AIMessage("Hi", usage_metadata=usage)
    result = LLMResult(generations=[[ChatGeneration(message=message)]])

    assert [charge(each) for each in (message, message.usage_metadata, result)] == [CACHED] * 3


def test_langchain_chunks_count_once_singly_or_summed(charge):
    from langchain_core.messages import AIMessageChunk

    def chunk(tokens_in, out):
        usage = {"input_tokens": tokens_in, "output_tokens": out, "total_tokens": tokens_in + out}
        return AIMessageChunk("Hi", usage_metadata=usage)

    a, b, c = chunk(10_000, 100), chunk(0, 400), chunk(0, 500)

    assert [charge(a, b, c), charge(a, a + b, a + b + c), charge(a, b, c, a + b + c)] == [
        "0.045"
    ] * 3


@pytest.mark.slow
def test_pydantic_ai(charge):
    from pydantic_ai import Agent
    from pydantic_ai.messages import ModelResponse, TextPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.usage import RequestUsage

    usage = RequestUsage(
        input_tokens=10_000, output_tokens=1000, cache_read_tokens=8000, cache_write_tokens=1000
    )
    response = ModelResponse([TextPart("Hi")], usage=usage)
    result = Agent(FunctionModel(lambda *_: response)).run_sync("Hi")

    assert [charge(each) for each in (usage, response, result)] == [CACHED] * 3


@pytest.mark.slow
def test_litellm(charge):
    import litellm

    details = {"cache_creation_token_details": {"ephemeral_1h_input_tokens": 100_000}}
    usage = litellm.Usage(
        prompt_tokens=101_000,
        completion_tokens=1000,
        total_tokens=102_000,
        cache_creation_input_tokens=100_000,
        prompt_tokens_details=details,
    )
    claude = {"provider": "anthropic", "model": "claude-sonnet-4-6"}

    # An hour's cache writes cost 6 a million.
    assert (
        charge(usage, **claude) == charge(litellm.ModelResponse(usage=usage), **claude) == "0.618"
    )


@pytest.mark.slow
def test_an_agent_runs_total_is_priced_call_by_call(charge):
    from agents import RunContextWrapper, Usage

    total, gpt = Usage(), {"provider": "openai", "model": "gpt-5.4"}
    for _ in range(6):
        total.add(Usage(requests=1, input_tokens=50_000, output_tokens=1000, total_tokens=51_000))
    result = SimpleNamespace(context_wrapper=RunContextWrapper(None, usage=total))

    # 300,000 at 2.50 and 6,000 at 15, none of it at the rates for a long prompt.
    assert charge(total, **gpt) == charge(result, **gpt) == "0.84"
    total.request_usage_entries.clear()
    assert charge(total, **gpt).status == 422


def test_gemini_with_its_grounding(charge):
    from google.genai import types

    response = types.GenerateContentResponse(
        candidates=[{"grounding_metadata": {"web_search_queries": ["a", "b", "a", ""]}}],
        usage_metadata={
            "prompt_token_count": 1000,
            "candidates_token_count": 200,
            "prompt_tokens_details": [{"modality": "TEXT", "token_count": 1000}],
        },
    )

    # Input is 0.30 a million and output 2.50. Gemini 2.5 charges 0.035 for a grounded prompt.
    assert charge(response, provider="google", model="gemini-2.5-flash") == "0.0358"


def test_tools_can_be_given_by_hand(ledger, account):
    gpt = {"provider": "openai", "model": "gpt-4o"}
    usage = {"input_tokens": 1000, "output_tokens": 200}

    with ledger.turn(account.id, **gpt, **BOUNDS) as turn:
        turn.report(usage)
        turn.report_tools(web_search=5)
        with pytest.raises(ValueError, match="whole number"):
            turn.report_tools(web_search=-1)
    later = ledger.report(account.id, "later", **gpt, response=usage, tools={"web_search": 5})

    assert turn.outcome.charge == later.charge == Decimal("0.0045") + 5 * Decimal("0.01")


def test_no_text_reaches_the_server(new_ledger, gateway, account):
    llama_cpp = {"content": "12345", "tokens": [7, 8], "prompt_tokens": 9, "completion_tokens": 1}

    for number, response in enumerate((OLLAMA, llama_cpp)):
        new_ledger(gateway.url).report(account.id, str(number), **MODEL, response=response)

    assert [body["usage"] for body in gateway.bodies("/v1/turns")] == [
        {"prompt_eval_count": 10_000, "eval_count": 1000},
        {"tokens": [], "prompt_tokens": 9, "completion_tokens": 1},
    ]


def test_counts_that_the_server_cannot_read_wait_in_the_spool(charge, ledger, account):
    outcome = charge({"tokens_evaluated": 10_000, "tokens_predicted": 1000})

    assert (outcome.status, account.usage()) == (422, [])
    assert [entry.state for entry in ledger.spool.entries()] == ["rejected"]


@pytest.mark.parametrize(
    "response", ["only text", {"messages": []}, {"usage": {"input_tokens": 0}}]
)
def test_an_estimate_is_never_silent(response, charge, caplog):
    assert charge(response) == "~0.003"
    assert f"estimate, since the {type(response).__name__} that was reported" in caplog.text
