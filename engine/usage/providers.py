"""Providers, under the many names that libraries give them."""

import functools
import re

_SPELLINGS = {
    "aws": "bedrock amazon-bedrock aws-bedrock bedrock-converse amazon-bedrock-converse "
    "anthropic-bedrock bedrock-anthropic",
    "azure": "azure-openai azure-ai azure-text azure-foundry azure-responses az",
    "cohere": "cohere-chat",
    "fireworks": "fireworks-ai",
    "google": "gemini google-gla google-genai google-generative-ai google-ai google-ai-studio",
    "mistral": "mistralai mistral-ai",
    "moonshotai": "moonshot",
    "openai": "openai-chat openai-responses text-completion-openai",
    "together": "together-ai togetherai",
    "vertex": "vertex-ai vertex-ai-beta vertexai google-vertex google-vertexai google-cloud "
    "google-anthropic-vertex anthropic-vertex googlevertex",
    "voyageai": "voyage",
    "x-ai": "xai grok",
}
_CANONICAL = {name: provider for provider, names in _SPELLINGS.items() for name in names.split()}
# OpenTelemetry and Vercel name some providers in two words: gcp.vertex_ai, google.vertex.chat.
_CLOUD = re.compile(r"^(gcp|google)\.(?=vertex|gemini)")
_SPELLED_WITH_A_DOT = {"gcp.gen_ai": "google", "x.ai": "x-ai", "z.ai": "zai"}
_APIS = re.compile(
    r"(\.(chat|responses|messages|completions?|embeddings?|text-?embedding|image|speech"
    r"|transcription|reranking|generative-ai|interactions|realtime|anthropic|bedrock|maas"
    r"|ai|openai|inference))+$"
)

GOOGLE = ("google", "vertex")
# These route to many providers, and name the one they chose in the model: openai/gpt-4o.
GATEWAYS = ("gateway", "litellm", "litellm_proxy")


@functools.lru_cache(maxsize=1024)
def canonical(provider: str) -> str:
    """One name for each provider, given any lower-case spelling. Unknown names stay as they are."""
    if provider in _SPELLED_WITH_A_DOT:
        return _SPELLED_WITH_A_DOT[provider]
    bare = _APIS.sub("", _CLOUD.sub("", provider))
    return _CANONICAL.get(bare.replace("_", "-"), bare)


def grounds_by_prompt(model: str) -> bool:
    """Gemini up to 2.x charges for a grounded prompt once, however many queries it made."""
    return "gemini-1." in model or "gemini-2." in model
