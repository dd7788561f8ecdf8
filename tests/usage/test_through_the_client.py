"""`turn.report()` with each library's own object. The AI SDK's objects are plain JSON."""

import pkgutil
from decimal import Decimal

import pytest

from tests.usage import shapes
from turnledger_client import Turnledger

SONNET = "anthropic", "claude-sonnet-4-6"


def made(name, *args, **fields):
    """Libraries are imported when a test runs, because they are slow to import."""
    return pkgutil.resolve_name(name)(*args, **fields)


def langchain(shape):
    usage = shapes.WRITING[shape] | {"total_tokens": 11_000}
    return made("langchain_core.messages:AIMessage", "a private reply", usage_metadata=usage)


def langchain_anthropic():
    usage = made("anthropic.types:Usage", **shapes.ANTHROPIC)
    return made("langchain_anthropic.chat_models:_create_usage_metadata", usage)


def agents_run():
    run = made("agents.usage:Usage")
    for _ in range(6):
        call = {"input_tokens": 50_000, "output_tokens": 1000, "total_tokens": 51_000}
        run.add(made("agents.usage:Usage", requests=1, **call))
    return run


def ollama_response():
    message = {"role": "assistant", "content": "a private reply"}
    counts = {"prompt_eval_count": 1000, "eval_count": 100, "total_duration": 5 * 10**9}
    return made("ollama:ChatResponse", message=message, **counts)


def gemini_live():
    audio = [{"modality": "AUDIO", "token_count": 1000}]
    usage = {"response_token_count": 1000, "response_tokens_details": audio}
    return made("google.genai.types:LiveServerMessage", usage_metadata=usage)


def openai_response():
    usage = {"input_tokens": 1000, "output_tokens": 0, "total_tokens": 1000}
    searches = {"web_search": {"num_requests": 5}}
    return made("openai.types.responses:Response.construct", usage=usage, tool_usage=searches)


CASES = {
    "LangChain": (lambda: langchain("LangChain"), SONNET, "0.02415"),
    "LangChain, by lifetime": (lambda: langchain("LangChain, by lifetime"), SONNET, "0.02415"),
    "LangChain, from Anthropic's": (langchain_anthropic, SONNET, "0.02415"),
    "pydantic-ai": (
        lambda: made("pydantic_ai.usage:RequestUsage", **shapes.WRITING["pydantic-ai"]),
        SONNET,
        "0.02415",
    ),
    "pydantic-ai, a run": (
        lambda: made("pydantic_ai.usage:RunUsage", requests=2, **shapes.WRITING["pydantic-ai"]),
        SONNET,
        "0.02415",
    ),
    "AI SDK 7": (lambda: shapes.WRITING["AI SDK 7"], SONNET, "0.02415"),
    "AI SDK 6": (lambda: shapes.WRITING["AI SDK 6"], SONNET, "0.02415"),
    "AI SDK 5": (lambda: shapes.READING["AI SDK 5, Anthropic"], SONNET, "0.0204"),
    "LiteLLM": (
        lambda: made("litellm.types.utils:Usage", **shapes.LITELLM_FOR_AN_HOUR),
        SONNET,
        "0.618",
    ),
    "Cohere": (lambda: made("cohere:Usage", **shapes.COHERE), ("test", "model"), "0.0027"),
    "Agents SDK": (agents_run, ("openai", "gpt-5.4"), "0.84"),
    "Ollama": (ollama_response, ("test", "model"), "0.0045"),
    "OpenTelemetry": (lambda: shapes.WRITING["OpenTelemetry"], SONNET, "0.02415"),
    "Gemini Live": (gemini_live, ("gemini", "gemini-live-2.5-flash"), "0.012"),
    "Gemini Interactions": (
        lambda: made("google.genai.interactions:Usage", **shapes.READING["Gemini Interactions"]),
        ("test", "model"),
        "0.0204",
    ),
    "OpenAI's searches": (openai_response, ("openai", "gpt-5"), "0.05125"),
    "transcription": (
        lambda: made(
            "openai.types.audio:Transcription", text="", usage={"type": "duration", "seconds": 60}
        ),
        ("openai", "whisper-1"),
        "0.006",
    ),
}


@pytest.fixture
def reported(site, tmp_path):
    """Reports an object in a turn of its own, and gives the turn's outcome and the tenant."""
    tenant = site.tenant(postpaid=True)
    ledger = Turnledger(site.url, site.key, spool_dir=tmp_path / "spool")

    def report(what, provider, model):
        bounds = {"max_input_tokens": 1000, "max_output_tokens": 1000}
        with ledger.turn(tenant.id, provider=provider, model=model, **bounds) as turn:
            turn.report(what)
        return turn.outcome, tenant

    yield report
    ledger.close()


@pytest.mark.parametrize("name", CASES)
def test_a_librarys_own_object_is_charged_what_the_provider_charges(site, reported, name):
    make, model, charge = CASES[name]

    outcome, tenant = reported(make(), *model)

    assert (outcome.charge, outcome.estimated) == (Decimal(charge), False)
    assert site.sql("SELECT name FROM uncharged_usage WHERE tenant = %s", [tenant.key]) == []


def test_a_runs_total_without_its_entries_is_refused(site, reported):
    _, tenant = reported(made("agents.usage:Usage", **shapes.RUN), "openai", "gpt-5.4")

    assert site.api.all(f"/v1/tenants/{tenant.id}/usage") == []
    [(detail,)] = site.sql("SELECT detail FROM refusals WHERE tenant = %s", [tenant.key])
    assert "adds up 6 calls" in detail
