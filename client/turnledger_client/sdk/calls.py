"""One SDK call, across the SDK's own retries: one hold, one event id, one charge."""

import contextlib
import json
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from turnledger_client.failures import cost_nothing, is_rejection
from turnledger_client.runtime import Runtime
from turnledger_client.sdk.plans import Plan
from turnledger_client.transport import Json
from turnledger_client.turn import Turn, present


@dataclass(frozen=True, slots=True)
class Scope:
    """What `Turnledger.wrap` was told. `hold` is the part that all its holds share."""

    runtime: Callable[[], Runtime]
    hold: Json
    event_id: str | None
    tags: list[str]
    provider: str | None
    max_input_tokens: int | None
    default_output_tokens: int
    context_tokens: int


class Call:
    """`turn` is set while a hold waits for an answer."""

    def __init__(self, scope: Scope, *, follow_up: bool = False) -> None:
        self.turn: Turn | None = None
        self._scope, self._follow_up = scope, follow_up
        self._maybe_worked = False

    def new_turn(self, plan: Plan) -> Turn:
        scope, event_id = self._scope, self._scope.event_id
        if event_id is None:
            event_id = str(uuid.uuid4())
        elif self._follow_up:
            # SDK middleware can ask again after an answer, and the provider charges for both.
            event_id = f"{event_id[:240]}:{uuid.uuid4().hex[:12]}"
        own = present(event_id=event_id, max_input_tokens=scope.max_input_tokens)
        return Turn(scope.runtime(), plan.hold | scope.hold | own, scope.tags, plan.prompt_bytes)

    def sending(self, turn: Turn) -> None:
        self.turn = turn
        turn.resume()

    def failed(self, why: BaseException | int) -> None:
        """Note a try that brought no answer. Once one may have cost money, the call is not free."""
        free = is_rejection(why) if isinstance(why, int) else cost_nothing(why)
        self._maybe_worked |= not free
        if self.turn is not None and not self._maybe_worked:
            self.turn.release()

    def answered(self) -> None:
        self.turn, self._follow_up, self._maybe_worked = None, True, False


def read_answer(turn: Turn, content: bytes) -> None:
    """Note a whole response. Without usage, the size of its text sizes the estimate."""
    answer = None
    with contextlib.suppress(ValueError):
        answer = json.loads(content)
    if not isinstance(answer, dict):
        return
    turn.observe(answer)
    output = [answer.get(name) for name in ("choices", "output", "content")]
    turn.completion_bytes = _text_bytes(output)
    if answer.get("error") and not turn.answered:
        # Some gateways report a refusal inside a 200.
        turn.release()


def _text_bytes(value: object, name: str = "") -> int:
    if isinstance(value, dict):
        return sum(_text_bytes(item, key) for key, item in value.items())
    if isinstance(value, list):
        return sum(map(_text_bytes, value))
    wanted = name in ("content", "text", "arguments", "thinking", "refusal", "reasoning_content")
    return len(value.encode(errors="replace")) if wanted and isinstance(value, str) else 0
