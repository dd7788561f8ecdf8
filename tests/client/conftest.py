import asyncio
import functools
import inspect
import os
import socket
import threading

import pytest

from examples.mock_provider import OFFLINE, MockProvider
from tests.client.apps import Account
from tests.client.gateway import Gateway
from tests.harness import clean_environment
from turnledger_client import Turnledger

# The libraries read these when they are imported, so that none of them calls home.
os.environ.update(OFFLINE)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Each `async def` test here runs in an event loop of its own."""
    if inspect.iscoroutinefunction(test := pyfuncitem.obj):
        pyfuncitem.obj = lambda **fixtures: asyncio.run(test(**fixtures))
    return (yield)


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch):
    """Fails a test in which a library tries to reach another host."""
    look_up, refused = socket.getaddrinfo, []

    def guarded(host, *args, **options):
        if host not in (None, "127.0.0.1", b"127.0.0.1", "localhost"):
            refused.append(host)
            raise socket.gaierror(f"tests do not reach {host}")
        return look_up(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert refused == []


@pytest.fixture
def provider():
    with MockProvider() as mock:
        yield mock


@pytest.fixture
def pause():
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def account(site):
    return Account(site)


@pytest.fixture
def gateway(site):
    with Gateway(site.url) as relay:
        yield relay
        relay.shutdown()


@pytest.fixture
def new_ledger(site, gateway, tmp_path):
    """Its clients close before the gateway does."""
    made = []

    def make(url=site.url, key=site.key, **options):
        made.append(Turnledger(url, key, **{"spool_dir": tmp_path / "turnledger/spool"} | options))
        return made[-1]

    yield make
    for ledger in made:
        ledger.close()


@pytest.fixture
def ledger(new_ledger):
    return new_ledger()


@pytest.fixture(params=["sync", "async"])
def sdk(request, provider):
    """Makes an unwrapped SDK client for an endpoint."""

    def make(endpoint, url=provider.url, **options):
        return endpoint.client(url, request.param == "async", **options)

    return make


@pytest.fixture
def environment(site, provider, tmp_path):
    """For a child app with default settings. It shares its spool with `new_ledger`."""
    return functools.partial(
        clean_environment,
        TURNLEDGER_URL=site.url,
        TURNLEDGER_API_KEY=site.key,
        XDG_STATE_HOME=str(tmp_path),
        OPENAI_BASE_URL=f"{provider.url}/v1",
        OPENAI_API_KEY="mock",
        ANTHROPIC_BASE_URL=provider.url,
        ANTHROPIC_API_KEY="mock",
        GOOGLE_GEMINI_BASE_URL=provider.url,
        GEMINI_API_KEY="mock",
    )
