"""Completed turns outlive an outage, and what the server rejects stays in sight."""

import hashlib
import json
import sys
from datetime import datetime

import pytest

from examples.mock_provider import Script
from tests.client.apps import ANTHROPIC, CHAT, CLAUDE, GPT, Account, done, read
from tests.harness import Server, eventually, race, run_cli, unique
from turnledger_client import Rejected, Spool, Spooled
from turnledger_client.transport import normal_url

PAGE = {"event_type": "page", "units": 1}


def leave(spool, account, **more):
    body = {"tenant": account.id, "event_id": unique("job")} | PAGE | more
    slot = spool.open("event", body)
    slot._close()
    return slot.path


@pytest.mark.slow
async def test_turns_outlive_the_server(site, new_ledger, provider, pause, tmp_path):
    options = "--no-worker", "--workers", "1"
    server = Server(site.environment, tmp_path / "serve.log", *options)
    try:
        ledger, account, streams = new_ledger(server.url), Account(site), []
        for api in (CHAT, ANTHROPIC):
            for is_async in (False, True):
                provider.scripts.append(Script(pause=pause))
                client = ledger.wrap(api.client(provider.url, is_async), account.id)
                streams.append(await done(api.call(client, stream=True)))
        server.stop()
        pause.set()
        for stream in streams:
            assert await read(stream)

        entries = ledger.spool.entries()
        assert ([entry.state for entry in entries], account.usage()) == (["pending"] * 4, [])
        on_disk = "".join(entry.path.read_text() for entry in entries)
        assert "private" not in on_disk
        assert "exactly" not in on_disk

        server = Server(site.environment, server.log, *options, port=server.port)
        eventually(lambda: not ledger.spool.entries())
    finally:
        server.stop()

    def times(rows):
        return {row["event_id"]: datetime.fromisoformat(row["occurred_at"]) for row in rows}

    assert sorted(account.charges()) == [GPT, GPT, CLAUDE, CLAUDE]
    assert times(account.usage()) == times(entry.body for entry in entries)


def test_batches_keep_within_the_limits(site, new_ledger, gateway, tmp_path):
    tenant = site.tenant("20")
    spool = Spool(tmp_path / "turnledger/spool", normal_url(gateway.url), site.key)
    for number in range(1150):
        tags = [f"{n}{'語' * 250}" for n in range(20)] if number >= 1000 else None
        leave(spool, tenant, tags=tags)
    gateway.faults.append("first item fails")

    ledger = new_ledger(gateway.url)
    eventually(ledger.flush)

    batches = [(len(body["items"]), size) for _, body, size in gateway.seen if "items" in body]
    assert (len(batches), batches[0][0]) == (3, 1000)
    assert 4_000_000 < batches[1][1] <= 4 * 1024 * 1024
    assert (site.count("usage_events", tenant), spool.entries()) == (1150, [])


def test_a_batch_too_large_for_a_proxy_is_halved(site, new_ledger, gateway, account, tmp_path):
    spool = Spool(tmp_path / "turnledger/spool", normal_url(gateway.url), site.key)
    for _ in range(4):
        leave(spool, account)
    gateway.faults.append("too large")

    assert new_ledger(gateway.url).flush()

    assert [len(body["items"]) for body in gateway.bodies("/v1/events/batch")] == [4, 2, 2]
    assert account.charges() == ["0.01"] * 4


def test_several_senders_share_a_spool(new_ledger, account):
    ledgers = [new_ledger() for _ in range(4)]
    for _ in range(30):
        leave(ledgers[0].spool, account)
    leave(ledgers[0].spool, account, event_type="none")

    assert race(4, lambda n: ledgers[n].flush()) == [True] * 4

    assert account.charges() == ["0.01"] * 30
    assert [entry.rejection.code for entry in ledgers[0].spool.entries()] == ["unknown_meter"]


def test_a_turn_in_flight_is_not_sent_by_another_client(new_ledger, account):
    bounds = {"provider": "test", "model": "penny", "max_input_tokens": 9, "max_output_tokens": 0}

    with new_ledger().turn(account.id, **bounds) as turn:
        turn.report({"prompt_tokens": 5000, "note": "private"})
        other = new_ledger()
        [entry] = other.spool.entries()
        assert (other.flush(), entry.state, account.usage()) == (True, "in_flight", [])
        assert entry.body["usage"] == {"prompt_tokens": 5000}

    assert account.charges() == ["0.005"]


def test_a_torn_line_falls_back_to_the_one_before(new_ledger, site, account, tmp_path):
    spool = Spool(tmp_path / "turnledger/spool", normal_url(site.url), site.key)
    with leave(spool, account).open("a") as file:
        file.write('\n{"kind":"event","bo')
    leave(spool, account).write_text("{")

    assert new_ledger().flush()

    assert account.charges() == ["0.01"]
    assert [entry.rejection.code for entry in spool.entries()] == ["unreadable"]


def test_the_spool_goes_only_to_its_own_server_and_key(site, new_ledger, gateway, account):
    gateway.refusing = "/v1"
    with new_ledger(gateway.url) as writer:
        assert writer.event(account.id, "job", **PAGE) == Spooled()
    gateway.refusing = None
    elsewhere, rotated = new_ledger(), new_ledger(gateway.url, site.new_key("ingest"))

    assert (elsewhere.flush(), rotated.flush(), account.charges()) == (True, True, [])
    assert [entry.other_key for entry in rotated.spool.entries()] == [True]

    assert (rotated.spool.retry(), rotated.spool.retry(other_keys=True)) == (0, 1)
    assert (rotated.flush(), account.charges()) == (True, ["0.01"])


def test_rejected_reports_can_be_listed_and_retried(site, ledger, account, environment):
    def command(action):
        ran = run_cli(environment(), "-m", "turnledger_client", action, program=sys.executable)
        entries = map(json.loads, ran.stdout.splitlines())
        return ran.returncode, [entry["rejection"]["code"] for entry in entries]

    meter = unique("meter")
    assert isinstance(ledger.event(account.id, "a", event_type=meter, units=1), Rejected)
    ledger.event(account.id, "b", **PAGE)
    ledger.event(account.id, "b", event_type="page", units=2)
    assert command("list") == (0, ["unknown_meter", "event_conflict"])

    site.api.post("/v1/meters", {"event_type": meter, "unit_price": "0.25"})
    [path] = [entry.path for entry in ledger.spool.entries() if entry.body["event_id"] == "a"]
    assert path.stat().st_mode & 0o777 == 0o600

    assert command("retry") == (1, ["event_conflict"])
    assert account.charges() == ["0.01", "0.25"]
    ledger.spool.discard(*ledger.spool.entries())
    assert command("retry") == (0, [])


def test_a_spool_written_by_the_first_release_is_sent(site, new_ledger, account, tmp_path):
    def digest(text):
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    body = {"tenant": account.id, "event_id": "old", "provider": "test", "model": "penny"}
    lines = [
        {"kind": "turn", "body": body | {"prompt_bytes": 4}, "rejection": None},
        {"kind": "turn", "body": body | {"usage": {"prompt_tokens": 10_000}}, "rejection": None},
    ]
    folder = tmp_path / "turnledger/spool" / digest(site.url)
    folder.mkdir(parents=True)
    file = folder / f"{digest(site.key)}-1798000000000000000-0123456789ab.turn"
    file.write_text("".join(f"\n{json.dumps(line)}" for line in lines) + '\n{"kind": "tu')

    assert (new_ledger().flush(), account.charges(), file.exists()) == (True, ["0.01"], False)
