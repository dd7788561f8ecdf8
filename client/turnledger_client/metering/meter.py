"""Turns the plan for a call into a turn, for whoever pays."""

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
from turnledger_client.runs import Block, Payer, current_block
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
        self._requests: dict[str, object] = {}
        self._lock = threading.Lock()

    def take(self, request_digest: object) -> str:
        with self._lock:
            if repeated := [name for name, was in self._requests.items() if was == request_digest]:
                return repeated[0]
            event_id, number = self._first, 1
            while event_id in self._requests:
                number += 1
                event_id = f"{self._first[:240]}:{number}"
            self._requests[event_id] = request_digest
            return event_id

    def give_back(self, event_id: str) -> None:
        """The call was not made or cost nothing, so the next one may have its id."""
        with self._lock:
            self._requests.pop(event_id, None)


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

    def turn(self, plan: Plan, request_digest: object = None) -> "MeteredTurn":
        payer = self.payer()
        if self.max_input_tokens is not None:
            plan = replace(plan, max_input_tokens=self.max_input_tokens)
        if self.event_ids is not None:
            event_id = self.event_ids.take(request_digest or object())
        elif payer.runs:
            event_id = f"{payer.runs[-1].id}:{secrets.token_hex(8)}"
        else:
            event_id = str(uuid.uuid4())
        return MeteredTurn(self, payer, plan, event_id)


class FrameworkCall(Block):
    """Open while a framework makes a call that `turn` has held.

    The framework may itself use a metered client. The two must not both bill, so the inner one,
    which sees the provider's own usage, takes over. With `same_model_only`, an inner call to
    another model is taken to be extra work, such as a cache's embedding.
    """

    def __init__(self, turn: "MeteredTurn", *, same_model_only: bool = False) -> None:
        super().__init__(turn.payer)
        self.turn, self._same_model_only = turn, same_model_only

    def is_replaced_by(self, plan: Plan) -> bool:
        names = {each.model.rpartition("/")[2] for each in (plan, self.turn.plan)}
        return not self.turn.answered and (len(names) == 1 or not self._same_model_only)


class MeteredTurn(Turn):
    """The turn of a call that the client intercepted, rather than one that the app reports."""

    def __init__(self, meter: Meter, payer: Payer, plan: Plan, event_id: str) -> None:
        runtime = meter.runtime()
        shared = without_none(tenant=payer.tenant, user=payer.user, ttl_seconds=meter.ttl_seconds)

        def hold(plan: Plan, event_id: str) -> Json:
            return plan.hold_fields() | shared | {"event_id": event_id}

        super().__init__(runtime, hold(plan, event_id), payer.tags, plan.prompt_bytes)
        self.payer, self.plan, self._event_ids = payer, plan, meter.event_ids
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
            self._give_back_event_id()
            raise

    def note_error(self, error: BaseException | None) -> None:
        # The OpenAI SDK raises when it cannot parse an answer, and attaches that answer.
        if (completion := getattr(error, "completion", None)) is not None:
            self.so_far.observe(completion)
        if error is not None and not self.answered and is_bad_call(error):
            self.release()
        super().note_error(error)

    def _give_back_event_id(self) -> None:
        if self._event_ids is not None:
            self._event_ids.give_back(self.event_id)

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
                self._give_back_event_id()
            if isinstance(self.outcome, Receipt):
                for run in self.payer.runs:
                    run.add_charge(self.outcome.charge)

        return send_all
