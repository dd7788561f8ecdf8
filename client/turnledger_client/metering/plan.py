"""What to hold for one call, as worked out from its request."""

import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from turnledger_client.transport import Json, without_none

_OUTPUT_TOKENS = 4096
# Thinking counts against the output limit, so a low one can leave no room for the answer.
_REASONING_OUTPUT_TOKENS = 32_000
_REASONING_MODEL = re.compile(
    r"(^|[/.:])(o\d|gpt-([5-9]|oss)(?!.*chat))|gemini-(2\.5|[3-9]|.*latest)(?!.*tts)"
    r"|claude-(?![23]|instant|v2)|grok-[3-9]|deepseek-(r|v[4-9])|magistral|qwq|reason|think"
)
_HOSTS = {
    "openrouter.ai": "openrouter",
    "api.deepseek.com": "deepseek",
    "generativelanguage.googleapis.com": "google",
    "api.groq.com": "groq",
    "api.x.ai": "x-ai",
    "api.mistral.ai": "mistral",
    "api.together.xyz": "together",
    "api.fireworks.ai": "fireworks",
    "api.cerebras.ai": "cerebras",
    "api.perplexity.ai": "perplexity",
    "azure.com": "azure",
    "azure-api.net": "azure",
    "amazonaws.com": "aws",
    "api.aws": "aws",
}


@dataclass(slots=True)
class Plan:
    """`added_limit` is the output limit that the client sends because the app set none.

    `fallbacks` are the models that the provider may try next. Each is held as well.
    """

    provider: str
    model: str
    max_input_tokens: int
    max_output_tokens: int
    prompt_bytes: int
    service_tier: str | None = None
    added_limit: int | None = None
    provider_picks_model: bool = False
    fallbacks: list[Plan] = field(default_factory=list)

    def hold_fields(self) -> Json:
        return without_none(
            provider=self.provider,
            model=self.model,
            max_input_tokens=self.max_input_tokens,
            max_output_tokens=self.max_output_tokens,
            service_tier=self.service_tier,
        )


def default_output_limit(model: str, asks_to_reason: bool) -> int:
    reasons = asks_to_reason or _REASONING_MODEL.search(model.lower())
    return _REASONING_OUTPUT_TOKENS if reasons else _OUTPUT_TOKENS


def provider_at(base_url: object, default: str) -> str:
    """Other providers serve OpenAI's and Anthropic's APIs at their own prices."""
    host = f".{urlsplit(str(base_url)).hostname}"
    return next((name for end, name in _HOSTS.items() if host.endswith(f".{end}")), default)
