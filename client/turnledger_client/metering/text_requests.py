"""Plans requests in the formats of OpenAI's and Anthropic's text APIs."""

import functools
import logging
from dataclasses import replace

from turnledger_client.errors import Unmetered
from turnledger_client.metering import bounds
from turnledger_client.metering.meter import Meter
from turnledger_client.metering.plan import Plan
from turnledger_client.names import known_tier
from turnledger_client.transport import Json
from turnledger_client.usage import field

log = logging.getLogger("turnledger")

# The names of each API's output limit. The first is the one that is sent if the app set none.
_LIMIT_FIELDS = {
    "chat/completions": ("max_tokens", "max_completion_tokens"),
    "completions": ("max_tokens",),
    "responses": ("max_output_tokens",),
    "messages": ("max_tokens",),
}
# Mistral answers 422 to `stream_options`, and ends every stream with its usage unasked.
_NO_STREAM_OPTIONS = ("mistral",)


def unmetered(what: str) -> Unmetered:
    return Unmetered(
        f"a wrapped client cannot bill {what}; call it on the unwrapped client, "
        "and bill it with Turnledger.turn(), report() or event()"
    )


def plan_request(api: str, body: Json, size: int, provider: str, meter: Meter) -> tuple[Plan, Json]:
    """The plan, and the fields to add to the request so that it is bounded and gives usage."""
    if not isinstance(model := body.get("model"), str):
        raise unmetered("a request that names no model")
    if api == "responses":
        _check_response(body)
    bound, prompt_bytes = bounds.measure(body, size, meter.context_tokens)
    plan = Plan(provider, model, bound, 0, prompt_bytes, requested_tier(body))
    changes: Json = {}

    names = _LIMIT_FIELDS.get(api, ())
    if given := [int(body[name]) for name in names if body.get(name) is not None]:
        plan.max_output_tokens = max(given)
    elif api != "embeddings":
        plan.max_output_tokens = meter.output_limit(model, asks_to_reason(body))
        if names:
            # OpenAI's reasoning models refuse the old name, and other servers may ignore the new.
            name = names[-1] if provider in ("openai", "azure") else names[0]
            changes[name] = plan.added_limit = plan.max_output_tokens
    plan.max_output_tokens *= int(body.get("best_of") or body.get("n") or 1)

    if api.endswith("completions") and body.get("stream") and provider not in _NO_STREAM_OPTIONS:
        options = body.get("stream_options") or {}
        if not options.get("include_usage"):
            changes["stream_options"] = options | {"include_usage": True}
    if api == "messages":
        plan.fallbacks = fallback_plans(plan, body.get("fallbacks"))
    # `models` is OpenRouter's list of fallbacks.
    plan.provider_picks_model = bool(plan.fallbacks or body.get("models"))
    return plan, changes


def asks_to_reason(options: Json) -> bool:
    settings = (options.get(name) for name in ("reasoning", "reasoning_effort", "thinking"))
    return any(
        each and (field(each, "effort") or field(each, "type") or each) not in ("none", "disabled")
        for each in settings
    )


def fallback_plans(plan: Plan, fallbacks: object) -> list[Plan]:
    """Anthropic may charge for an attempt by each fallback model, at that model's price."""
    if fallbacks == "default":
        # The request does not say which model that is, so it is held like the first.
        return [replace(plan)]
    return [
        replace(
            plan,
            model=each["model"],
            max_output_tokens=each.get("max_tokens") or plan.max_output_tokens,
            service_tier=requested_tier(each) or plan.service_tier,
        )
        for each in (fallbacks if isinstance(fallbacks, list) else ())
        if isinstance(each, dict) and "model" in each
    ]


def requested_tier(body: Json) -> str | None:
    return "fast" if body.get("speed") == "fast" else known_tier(body.get("service_tier"))


def _check_response(body: Json) -> None:
    if body.get("background"):
        raise unmetered("a background response, whose usage arrives after the call")
    kinds = bounds.tool_types(body)
    if "image_generation" in kinds:
        raise unmetered("the image_generation tool, which another model serves")
    if "code_interpreter" in kinds:
        _warn_of_container_fee()


@functools.cache
def _warn_of_container_fee() -> None:
    log.warning("code interpreter containers have a fee that no reply shows; bill it with event()")
