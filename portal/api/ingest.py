"""The ingest routes, served on the event loop in front of Flask.

A request here only waits for a shared commit, so it takes no thread: however many wait on one
locked wallet, other tenants and the pages are still served.
"""

import asyncio
import json
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Raw

from engine import errors
from engine.billing import Parser
from engine.core.validation import decode
from engine.metering.committer import PATIENCE_SECONDS, Committer, Submission
from engine.metering.requests import (
    Event,
    HoldRequest,
    Item,
    Release,
    Turn,
    parse_event,
    parse_hold,
    parse_release,
    parse_turn,
)
from engine.money import format_amount
from engine.outcomes import Billed, Duplicate, Held, Outcome, Refused, Released, Taken
from engine.tenants.tenants import no_such_tenant
from portal import metrics
from portal.accounts.keys import Key
from portal.api import problems, schemas
from portal.runtime import Runtime

_ANSWER_SECONDS = 2 * PATIENCE_SECONDS
# Other requests get a turn on the event loop after this many items of a batch.
_PARSED_AT_A_TIME = 100


@dataclass(frozen=True, slots=True)
class Route:
    summary: str
    body: type
    parse: Parser
    batch: bool = False


ROUTES = {
    "/v1/turns": Route("Report a completed turn", Turn, parse_turn),
    "/v1/turns/batch": Route("Report up to 1,000 turns", Turn, parse_turn, True),
    "/v1/events": Route("Report other metered work", Event, parse_event),
    "/v1/events/batch": Route("Report up to 1,000 events", Event, parse_event, True),
    "/v1/holds": Route("Reserve the worst case of a call", HoldRequest, parse_hold),
    "/v1/holds/release": Route("Give up a hold", Release, parse_release),
}

_RAW_BATCH = schemas.Batch[Raw]
_NO_TENANT = Refused.because(no_such_tenant())
_encode = msgspec.json.Encoder().encode


def _describe(outcome: Outcome) -> tuple[int, Any]:
    """The status and body for an outcome."""
    if isinstance(outcome, Billed | Duplicate):
        receipt, billed = outcome.receipt, isinstance(outcome, Billed)
        fields = (
            billed,
            not billed,
            receipt.usage_id,
            receipt.ledger_entry_id,
            format_amount(receipt.charge),
            None if receipt.balance is None else format_amount(receipt.balance),
            receipt.estimated,
            receipt.tokens and schemas.TokenCounts(*receipt.tokens),
        )
        if isinstance(outcome, Billed) or outcome.differs_in is None:
            return 201 if billed else 200, schemas.Receipt(*fields)
        return 409, schemas.EventConflict(
            *fields,
            status=409,
            type="about:blank",
            title="Conflict",
            code="event_conflict",
            detail=f"this event id was billed with another {outcome.differs_in}",
            field=outcome.differs_in,
        )
    if isinstance(outcome, Held):
        available = None if outcome.available is None else format_amount(outcome.available)
        return 201, schemas.HoldPlaced(format_amount(outcome.amount), available, outcome.expires_at)
    if isinstance(outcome, Taken):
        return 200, schemas.HoldTaken(True, "held" if outcome.state == "held" else "billed")
    if isinstance(outcome, Released):
        return 200, schemas.HoldReleased(outcome.found)
    problem = problems.document(outcome.code, outcome.detail, outcome.field)
    if outcome.required is not None:
        problem.billed, problem.unpaid = False, outcome.unpaid
        problem.required = format_amount(outcome.required)
        problem.available = None if outcome.available is None else format_amount(outcome.available)
    return problem.status, problem


def _split_batch(body: bytes) -> list[Raw] | list[bytes]:
    try:
        return decode(body, _RAW_BATCH).items
    except errors.Invalid as invalid:
        if b"\\ud" not in body.lower():
            raise
        # Half a surrogate pair, as JavaScript's slice() leaves, stops the strict parser for the
        # whole body. This one lets it through, so that only its own item fails.
        try:
            items = msgspec.convert(json.loads(body), schemas.Batch[Any]).items
            return [json.dumps(item).encode() for item in items]
        except ValueError, RecursionError, msgspec.ValidationError:
            raise invalid from None


class Ingest:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._committer = Committer(runtime.billing.apply, _committed)

    def close(self) -> None:
        self._committer.close()

    async def answer(self, path: str, route: Route, key: Key, body: bytes) -> tuple[int, bytes]:
        if not route.batch:
            status, result = _describe((await self._commit(route, key, [body]))[0])
            metrics.count_items(path, status, 1)
            return status, _encode(result)

        answers = [_describe(o) for o in await self._commit(route, key, _split_batch(body))]
        statuses = Counter(status for status, _ in answers)
        for status, count in statuses.items():
            metrics.count_items(path, status, count)
        if statuses.keys() == {503}:
            return 503, _encode(answers[0][1])
        for status, result in answers:
            result.status = status
        return 200, _encode({"results": [result for _, result in answers]})

    async def _commit(self, route: Route, key: Key, bodies: list[Any]) -> list[Outcome]:
        now = self._runtime.billing.clock()
        refused: dict[int, Refused] = {}
        items: list[Item] = []
        for index, body in enumerate(bodies):
            if index and not index % _PARSED_AT_A_TIME:
                await asyncio.sleep(0)
            try:
                item = route.parse(body, now)
            except errors.Problem as problem:
                refused[index] = Refused.because(problem)
            else:
                if key.tenant is None or key.tenant == item.tenant:
                    items.append(item)
                else:
                    refused[index] = _NO_TENANT

        outcomes: list[Outcome] = []
        if items:
            loop = asyncio.get_running_loop()
            waiter: asyncio.Future[list[Outcome]] = loop.create_future()
            timer = loop.call_later(_ANSWER_SECONDS, self._give_up, waiter)
            self._committer.submit(items, waiter)
            try:
                outcomes = await waiter
            finally:
                timer.cancel()
        for index, outcome in refused.items():
            outcomes.insert(index, outcome)
        return outcomes

    def _give_up(self, waiter: asyncio.Future[list[Outcome]]) -> None:
        self._runtime.ingest.hang_up_stalled(_ANSWER_SECONDS - 1)
        if not waiter.done():
            waiter.set_exception(errors.Unavailable("the commit was not confirmed in time"))


def _committed(submissions: list[Submission]) -> None:
    """Called on the committer's thread, after the commit."""
    waiter: Any = submissions[0].context
    waiter.get_loop().call_soon_threadsafe(_wake, submissions)


def _wake(submissions: list[Submission]) -> None:
    for submission in submissions:
        waiter: asyncio.Future[list[Outcome]] = submission.context  # type: ignore[assignment]
        if not waiter.done():
            waiter.set_result(submission.outcomes)
    metrics.COMMIT_SECONDS.observe(
        time.monotonic() - min(submission.started for submission in submissions)
    )
