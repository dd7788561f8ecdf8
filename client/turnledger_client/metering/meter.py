"""Turns the plan for a call into a turn, for whoever pays."""

import heapq
import logging
import secrets
import threading
import uuid
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

from turnledger_client.errors import NoTenant
from turnledger_client.failures import is_bad_call
from turnledger_client.metering.plan import Plan, default_output_limit, provider_at
from turnledger_client.outcomes import Receipt
from turnledger_client.runs import Block, Payer, current_block, metering_seen
from turnledger_client.runtime import Runtime
from turnledger_client.transport import Json, without_none
from turnledger_client.turn import Turn

log = logging.getLogger("turnledger")

TRUNCATED_TAG = "turnledger:truncated"


class EventIds:
    """Numbers the calls of a client that was wrapped with an event id: `id`, `id:2`, `id:3`.

    A request that is sent again gets its earlier id, so that the server refuses the repeat.
    """

    def __init__(self, first: str) -> None:
        self._first = first
        self._numbers: dict[object, int] = {}
        self._unused: list[int] = []
        self._lock = threading.Lock()

    def take(self, request: object) -> tuple[str, Callable[[], None] | None]:
        """The id for a request, and what gives a new id back if its call is not billed."""

        def give_back() -> None:
            with self._lock:
                if request in self._numbers:
                    heapq.heappush(self._unused, self._numbers.pop(request))

        with self._lock:
            if is_new := request not in self._numbers:
                unused = heapq.heappop(self._unused) if self._unused else len(self._numbers) + 1
                self._numbers[request] = unused
            number = self._numbers[request]
        event_id = self._first if number == 1 else f"{self._first[:240]}:{number}"
        return event_id, give_back if is_new else None


@dataclass(frozen=True, slots=True)
class Meter:
    """The arguments of one `Turnledger.wrap`."""

    runtime: Callable[[], Runtime]
    _: KW_ONLY
    tenant: str | None = None
    user: str | None = None
    tags: tuple[str, ...] = ()
    event_ids: EventIds | None = None
    provider: str | None = None
    max_input_tokens: int | None = None
    default_output_tokens: int | None = None
    context_tokens: int = 128_000
    ttl_seconds: int = 900

    def is_off(self) -> bool:
        """Whether a call made here is inside `unbilled()`, and so passes through untouched."""
        block = current_block()
        return self.tenant is None and block is not None and block.payer is None

    def payer(self) -> Payer:
        block = current_block()
        outer = block.payer if block else None
        if (tenant := outer.tenant if outer and self.tenant is None else self.tenant) is None:
            raise NoTenant(
                "nobody pays for this call: make it inside `with ledger.paying(tenant)`. "
                "A new thread does not inherit that block; start it with `run.bind(function)`"
            )
        return Payer(tenant, self.user, self.tags).inside(outer)

    def provider_for(self, library_name: str, base_url: object) -> str:
        if self.provider is None and library_name in ("openai", "anthropic"):
            return provider_at(base_url, library_name)
        return self.provider or library_name

    def output_limit(self, model: str, asks_to_reason: object) -> int:
        return self.default_output_tokens or default_output_limit(model, bool(asks_to_reason))

    def turn(self, plan: Plan, request_digest: object = None) -> MeteredTurn:
        metering_seen.set()
        payer = self.payer()
        if self.max_input_tokens is not None:
            plan = replace(plan, max_input_tokens=self.max_input_tokens)
        give_back = None
        if self.event_ids is not None:
            event_id, give_back = self.event_ids.take(request_digest or object())
        elif payer.runs:
            event_id = f"{payer.runs[-1].id}:{secrets.token_hex(8)}"
        else:
            event_id = str(uuid.uuid4())
        return MeteredTurn(self, payer, plan, event_id, give_back or (lambda: None))


class FrameworkCall(Block):
    """Open while a framework makes a call that `turn` has held.

    The framework may itself use a metered client. The two must not both bill, so the inner one,
    which sees the provider's own usage, takes over. With `same_model_only`, an inner call to
    another model is taken to be extra work, such as a cache's embedding.
    """

    def __init__(self, turn: MeteredTurn, *, same_model_only: bool = False) -> None:
        super().__init__(turn.payer)
        self.turn, self._same_model_only = turn, same_model_only

    def is_replaced_by(self, plan: Plan) -> bool:
        names = {each.model.rpartition("/")[2] for each in (plan, self.turn.plan)}
        return not self.turn.answered and (len(names) == 1 or not self._same_model_only)


class MeteredTurn(Turn):
    """The turn of a call that the client intercepted, rather than one that the app reports."""

    def __init__(
        self,
        meter: Meter,
        payer: Payer,
        plan: Plan,
        event_id: str,
        give_back_id: Callable[[], None],
    ) -> None:
        runtime = meter.runtime()
        shared = without_none(tenant=payer.tenant, user=payer.user, ttl_seconds=meter.ttl_seconds)

        def hold(plan: Plan, event_id: str) -> Json:
            return plan.hold_fields() | shared | {"event_id": event_id}

        super().__init__(runtime, hold(plan, event_id), payer.tags, plan.prompt_bytes)
        self.payer, self.plan, self._give_back_id = payer, plan, give_back_id
        self.so_far.provider_picks_model |= plan.provider_picks_model
        self._fallback_holds = [
            Turn(runtime, hold(each, f"{event_id[:230]}:fallback:{number}"), (), None)
            for number, each in enumerate(plan.fallbacks, 1)
        ]
        outer = current_block()
        replaces = isinstance(outer, FrameworkCall) and outer.is_replaced_by(plan)
        self._replaced: MeteredTurn | None = getattr(outer, "turn", None) if replaces else None
        self._added_limit: int | None = plan.added_limit or (
            self._replaced.plan.added_limit if self._replaced else None
        )

    def __enter__(self) -> Self:
        if self._replaced is not None:
            self._replaced.release()
            self._replaced.finish()
        try:
            for spare in self._fallback_holds:
                spare.release()
                spare.__enter__()
            return super().__enter__()
        except BaseException:
            for spare in self._fallback_holds:
                spare.finish()
            self._give_back_id()
            raise

    def note_error(self, error: BaseException | None) -> None:
        # The OpenAI SDK raises when it cannot parse an answer, and attaches that answer.
        if (completion := getattr(error, "completion", None)) is not None:
            self.so_far.observe(completion)
        if error is not None and not self.answered and is_bad_call(error):
            self.release()
        super().note_error(error)

    def _close(self, *, later: bool = False) -> Callable[[], None] | None:
        truncated = self._added_limit is not None and self.so_far.hit_output_limit
        if truncated:
            self.tag(TRUNCATED_TAG)
        if (send := super()._close(later=later)) is None:
            return None
        if truncated:
            log.error(
                "the answer of %s in %r was cut off at %d tokens. The call set no output limit, so "
                "turnledger sent that one; set a limit, or pass default_output_tokens to wrap()",
                *(self.plan.model, self.event_id, self._added_limit),
            )

        def send_all() -> None:
            # The fallbacks' holds go first, since the charge may need the money that they reserve.
            for spare in self._fallback_holds:
                spare.finish_later() if later else spare.finish()
            send()
            if self.is_released:
                self._give_back_id()
            if isinstance(self.outcome, Receipt):
                for run in self.payer.runs:
                    run.add_charge(self.outcome.charge)

        return send_all
