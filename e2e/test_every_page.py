"""A crawl of every page that each role can reach: no balance edit, and nothing inaccessible.

Set TURNLEDGER_SCREENSHOTS to a folder to keep a picture of each.
"""

import os
import re
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from axe_playwright_python.sync_playwright import Axe

from portal.accounts import links
from portal.app import create_app
from tests.furnished import furnish, money, with_planted_edit
from tests.harness import PASSWORD

# Every form that exists, by its view, with its fields. Anything else is a control to review.
KNOWN_FORMS = {
    "auth.logout": "",
    "auth.sign_in": "email password",
    "auth.send_reset": "email",
    "account.enable_two_step": "code current",
    "account.change_password": "current password",
    "topups.start": "amount attempt method promotion_code save_card",
    "topups.enable_auto": "monthly_cap refill threshold",
    "topups.disable_auto": "",
    "topups.remove_card": "",
    "topups.manage_plan": "",
    "topups.set_address": "city country line1 postal_code state",
    "limits.set_budget": "cap period user",
    "limits.remove_budget": "period user",
    "limits.set_alerts": "email low_balance",
    "team.invite": "email role",
    "team.withdraw": "email",
    "team.change": "role",
    "team.create_key": "name",
    "team.revoke_key": "",
    "admin.create_tenant": "billing email id name timezone",
    "admin.change_tenant": "billing email name",
    "admin.suspend": "suspended",
    "admin.create_key": "name scope tenant",
    "admin.revoke_key": "",
    "admin.add_same_as": "alias alias_provider effective_from same_as_model same_as_provider",
    "admin.add_price": "cache_read cache_write effective_from flat input model output provider",
    "admin.add_meter": "effective_from event_type unit_price",
    "admin.invite": "email role",
    "admin.withdraw": "email",
    "admin.change": "role",
    "admin.add_endpoint": "url",
    "admin.remove_endpoint": "",
    "admin.test_endpoint": "",
    "admin.resend": "",
    "admin.change_look": "colour logo name",
}
NOT_PAGES = re.compile(r"\.(csv|pdf|json)$|/(receipt|pay)$|^/(invitation|reset)/")
READ_PAGE = """() => ({
  links: [...document.querySelectorAll('a[href]')].map(a => new URL(a.getAttribute('href'), location).href),
  forms: [...document.forms].filter(f => f.getAttribute('method') === 'post').map(f => [
    new URL(f.getAttribute('action'), location).pathname,
    [...new Set([...f.elements].map(e => e.name)
      .filter(n => n && !/^(csrf_token|form_id|was[.].*)$/.test(n)))].sort().join(' ')]),
  loose: [...document.querySelectorAll('button, input, select, textarea, [contenteditable]')]
    .filter(e => !e.form && !e.matches('.menu-button, .copy')).length,
})"""


@pytest.fixture(scope="module")
def full(portal):
    return furnish(portal)


def crawl(page, app, tenant):
    """Opens one page of each kind (its view and its query's names), in this tenant or in none."""
    adapter, origin = app.url_map.bind("localhost"), page.evaluate("location.origin")
    waiting, seen = [f"{origin}/"], set()
    while waiting:
        url = urlsplit(waiting.pop())
        if f"{url.scheme}://{url.netloc}" != origin or NOT_PAGES.search(url.path):
            continue
        endpoint, values = adapter.match(url.path)
        ids = [value for name, value in values.items() if name.endswith("_id")]
        kind = endpoint, *sorted(parse_qs(url.query)), *ids
        if kind not in seen and values.get("tenant", tenant.id) == tenant.id:
            seen.add(kind)
            assert page.goto(url.geturl()).status == 200, url
            found = page.evaluate(READ_PAGE)
            waiting += found["links"]
            yield endpoint, found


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
@pytest.mark.slow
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
