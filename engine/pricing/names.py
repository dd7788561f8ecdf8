"""The spellings under which a model's price is looked for, and the names nearest to a wrong one."""

import heapq
import re
from collections.abc import Iterable
from dataclasses import dataclass

from engine.usage import providers

# Where the catalogue has no price of a provider's own, it says to use those of these makers.
MAKERS = {
    "azure": ("openai", "anthropic", "deepseek", "x-ai", "moonshotai"),
    "google": ("anthropic",),
}
# The catalogue has one list for the Gemini API and Vertex. An operator can price Vertex apart.
_LISTED_AS = {"vertex": "google"}

_MONTH_DAY = r"(0[1-9]|1[0-2])-?(0[1-9]|[12]\d|3[01])"
_DATE_SUFFIX = re.compile(rf"([-@]20\d\d-?{_MONTH_DAY}|-preview-\d\d-(\d\d|20\d\d))$")
_BEDROCK_VERSION = re.compile(r"-v\d(:\d)?$")
_PREFIX = re.compile(r"([\w.-]+)[/:](.+)")
# LiteLLM can name the API between the provider and the model.
_ROUTES = ("converse", "invoke", "responses")
_RESOURCE = re.compile(
    r"arn:aws[\w-]*:bedrock:[\w-]*:\d*:(?:foundation-model|inference-profile)/(.+)"
    r"|(?:projects/[^/]+/locations/[^/]+/)?publishers/[^/]+/models/(.+)"
)
_FINE_TUNE = re.compile(r"(ft:[^:]+?)(-\d{4})?:[^:]*:[^:]*:.+")


@dataclass(frozen=True, slots=True)
class Search:
    """Where to look for a price. Each list has the closest match first."""

    hosts: list[str]
    lists: list[str]
    spellings: list[str]


def search(provider: str, model: str) -> Search:
    """Both names are in lower case."""
    host, names = providers.canonical(provider), [model]
    if host in providers.GATEWAYS and (routed := _PREFIX.fullmatch(model)):
        host = providers.canonical(routed[1])
    home = _LISTED_AS.get(host, host)
    lists = [home, *MAKERS.get(home, ())]

    while (prefixed := _PREFIX.fullmatch(names[-1])) and _only_a_route(prefixed[1], lists):
        names.append(prefixed[2])
    if resource := _RESOURCE.fullmatch(names[-1]):
        names.append(resource[1] or resource[2])
    if tuned := _FINE_TUNE.fullmatch(names[-1]):
        names.append(tuned[1])
    spellings = [spelling for name in names for spelling in undated(home, name)]
    return Search(list(dict.fromkeys([host, home])), lists, list(dict.fromkeys(spellings)))


def undated(provider: str, name: str) -> list[str]:
    """The name, and the name without the version or date of a release."""
    bare = _BEDROCK_VERSION.sub("", name) if provider == "aws" else name
    return [name, bare, _DATE_SUFFIX.sub("", bare)]


def _only_a_route(prefix: str, lists: list[str]) -> bool:
    named = providers.canonical(prefix)
    return prefix in _ROUTES or _LISTED_AS.get(named, named) in lists


class Index:
    """Finds the names that share the most pairs of letters with another.

    It runs while a wallet is locked, for which `difflib` is too slow.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._pairs = {name: _pairs(name) for name in sorted(names, key=lambda n: (len(n), n))}

    def nearest(self, name: str, most: int = 3) -> list[str]:
        """A name that the wrong one starts with comes earlier: `gpt-4o` for `gpt-4o-prod`."""
        wanted = _pairs(name)
        scores = {
            known: 2 * len(wanted & pairs) / (len(wanted) + len(pairs)) + name.startswith(known) / 4
            for known, pairs in self._pairs.items()
        }
        best = heapq.nlargest(most, scores, key=scores.__getitem__)
        return [known for known in best if scores[known] >= 0.4]


def _pairs(name: str) -> frozenset[str]:
    padded = f" {re.sub(r'[ ._]', '-', name)} "
    return frozenset(padded[n : n + 2] for n in range(len(padded) - 1))
