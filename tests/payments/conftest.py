import pytest

from tests.harness import Site
from tests.payments.helpers import SECRET


@pytest.fixture(scope="module")
def shop(postgres, tmp_path_factory):
    """A site whose stand-in these tests may tell to misbehave."""
    codes = "trial5, HALF,EUROS PICKY"
    site = Site(
        postgres,
        tmp_path_factory.mktemp("shop"),
        stripe_webhook_secret=SECRET,
        promotion_codes=codes,
    )
    yield site.serve("--no-worker")
    site.close()


@pytest.fixture(autouse=True)
def well_behaved(shop):
    yield
    shop.control("controls")
