"""What is known so far about the cost of one call."""

from collections import Counter

from turnledger_client import replies, usage
from turnledger_client.transport import Json, without_none

BYTES_PER_TOKEN = 4


class Report:
    """Collects a call's usage from its response, or from the events of its stream.

    The model is the one that was asked for, since a deployment or an alias has a price of its
    own. The reply's name counts only where the provider chose another model.
    """

    def __init__(self, provider: str, model: str, tier: str | None = None) -> None:
        self.provider, self.model, self.tier = provider, model, tier
        self.provider_picks_model = model.endswith(("/auto", "model-router"))
        self.usage: Json | None = None
        self.tokens: Json | None = None
        self.tools: Counter[str] = Counter()
        self.prompt_bytes: int | None = None
        self.completion_bytes = 0
        self.hit_output_limit = False
        self._requested_model = model
        self._queries: set[str] = set()

    @property
    def measured(self) -> bool:
        """Whether there are counts to bill. Without them the server makes an estimate."""
        return _has_count(self.tokens or self.usage)

    def observe(self, source: object) -> bool:
        """Take in a response, a stream event or a usage object. True if it carried usage."""
        response, counts = usage.find_usage(source)
        if self.provider_picks_model:
            self.model = replies.served_model(response, self._requested_model) or self.model
        elif fallback := replies.fallback_model(response):
            self.model = fallback
        self.tier = replies.served_tier(response) or self.tier
        self.hit_output_limit |= replies.hit_output_limit(response)
        self._queries |= replies.search_queries(response)
        # `|` keeps the larger count, so a response that is reported twice is counted once.
        self.tools |= replies.tool_calls(response) | Counter(web_search=len(self._queries))
        if counts:
            self.usage = usage.merge_counts(self.usage, counts, response)
        return bool(counts)

    def raise_output_to_text(self, more_bytes: int = 0) -> None:
        """Count the text received as output, for a stream that gives its output count last."""
        counts = self.usage or {}
        seen = -(-(self.completion_bytes + more_bytes) // BYTES_PER_TOKEN)
        for name in counts.keys() & {"output_tokens", "completion_tokens"}:
            raised = dict.fromkeys(
                counts.keys() & {name, "total_tokens"}, max(seen - counts[name], 0)
            )
            self.usage = usage.add_counts(counts, raised)

    def fields(self) -> Json:
        """This report's part of the body of `POST /v1/turns`."""
        return without_none(
            provider=self.provider,
            model=self.model,
            usage=None if self.tokens else self.usage,
            tokens=self.tokens,
            tools=dict(self.tools) or None,
            service_tier=self.tier,
            prompt_bytes=self.prompt_bytes,
            completion_bytes=self.completion_bytes or None,
        )


def checked_tools(calls: dict[str, int]) -> Counter[str]:
    if not all(type(count) is int and count >= 0 for count in calls.values()):
        raise ValueError("each tool's count must be a whole number, zero or more")
    return +Counter(calls)


def _has_count(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_has_count, value.values()))
    if isinstance(value, list):
        return any(map(_has_count, value))
    return value[:1].isdigit() if isinstance(value, str) else bool(value)
