import ssl
import subprocess
from types import SimpleNamespace

import psycopg
import pytest
from hypothesis import HealthCheck, settings

from portal.local.cluster import Cluster
from tests.harness import CITUS_URL, Site

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--long", action="store_true", help="a million turns and 100 kills in the fault run"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A deployment of its own costs a test several seconds, most of them to start `serve`."""
    for item in items:
        if {"new_site", "own_cluster"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def own_cluster(tmp_path):
    """A server that a test may kill."""
    cluster = Cluster(tmp_path / "primary")
    with cluster.running():
        yield cluster


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    """A superuser's URL on the server under test."""
    if CITUS_URL:
        yield CITUS_URL
        return
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    with cluster.running():
        # Nothing kills this server, so it need not wait for the disk. `own_cluster` does.
        with psycopg.connect(cluster.url("owner"), autocommit=True) as server:
            server.execute("ALTER SYSTEM SET fsync = off")
            server.execute("SELECT pg_reload_conf()")
        yield cluster.url("owner")


@pytest.fixture(scope="session")
def site(postgres, tmp_path_factory):
    """Shared by most tests, each with tenants of its own. Its markup is 1. No worker runs, so a
    test decides when background work happens."""
    site = Site(postgres, tmp_path_factory.mktemp("site"), metrics_token="metrics-token")
    yield site.serve("--no-worker")
    site.close()


@pytest.fixture
def new_site(postgres, tmp_path_factory):
    """Makes deployments for tests that must have one to themselves."""
    made = []

    def make(server=postgres, **options):
        made.append(Site(server, tmp_path_factory.mktemp("site"), **options))
        return made[-1]

    yield make
    for site in made:
        site.close()


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """For 127.0.0.1, signed by itself: `server` presents it, and a client trusts `file`."""
    folder = tmp_path_factory.mktemp("tls")
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=turnledger -addext"
    command = ["openssl", *request.split(), "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(folder / "cert", folder / "key")
    return SimpleNamespace(server=server, file=str(folder / "cert"))
