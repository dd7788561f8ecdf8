"""Relays LiteLLM's streams: chat chunks, Responses events, and Anthropic's raw events."""

from typing import Any, Self

from turnledger_client import replies
from turnledger_client.metering.stand_in import StandIn
from turnledger_client.metering.streams import AsyncStream, SyncStream
from turnledger_client.sdk.events import Events
from turnledger_client.turn import Turn
from turnledger_client.usage import field, items


def is_cache_hit(response: object) -> bool:
    """LiteLLM answered from its own cache, so the provider did no work."""
    return bool(
        field(field(response, "_hidden_params"), "cache_hit")
        or field(response, "custom_llm_provider") == "cached_response"
    )


def relay(source: Any, turn: Turn, hide_usage: bool, *, is_async: bool) -> Any:
    if is_cache_hit(source):
        turn.release()
        turn.finish_later()
        return source
    reader = _Chunks(turn, source, hide_usage)
    if is_async:
        return _AsyncRelayed(source, _stream=AsyncStream(source, reader))
    return _SyncRelayed(source, _stream=SyncStream(source, reader))


class _Chunks(Events):
    def __init__(self, turn: Turn, source: object, hide_usage: bool) -> None:
        super().__init__(turn)
        self._source, self._hide_usage_chunk = source, hide_usage

    def feed(self, item: Any) -> Any:
        if isinstance(item, bytes | str):
            super().feed(item.encode() if isinstance(item, str) else item)
        elif hasattr(item, "choices"):
            return self._chat_chunk(item)
        else:
            self.note(
                item if isinstance(item, dict) else item.model_dump(mode="json", warnings=False)
            )
        return item

    def rest(self) -> Any:
        super().rest()

    def conclude(self, complete: bool) -> None:
        if not self.turn.so_far.measured and (chunk := self._last_usage_from_provider()):
            self.turn.so_far.observe(chunk)
        super().conclude(complete)

    def _last_usage_from_provider(self) -> Any:
        """LiteLLM keeps the chunks as they came, and passes them on without their usage."""
        chunks = items(self._source, "chunks")
        return next((chunk for chunk in reversed(chunks) if field(chunk, "usage")), None)

    def _chat_chunk(self, chunk: Any) -> Any:
        choices = items(chunk, "choices")
        size = replies.text_bytes([field(c, "delta") or field(c, "text") for c in choices])
        self.turn.add_output_bytes(size)
        if any(field(choice, "finish_reason") for choice in choices):
            self.turn.so_far.observe({"choices": choices})
        elif field(chunk, "usage") is not None:
            # When the provider gives no usage, LiteLLM makes some up. That is left as an estimate.
            if self._last_usage_from_provider() or not hasattr(self._source, "chunks"):
                self.turn.so_far.observe(chunk)
            if self._hide_usage_chunk and not size:
                return None
        return chunk


class _SyncRelayed(StandIn):
    _stream: SyncStream

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._stream)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stream.close()


class _AsyncRelayed(StandIn):
    _stream: AsyncStream

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        return await anext(self._stream)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._stream.aclose()
