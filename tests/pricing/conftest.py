import pytest

from engine.pricing.book import Edition


@pytest.fixture(scope="module")
def tenant(site):
    return site.tenant(postpaid=True)


@pytest.fixture
def book(site):
    with site.runtime.ingest.transaction() as tx:
        yield tx, Edition(tx, 0)
