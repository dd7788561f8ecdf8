"""Statements that share a round trip behave as if each were sent alone."""

from datetime import UTC, datetime

import psycopg
import pytest
from sqlalchemy import select

from engine.admin.owner import as_owner
from engine.core.pipeline import Pipeline
from engine.errors import Unavailable
from tests.harness import eventually


@pytest.fixture(params=[True, False], ids=["prepared", "behind a pooler"])
def pipeline(postgres, request):
    with psycopg.connect(postgres, autocommit=True, prepare_threshold=None) as connection:
        yield Pipeline(connection, prepare=request.param)


def test_parameters_stay_values(pipeline):
    at, text = datetime(2026, 1, 2, tzinfo=UTC), "'); %s %(a)s $1 日"
    named = "SELECT %(a)s::text, %(b)s::timestamptz, 7 %% 4, %(a)s::text", {"b": at, "a": text}
    statements = [
        named,
        ("SELECT %s::int, %s::bigint", [None, 2**40]),
        ("SELECT WHERE false", None),
    ]
    for _ in range(2):
        assert pipeline.run(statements) == [[(text, at, 3, text)], [(None, 2**40)], []]


def test_more_than_the_sockets_hold_goes_both_ways_at_once(pipeline):
    large = "x" * 5_000_000
    assert pipeline.run([("SELECT %s::text", [large])] * 3) == [[(large,)]] * 3


def test_a_failure_skips_the_rest_which_can_be_sent_again(pipeline):
    pipeline.connection.execute("CREATE TEMP TABLE numbers (n int)")
    insert = "INSERT INTO numbers VALUES (1) RETURNING n", None
    with pytest.raises(psycopg.errors.DivisionByZero):
        pipeline.run([("SELECT 1 / %s::int", [0]), insert])
    with pytest.raises(psycopg.errors.SyntaxError):
        pipeline.run([("SELEC", None), insert])

    assert pipeline.run([insert, ("SELECT count(*) FROM numbers", None)]) == [[(1,)], [(1,)]]


def test_a_connection_that_ends_is_an_error_and_not_a_wait(pipeline):
    with pytest.raises(psycopg.OperationalError):
        pipeline.run([("SELECT pg_terminate_backend(pg_backend_pid())", None), ("SELECT 1", None)])


def test_the_server_watches_for_a_host_that_vanishes(site):
    """Over a Unix socket PostgreSQL shows the values as 0, so this asks who set them."""
    asked = "SELECT name FROM pg_settings WHERE source = 'session' AND name LIKE 'tcp%' ORDER BY 1"
    with site.billing.database.pipelined() as tx:
        assert tx.plain.column(asked) == [
            f"tcp_keepalives_{n}" for n in ("count", "idle", "interval")
        ]


@pytest.mark.parametrize(
    "go_on",
    [lambda tx: None, lambda tx: tx.plain.run("SELECT 1"), lambda tx: tx.execute(select(1))],
    ids=["commit", "plain", "session"],
)
@pytest.mark.parametrize("owner", [False, True], ids=["a service", "the owner"])
def test_a_transaction_that_the_server_ends_for_pausing_is_an_outage(site, owner, go_on):
    def pause():
        with as_owner(site.owner_url) if owner else site.staff() as tx:
            alive = (
                "SELECT FROM pg_stat_activity WHERE pid = %s",
                [tx.plain.connection.info.backend_pid],
            )
            tx.plain.run("SET LOCAL idle_in_transaction_session_timeout = 1")
            eventually(lambda: not site.sql(*alive))
            go_on(tx)

    with pytest.raises(Unavailable):
        pause()
