"""`Turnledger`, the object through which an app bills its calls."""

import atexit
import os
import uuid
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Self

from turnledger_client import integrations
from turnledger_client.metering.meter import EventIds, Meter
from turnledger_client.names import checked_tags, known_tier
from turnledger_client.outcomes import Outcome
from turnledger_client.report import Report, checked_tools
from turnledger_client.runs import Block, Run
from turnledger_client.runtime import Runtime
from turnledger_client.spool import Kind, Spool, default_root
from turnledger_client.transport import Json, Transport, normal_url, without_none
from turnledger_client.turn import Turn, warn_of_estimate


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

    def paying(
        self,
        tenant: str,
        *,
        user: str | None = None,
        tags: Iterable[str] = (),
        run_id: str | None = None,
    ) -> Run:
        """A context manager, sync or async, in which `tenant` pays for every metered call."""
        integrations.watch_for_unmetered_calls()
        return Run(tenant, user, tags, run_id)

    def unbilled(self) -> Block:
        """A context manager for the app's own calls, which no tenant pays for."""
        return Block(None)

    def wrap[Client](
        self,
        client: Client,
        tenant: str | None = None,
        *,
        event_id: str | None = None,
        user: str | None = None,
        tags: Iterable[str] = (),
        provider: str | None = None,
        max_input_tokens: int | None = None,
        default_output_tokens: int | None = None,
        context_tokens: int = 128_000,
        ttl_seconds: int = 900,
    ) -> Client:
        """A metered copy of an SDK client or of a framework's model.

        It bills `tenant`, or else the tenant of the `paying` block in which it is called.
        The `litellm` module has no copy to make, so it is metered for the whole process.
        """
        meter = Meter(
            self._runtime,
            tenant=tenant,
            user=user,
            tags=tuple(checked_tags(tags)),
            event_ids=None if event_id is None else EventIds(event_id),
            provider=provider,
            max_input_tokens=max_input_tokens,
            default_output_tokens=default_output_tokens,
            context_tokens=context_tokens,
            ttl_seconds=ttl_seconds,
        )
        return integrations.wrap(client, meter)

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
        hold = without_none(
            tenant=tenant,
            event_id=str(uuid.uuid4()) if event_id is None else event_id,
            provider=provider,
            model=model,
            max_input_tokens=max_input_tokens,
            max_output_tokens=max_output_tokens,
            user=user,
            service_tier=known_tier(service_tier) or service_tier,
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
        tools: Mapping[str, int] | None = None,
        occurred_at: datetime | None = None,
    ) -> Outcome:
        """Bill a completed turn that had no hold. `response` may be its usage object."""
        report = Report(provider, model, known_tier(service_tier))
        report.tools = checked_tools(dict(tools or {}))
        report.observe(response)
        if not report.measured:
            warn_of_estimate(event_id, response)
        body = report.fields() | without_none(tenant=tenant, event_id=event_id, user=user)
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
        body = without_none(
            tenant=tenant, event_id=event_id, event_type=event_type, units=units, user=user
        )
        return self._submit("event", body, tags, occurred_at)

    def flush(self) -> bool:
        """Send the spool now. False if some of it has to wait."""
        return self._runtime().sender.flush()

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
        body |= without_none(
            tags=checked_tags(tags) or None,
            occurred_at=at.isoformat() if at else runtime.now(),
        )
        return runtime.sender.deliver(self.spool.open(kind, body), kind, body)
