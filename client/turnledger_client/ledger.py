"""The client's front door."""

import atexit
import os
import uuid
from collections.abc import Callable, Iterable
from datetime import datetime
from pathlib import Path
from typing import Self, TypeVar

from turnledger_client import usage
from turnledger_client.outcomes import Outcome
from turnledger_client.runtime import Runtime
from turnledger_client.sdk.calls import Scope
from turnledger_client.sdk.wrapping import wrap
from turnledger_client.spool import Kind, Spool, default_root
from turnledger_client.transport import Json, Transport, normal_url
from turnledger_client.turn import Turn, present

Sdk = TypeVar("Sdk")


def settings(url: str | None, api_key: str | None) -> tuple[str, str]:
    url = url or os.environ.get("TURNLEDGER_URL")
    api_key = (api_key or os.environ.get("TURNLEDGER_API_KEY", "")).strip()
    if not url or not api_key:
        raise ValueError("set TURNLEDGER_URL and TURNLEDGER_API_KEY, or pass url and api_key")
    if not (api_key.isascii() and api_key.isprintable()):
        raise ValueError("the API key holds characters that no key has")
    return normal_url(url), api_key


class Turnledger:
    """Make one for the app. Threads, event loops and forked workers can share it."""

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        spool_dir: str | os.PathLike[str] | None = None,
        timeout_seconds: float = 10,
        retries: int = 2,
        drain_seconds: float = 60,
    ) -> None:
        server, key = settings(url, api_key)
        self.spool = Spool(Path(spool_dir) if spool_dir else default_root(), server, key)
        self._new_runtime: Callable[[], Runtime] = lambda: Runtime(
            Transport(server, key, timeout_seconds, retries), self.spool, drain_seconds
        )
        self._runtimes: dict[int, Runtime] = {}
        self._runtime()

    def wrap(
        self,
        client: Sdk,
        tenant: str,
        *,
        event_id: str | None = None,
        user: str | None = None,
        tags: Iterable[str] = (),
        provider: str | None = None,
        max_input_tokens: int | None = None,
        default_output_tokens: int = 4096,
        context_tokens: int = 128_000,
        ttl_seconds: int = 900,
    ) -> Sdk:
        """A copy of an `openai` or `anthropic` client, sync or async, that bills `tenant`."""
        scope = Scope(
            self._runtime,
            present(tenant=tenant, user=user, ttl_seconds=ttl_seconds),
            event_id,
            usage.checked_tags(tags),
            provider,
            max_input_tokens,
            default_output_tokens,
            context_tokens,
        )
        return wrap(client, scope)

    def turn(
        self,
        tenant: str,
        *,
        provider: str,
        model: str,
        max_input_tokens: int,
        max_output_tokens: int,
        event_id: str | None = None,
        user: str | None = None,
        tags: Iterable[str] = (),
        service_tier: str | None = None,
        prompt_bytes: int | None = None,
        ttl_seconds: int = 900,
    ) -> Turn:
        """A context manager, sync or async, around one call to any provider."""
        hold = present(
            tenant=tenant,
            event_id=str(uuid.uuid4()) if event_id is None else event_id,
            provider=provider,
            model=model,
            max_input_tokens=max_input_tokens,
            max_output_tokens=max_output_tokens,
            user=user,
            service_tier=usage.known_tier(service_tier) or service_tier,
            ttl_seconds=ttl_seconds,
        )
        return Turn(self._runtime(), hold, tags, prompt_bytes)

    def report(
        self,
        tenant: str,
        event_id: str,
        *,
        provider: str,
        model: str,
        response: object,
        user: str | None = None,
        tags: Iterable[str] = (),
        service_tier: str | None = None,
        occurred_at: datetime | None = None,
    ) -> Outcome:
        """Bill a completed turn that had no hold. `response` may be its usage object."""
        holder, counts = usage.find_usage(response)
        tier = usage.known_tier(usage.field(holder, "service_tier"))
        body = present(
            tenant=tenant,
            event_id=event_id,
            provider=provider,
            model=usage.billed_model(model, usage.field(holder, "model")),
            usage=counts,
            service_tier=tier or usage.known_tier(service_tier),
            user=user,
        )
        return self._submit("turn", body, tags, occurred_at)

    def event(
        self,
        tenant: str,
        event_id: str,
        *,
        event_type: str,
        units: int,
        user: str | None = None,
        tags: Iterable[str] = (),
        occurred_at: datetime | None = None,
    ) -> Outcome:
        """Bill other metered work."""
        body = present(
            tenant=tenant, event_id=event_id, event_type=event_type, units=units, user=user
        )
        return self._submit("event", body, tags, occurred_at)

    def flush(self) -> bool:
        """Send the spool now. False if some of it has to wait."""
        return self._runtime().courier.flush()

    def close(self) -> None:
        """Finish open streams and try the spool once more. This also runs at exit."""
        if runtime := self._runtimes.pop(os.getpid(), None):
            atexit.unregister(self.close)
            runtime.close()

    async def aclose(self) -> None:
        await self._runtime().offload(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _runtime(self) -> Runtime:
        pid = os.getpid()
        if (runtime := self._runtimes.get(pid)) is None:
            made = self._new_runtime()
            if (runtime := self._runtimes.setdefault(pid, made)) is made:
                runtime.start()
                atexit.register(self.close)
        return runtime

    def _submit(self, kind: Kind, body: Json, tags: Iterable[str], at: datetime | None) -> Outcome:
        if at is not None and at.utcoffset() is None:
            raise ValueError("occurred_at needs a time zone")
        runtime = self._runtime()
        body |= present(
            tags=usage.checked_tags(tags) or None,
            occurred_at=at.isoformat() if at else runtime.now(),
        )
        return runtime.courier.deliver(self.spool.open(kind, body), kind, body)
