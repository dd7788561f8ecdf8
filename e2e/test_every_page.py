"""A crawl of every page that each role can reach: no balance edit, and nothing inaccessible.

Set TURNLEDGER_SCREENSHOTS to a folder to keep a picture of each.
"""

import os
import re
from pathlib import Path

import pytest
from axe_playwright_python.sync_playwright import Axe

from e2e.crawling import KNOWN_FORMS, crawl
from portal.accounts import links
from portal.app import create_app
from tests.callers import PASSWORD
from tests.furnished import furnish, money, with_planted_edit

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def full(portal):
    return furnish(portal)


def unknown_controls(page, app, tenant):
    adapter, unknown, visited = app.url_map.bind("localhost"), set(), set()
    for endpoint, found in crawl(page, app, tenant):
        visited.add(endpoint)
        assert not found["loose"], endpoint
        for action, fields in found["forms"]:
            if KNOWN_FORMS.get(adapter.match(action, "POST")[0]) != fields:
                unknown.add(action)
    return unknown, visited


@pytest.mark.parametrize(
    ("role", "views"), [("viewer", 15), ("owner", 15), ("support", 22), ("operator", 28)]
)
def test_no_page_has_a_control_that_edits_a_balance(portal, visit, full, role, views):
    tenant, before = full[0], money(portal)
    page = visit(role, tenant if role in ("owner", "viewer") else None)

    unknown, visited = unknown_controls(page, create_app(portal.runtime), tenant)

    assert unknown == set()
    assert len(visited) >= views
    assert money(portal) == before


def test_no_route_starts_a_correction_or_an_opening_balance_or_pins_a_card(portal, visit, full):
    """The crawl finds no such control for any role. This asks for them without one."""
    tenant, values = full
    rules = create_app(portal.runtime).url_map.iter_rules()
    named = [r for r in rules if re.search(r"correct|opening|move.?in|\bpin|rate.?card", r.rule)]
    assert {method for rule in named for method in rule.methods} == {"GET", "HEAD", "OPTIONS"}

    before = money(portal)
    for role in ("viewer", "owner", "support", "operator"):
        page = visit(role, tenant if role in ("owner", "viewer") else None)
        page.goto(f"/t/{tenant.id}/corrections/{values['correction_id']}")
        assert page.locator("main h1").inner_text() == "Correction of 1 charge"
        assert page.locator("main form, main button").count() == 0
    asked = portal.api.post(
        f"/v1/tenants/{tenant.id}/topups", {"amount": "5", "purpose": "opening"}
    )
    assert (asked.json()["field"], money(portal)) == ("purpose", before)


def test_that_crawl_finds_a_planted_control(portal, visit, full):
    with with_planted_edit(portal, full[0]) as (app, url):
        assert unknown_controls(visit("support", url=url), app, full[0])[0] == {"/staff/goodwill"}


def check(page, name):
    """No serious axe violation and no sideways scroll, in both schemes and at both widths."""
    page.evaluate(Axe().axe_script)
    for width, scheme in [(1280, "light"), (1280, "dark"), (375, "dark"), (375, "light")]:
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        if folder := os.environ.get("TURNLEDGER_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{width}-{scheme}.png"), full_page=True)
        violations = page.evaluate("axe.run({resultTypes: ['violations']}).then(r => r.violations)")
        serious = [
            (v["id"], v["nodes"][0]["html"])
            for v in violations
            if v["impact"] in ("serious", "critical")
        ]
        assert serious == [], (page.url, width, scheme)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, (page.url, width)


@pytest.mark.parametrize(
    ("state", "role"), [("full", "owner"), ("long", "operator"), ("empty", "viewer")]
)
def test_every_page_is_accessible(portal, visit, full, state, role):
    tenant = (
        full[0]
        if state == "full"
        else furnish(portal, long=True)[0]
        if state == "long"
        else portal.tenant()
    )
    page, checked = visit(role, tenant if role != "operator" else None), set()

    for endpoint, _ in crawl(page, create_app(portal.runtime), tenant):
        if endpoint not in checked and (endpoint != "reference.page" or state == "full"):
            checked.add(endpoint)
            page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
            check(page, f"{state}-{endpoint}")

    assert len(checked) >= 10


def test_pages_off_the_crawl_and_pages_with_errors_are_accessible(portal, visit, full):
    (tenant, values), email = full, portal.user("support")
    with portal.staff() as tx:
        reset, _ = links.create(tx, "reset", email=email)
        tx.plain.run("UPDATE users SET totp_secret = 'ABCDEFGH' WHERE email = %s", [email])
    stranger, owner, support = visit(), visit("owner", tenant), visit("support")
    for page, name, path in [
        (stranger, "forgot", "/forgot"),
        (stranger, "reset", f"/reset/{reset}"),
        (stranger, "invitation", f"/invitation/{values['token']}"),
        (stranger, "returned", f"/checkout/{values['topup_id']}/return"),
        (stranger, "not-found", "/nowhere"),
        (stranger, "checkout", portal.start_topup(tenant, "5").checkout_url),
        (stranger, "login", "/login"),
        (owner, "bad-filter", f"/t/{tenant.id}/usage?from=soon"),
        (support, "search", f"/staff/?q={tenant.id}"),
        (support, "no-results", "/staff/?q=zzz"),
        (support, "forbidden", "/staff/keys"),
    ]:
        page.goto(path)
        check(page, f"other-{name}")

    owner.goto(f"/t/{tenant.id}/topup?amount=1,000")
    owner.get_by_role("button", name="Continue to payment").click()
    owner.get_by_role("alert").wait_for()
    check(owner, "other-bad-amount")
    stranger.get_by_label("Email").fill(email)
    stranger.get_by_label("Password").fill(PASSWORD)
    stranger.get_by_role("button", name="Sign in").click()
    stranger.get_by_label("Code").wait_for()
    check(stranger, "other-code")
    portal.cli(
        "users",
        "create",
        "--email",
        owner.locator(".me p").text_content(),
        "--role",
        "viewer",
        "--tenant",
        portal.tenant().id,
        "--password-stdin",
        stdin=PASSWORD,
    )
    owner.goto("/")
    check(owner, "other-teams")
