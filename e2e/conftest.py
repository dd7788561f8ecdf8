import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.callers import PASSWORD
from tests.furnished import MARKUP
from tests.harness import Site


@pytest.fixture(scope="module")
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=os.environ.get("TURNLEDGER_CHROMIUM") or shutil.which("chromium"),
            args=[
                "--disable-background-networking",
                "--disable-component-update",
                "--disable-quic",
            ],
        )
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def portal(postgres, tmp_path_factory):
    """A site with its background worker running."""
    site = Site(postgres, tmp_path_factory.mktemp("portal"), markup=MARKUP)
    yield site.serve()
    site.close()


@pytest.fixture
def visit(chromium, portal):
    """Opens a page as a new person with a role. A script error or a blocked resource fails the test."""
    contexts, complaints = [], []

    def open_as(role=None, tenant=None, url=None, **options):
        contexts.append(chromium.new_context(base_url=url or portal.url, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(20_000)
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on(
            "console", lambda m: "Content Security Policy" in m.text and complaints.append(m.text)
        )
        if role:
            page.goto("/login")
            page.get_by_label("Email").fill(portal.user(role, tenant))
            page.get_by_label("Password").fill(PASSWORD)
            page.get_by_role("button", name="Sign in").click()
            page.wait_for_url(lambda address: "/login" not in address)
        return page

    yield open_as
    for context in contexts:
        context.close()
    assert complaints == []
