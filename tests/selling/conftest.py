import pytest


@pytest.fixture
def shop(new_site):
    """Corrections reach every tenant, so each test has a deployment of its own."""
    site = new_site(markup="1.25").serve("--no-worker")
    yield site
    site.control("controls")
