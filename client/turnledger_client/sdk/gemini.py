"""Decides whether a request to the Gemini API or Vertex AI is metered, free or refused."""

import re
from typing import Any

from turnledger_client.metering import bounds
from turnledger_client.metering.meter import Meter
from turnledger_client.metering.plan import Plan
from turnledger_client.metering.text_requests import unmetered
from turnledger_client.names import known_tier
from turnledger_client.sdk.events import Events
from turnledger_client.sdk.exchange import Exchange, amended, json_body
from turnledger_client.transport import Json, encode
from turnledger_client.usage import field, items

_METERED = re.compile(
    r"/([^/]+):(generateContent|streamGenerateContent|embedContent|batchEmbedContents)$"
)
_FREE = re.compile(r"(:(countTokens|computeTokens|cancel)|/cancel|/files(:register)?)$")


def exchange_for(request: Any, meter: Meter) -> Exchange | None:
    """How to meter an httpx request, or None if it is free."""
    path, provider = request.url.path, meter.provider or "google"
    if found := _METERED.search(path):
        return _content(found[1], found[2], request.read(), provider, meter)
    if path.endswith("/interactions"):
        return _interaction(request.read(), provider, meter)
    if _FREE.search(path):
        return None
    raise unmetered(f"{request.method} {path}")


def _content(model: str, method: str, content: bytes, provider: str, meter: Meter) -> Exchange:
    body = json_body(content)
    contents = [*items(body, "contents"), body.get("systemInstruction"), body.get("content")]
    contents += [field(each, "content") for each in items(body, "requests")]
    prompt = {
        "model": model,
        "input": [_part(part) for each in contents for part in items(each, "parts")],
        "tools": [_tool(tool) for tool in items(body, "tools")],
        "container": body.get("cachedContent"),
    }
    bound, prompt_bytes = bounds.measure(prompt, len(content), meter.context_tokens)
    plan = Plan(provider, model, bound, 0, prompt_bytes, known_tier(body.get("serviceTier")))
    if method.endswith("enerateContent"):
        config = body.get("generationConfig") or {}
        limited = _limited(plan, config, "maxOutputTokens", config.get("thinkingConfig"), meter)
        plan.max_output_tokens *= int(config.get("candidateCount") or 1)
        content = amended(content, body, {"generationConfig": limited} if limited else {})
    return Exchange(plan, content, Events if method.startswith("stream") else None)


def _interaction(content: bytes, provider: str, meter: Meter) -> Exchange:
    body = json_body(content)
    if body.get("background") or not isinstance(body.get("model"), str):
        raise unmetered("an agent or a background interaction, whose usage arrives after the call")
    prompt = body | {"container": body.get("previous_interaction_id")}
    bound, prompt_bytes = bounds.measure(prompt, len(content), meter.context_tokens)
    tier = known_tier(body.get("service_tier"))
    plan = Plan(provider, body["model"], bound, 0, prompt_bytes, tier)
    config = body.get("generation_config") or {}
    limited = _limited(plan, config, "max_output_tokens", config.get("thinking_level"), meter)
    content = amended(content, body, {"generation_config": limited} if limited else {})
    return Exchange(plan, content, Events if body.get("stream") else None)


def _limited(plan: Plan, config: Json, name: str, thinking: object, meter: Meter) -> Json | None:
    """Put the output limit in the plan. Returns the config to send, if it had no limit."""
    if config.get(name) is not None:
        plan.max_output_tokens = int(config[name])
        return None
    plan.max_output_tokens = plan.added_limit = meter.output_limit(plan.model, thinking)
    return config | {name: plan.added_limit}


def _part(part: Json) -> object:
    if attached := part.get("inlineData") or part.get("fileData"):
        media_type = attached.get("mimeType") or attached.get("mime_type")
        return bounds.media_part(media_type, attached.get("data", ""))
    return part.get("text") or encode(part).decode()


def _tool(tool: Json) -> Json:
    is_own = tool.keys() <= {"functionDeclarations"}
    return tool | {"type": "function" if is_own else "built_in"}
