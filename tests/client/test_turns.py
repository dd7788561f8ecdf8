"""The context manager, and its retries."""

import asyncio
import time
from decimal import Decimal
from types import SimpleNamespace

import pytest

from examples.mock_provider import Script
from tests.client.apps import ANTHROPIC, CHAT, SDK_ERRORS
from tests.harness import eventually, unique
from turnledger_client import (
    Released,
    RequestError,
    SpoolError,
    Unavailable,
    Unpaid,
    UnpaidTurns,
    runtime,
    transport,
)

PENNY = {"provider": "test", "model": "penny", "max_input_tokens": 50_000, "max_output_tokens": 0}


async def test_a_turn_is_held_then_billed(ledger, account):
    with ledger.turn(account.id, **PENNY) as turn:
        assert (turn.held, account.held()) == (Decimal("0.05"), 50_000_000)
        turn.report({"usage": {"prompt_tokens": 10_000}})
    async with ledger.turn(account.id, **PENNY) as other:
        other.report_tokens(input=20_000)

    assert (turn.outcome.charge, other.outcome.balance) == (Decimal("0.01"), Decimal("4.97"))
    assert account.charges() == ["0.02", "0.01"]
    with pytest.raises(RuntimeError, match="inside its `with` block"):
        turn.report({"prompt_tokens": 1})


def test_stream_events_can_be_reported_as_they_come(ledger, account, provider):
    model = {"provider": "anthropic", "model": "claude-sonnet-4-6"}

    with ledger.turn(account.id, **PENNY | model) as turn:
        for event in ANTHROPIC.call(ANTHROPIC.client(provider.url), stream=True):
            turn.report(event)

    assert account.charges() == [ANTHROPIC.charge]


def test_an_error_releases_the_hold_only_if_it_shows_a_rejection(ledger, account, provider):
    provider.scripts.append(Script(status=400))

    with pytest.raises(SDK_ERRORS), ledger.turn(account.id, **PENNY) as turn:
        CHAT.call(CHAT.client(provider.url))
    with ledger.turn(account.id, **PENNY) as unused:
        unused.release()
    assert (turn.outcome, unused.outcome, account.charges()) == (Released(), Released(), [])

    with pytest.raises(TimeoutError), ledger.turn(account.id, **PENNY, prompt_bytes=40_000):
        raise TimeoutError
    assert account.charges() == ["~0.01"]


def test_a_turn_that_cannot_be_paid_is_left_to_the_server(ledger, account):
    with ledger.turn(account.id, **PENNY) as turn:
        turn.report_tokens(input=6_000_000)

    assert (turn.outcome, ledger.spool.entries()) == (Unpaid(Decimal(6)), [])
    with pytest.raises(UnpaidTurns), ledger.turn(account.id, **PENNY):
        pass


def test_mistakes_surface_before_the_call(new_ledger, account, tmp_path):
    (tmp_path / "file").touch()

    with pytest.raises(ValueError, match="tags"):
        new_ledger().turn(account.id, **PENNY, tags=[""])
    with pytest.raises(RequestError, match="unknown_model"):
        new_ledger().turn(account.id, **PENNY | {"model": "none"}).__enter__()
    with pytest.raises(RequestError, match="unauthorized"):
        new_ledger(key="wrong").turn(account.id, **PENNY).__enter__()
    with pytest.raises(SpoolError):
        new_ledger(spool_dir=tmp_path / "file").turn(account.id, **PENNY).__enter__()

    assert account.charges() == []


def test_retries_wait_and_repeat_the_same_request(new_ledger, gateway, account, monkeypatch):
    waits = []
    monkeypatch.setattr(
        transport, "time", SimpleNamespace(sleep=waits.append, monotonic=time.monotonic)
    )
    gateway.faults += ["reply lost", "reply lost", "busy", None, "reply lost"]
    gateway.retry_after = "7"
    ledger = new_ledger(gateway.url, retries=3)

    with ledger.turn(account.id, **PENNY) as turn:
        turn.report_tokens(input=10_000)
    eventually(lambda: not ledger.spool.entries())

    holds, reports = gateway.bodies("/v1/holds"), gateway.bodies("/v1/turns")
    assert (holds, reports) == ([holds[0]] * 4, [reports[0]] * 2)
    assert 0 < waits[0] <= waits[1] < waits[2] == 7
    assert account.charges() == ["0.01"]


def test_a_hold_whose_reply_was_lost_is_released(new_ledger, gateway, account):
    gateway.faults.append("reply lost")
    ledger = new_ledger(gateway.url, retries=0)

    with pytest.raises(Unavailable):
        ledger.turn(account.id, **PENNY).__enter__()

    assert (ledger.flush(), account.charges()) == (True, [])
    assert gateway.seen[1][1]["attempt"] == gateway.seen[0][1]["attempt"]


async def test_a_hold_placed_for_a_cancelled_task_is_released(site, new_ledger, gateway, account):
    turn = new_ledger(gateway.url).turn(account.id, **PENNY)

    with site.locked(account.tenant):
        entering = asyncio.create_task(turn.__aenter__())
        await asyncio.to_thread(eventually, lambda: gateway.seen)
        entering.cancel()
        await asyncio.wait([entering])

    eventually(lambda: turn.held and account.held() == 0)
    assert account.charges() == []


def test_a_clock_that_runs_ahead_loses_nothing(ledger, account, monkeypatch):
    monkeypatch.setattr(runtime, "time", SimpleNamespace(time=lambda: time.time() + 3600))

    with ledger.turn(account.id, **PENNY) as turn:
        turn.report_tokens(input=10_000)

    assert account.charges() == ["0.01"]


def test_work_without_a_hold_is_billed_once(ledger, account):
    event_id, usage = unique("turn"), {"promptTokenCount": 10_000}
    turn = {"provider": "test", "model": "penny", "response": {"usageMetadata": usage}}

    outcomes = [ledger.report(account.id, event_id, **turn) for _ in range(2)]
    ledger.event(account.id, unique("job"), event_type="page", units=3)

    assert [outcome.duplicate for outcome in outcomes] == [False, True]
    assert account.charges() == ["0.03", "0.01"]
