"""Every number in the installed libraries' usage types is in a reader's table.

When an upgrade of a library fails this, find out what the new field costs and add it to its family.
"""

import pkgutil

import pytest
from pydantic import BaseModel, TypeAdapter

from engine.usage.families import opentelemetry, pydantic_ai
from engine.usage.fields import take
from engine.usage.reader import family_of
from engine.usage.stated import Stated

TYPES = """
    openai.types:CompletionUsage
    openai.types.create_embedding_response:Usage
    openai.types.responses:ResponseUsage
    openai.types.images_response:Usage
    openai.types.batch_usage:BatchUsage
    openai.types.realtime:RealtimeResponseUsage
    openai.types.audio.transcription:UsageTokens
    openai.types.audio.transcription:UsageDuration
    openai.types.live:SessionUsage
    anthropic.types:Usage
    anthropic.types:MessageDeltaUsage
    anthropic.types.beta:BetaUsage
    anthropic.types.beta:BetaMessageDeltaUsage
    anthropic.types.beta:BetaManagedAgentsSessionUsage
    google.genai.types:GenerateContentResponseUsageMetadata
    google.genai.types:UsageMetadata
    google.genai.interactions:Usage
    cohere:Usage
    cohere:ApiMeta
    groq.types:CompletionUsage
    mistralai.client.models:UsageInfo
    mistralai.client.models:ConversationUsageInfo
    mistralai.client.models:OCRUsageInfo
    ollama:ChatResponse
    ollama:GenerateResponse
    ollama:EmbedResponse
    perplexity.types:UsageInfo
    perplexity.types:ResponsesUsage
    perplexity.types:EmbeddingsUsage
    langchain_core.messages.ai:UsageMetadata
    pydantic_ai.usage:RequestUsage
    pydantic_ai.usage:RunUsage
    agents.usage:Usage
    litellm.types.utils:Usage
    litellm.types.utils:ImageUsage
    litellm.types.utils:TranscriptionUsageTokensObject
""".split()  # noqa: SIM905
VARIANTS = 8


def example(schema, definitions, variant):
    """A value with every field filled in. `variant` picks among alternatives."""
    if "$ref" in schema:
        return example(definitions[schema["$ref"].rpartition("/")[2]], definitions, variant)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        listed = [choice for choice in choices if choice.get("type") != "null"]
        # A plain string beside named values only lets the SDK accept a future one.
        named = [choice for choice in listed if choice != {"type": "string"}] or listed
        return example(named[variant % len(named)], definitions, variant)
    if values := schema.get("enum") or ("const" in schema and [schema["const"]]):
        return values[variant % len(values)]
    if schema.get("type") == "array":
        return [example(schema["items"], definitions, variant)]
    if schema.get("type") == "object":
        fields = schema.get("properties", {}).items()
        return {name: example(field, definitions, variant) for name, field in fields}
    return {"integer": 1, "number": 1, "string": "1" if "Amount" in str(schema) else ""}.get(
        schema.get("type")
    )


def unknown_in(kind):
    found = set()
    for by_alias in (False, True):
        schema = TypeAdapter(kind).json_schema(by_alias=by_alias)
        for variant in range(VARIANTS):
            usage = example(schema, schema.get("$defs"), variant)
            assert any(usage.values())
            found |= set(take(usage, family_of(usage).fields, Stated()).unknown or ())
    return found


@pytest.mark.parametrize("name", TYPES)
def test_every_number_of_a_usage_type_is_in_its_familys_table(name):
    assert unknown_in(pkgutil.resolve_name(name)) == set()


def test_the_walk_finds_a_new_field_however_deep_it_is():
    class Details(BaseModel):
        cached_tokens: int
        warm_tokens: int | None

    class Usage(BaseModel):
        prompt_tokens: int
        prompt_tokens_details: Details | None

    assert unknown_in(Usage) == {"prompt_tokens_details.warm_tokens"}


def test_every_usage_attribute_of_opentelemetrys_conventions_is_read():
    module = "opentelemetry.semconv._incubating.attributes.gen_ai_attributes"
    conventions = vars(pkgutil.resolve_name(module))
    names = {name for key, name in conventions.items() if key.startswith("GEN_AI_USAGE_")}
    assert len(names) > 5
    assert names <= opentelemetry.FAMILY.fields.keys()


def test_every_unit_that_pydantic_ai_can_take_from_the_catalogue_is_read():
    from genai_prices.data_units import unit_data

    assert unit_data.keys() <= pydantic_ai.FAMILY.fields.keys()
