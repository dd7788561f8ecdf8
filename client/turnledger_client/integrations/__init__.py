"""One module for each library. None is imported until the app uses that library."""

import importlib
import sys
from types import ModuleType
from typing import cast

from turnledger_client.metering.meter import Meter

# The module that meters each kind of object, by the package and name of a base class.
_BY_BASE_CLASS = {
    ("openai", "OpenAI"): "openai_anthropic",
    ("openai", "AsyncOpenAI"): "openai_anthropic",
    ("anthropic", "BaseClient"): "openai_anthropic",
    ("google", "Client"): "google_genai",
    ("langchain_core", "BaseChatModel"): "langchain",
    ("pydantic_ai", "Model"): "pydantic_ai",
}
# The libraries that can tell of a call that is not metered, by a module that shows they are in use.
_WATCHED = {"langchain_core.language_models.chat_models": "langchain", "litellm.main": "litellm"}


def _load(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def wrap[Client](client: Client, meter: Meter) -> Client:
    if client is sys.modules.get("litellm", NotImplemented):
        _load("litellm").install(meter)
        return client
    for base in type(client).__mro__:
        if name := _BY_BASE_CLASS.get((base.__module__.partition(".")[0], base.__name__)):
            return cast(Client, _load(name).wrap(client, meter))
    raise TypeError(
        f"cannot wrap a {type(client).__name__}. wrap() takes an openai, anthropic or google-genai "
        "client, a LangChain chat model (before bind_tools or with_fallbacks), a pydantic-ai "
        "model, or the litellm module"
    )


def watch_for_unmetered_calls() -> None:
    for module, name in _WATCHED.items():
        if module in sys.modules:
            _load(name).watch()
