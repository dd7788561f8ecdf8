"""Every form that a crawl finds is sent twice at once and then reloaded. Nothing happens twice."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pyotp
import pytest
import requests

from e2e.crawling import KNOWN_FORMS, READ_PAGE, crawl
from portal.accounts import links
from portal.app import create_app
from tests.callers import PASSWORD
from tests.furnished import furnish
from tests.harness import unique

# What a form adds to these is the one thing that it did. Stripe's own objects follow a top-up.
COUNTED = (
    *("api_keys", "budgets", "memberships", "meters", "one_time_links", "price_withdrawals"),
    *("prices", "sessions", "tenants", "topups", "users", "webhook_endpoints"),
)
SENDS = "button:not([type=button], [formaction])"


def typed(page):
    """Something valid for each field that needs it."""
    secret = page.locator(".qr + .secret")
    values = dict.fromkeys(("amount", "cap", "input", "output", "refill", "unit_price"), "12")
    return values | {
        **dict.fromkeys(("alias", "event_type", "id", "model", "name"), unique("twice")),
        **dict.fromkeys(("alias_provider", "provider", "same_as_provider"), "test"),
        **dict.fromkeys(("current", "password"), PASSWORD),
        "code": pyotp.TOTP(secret.text_content()).now() if secret.count() else "",
        "email": f"{unique('twice')}@example.com",
        "monthly_cap": "100",
        "same_as_model": "penny",
        "threshold": "1",
        "url": "http://127.0.0.1:9/twice",
    }


def effects(site):
    counts = [
        *(f"SELECT '{table}', count(*) FROM {table}" for table in COUNTED),
        "SELECT action, count(*) FROM audit_log WHERE action <> 'tenant viewed' GROUP BY 1",
        "SELECT address, count(*) FROM outbox WHERE address LIKE 'twice%' GROUP BY 1",
    ]
    return Counter(dict(site.sql(" UNION ALL ".join(counts))))


def send_twice(site, page, form, **values):
    """As in a double click, the page's own request is the second. Returns what the page then says."""
    page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
    names = form.evaluate("f => [...f.elements].filter(e => e.type !== 'hidden').map(e => e.name)")
    for name, value in (typed(page) | values).items():
        if name in names:
            form.locator(f"input[name={name}]").fill(value)
    if "scope" in names:
        form.locator("[name=scope]").first.check()
    if form.locator("[popovertarget]").count():
        form.locator("[popovertarget]").first.click()
    before, first = effects(site), []

    with ThreadPoolExecutor(1) as other, requests.Session() as line:
        line.trust_env = False

        def doubled(route):
            sent = route.request
            cookies = {each["name"]: each["value"] for each in page.context.cookies()}
            options = {"headers": sent.headers, "cookies": cookies, "allow_redirects": False}
            first.append(other.submit(line.post, sent.url, sent.post_data_buffer, **options))
            route.continue_()

        page.route("**", doubled, times=1)
        with page.expect_navigation() as navigation:
            form.locator(SENDS).first.click()
        assert first[0].result().status_code in (200, 303), page.url
    said = page.locator("main").inner_text()
    assert navigation.value.ok, said
    assert page.reload().ok

    assert max((effects(site) - before).values(), default=0) <= 1, effects(site) - before
    return said


def sign_in(site, page, email):
    page.goto("/login")
    return send_twice(site, page, page.locator("form"), email=email)


@pytest.mark.slow
@pytest.mark.parametrize("role", ["owner", "operator"])
@pytest.mark.parametrize("scripts", [False, True])
def test_every_form_on_the_crawl_is_safe_to_send_twice(portal, visit, role, scripts):
    (tenant, _), app = furnish(portal), create_app(portal.runtime)
    portal.user("support")
    later = {"event_type": "page", "unit_price": "9", "effective_from": "2999-01-01T00:00:00Z"}
    portal.api.post("/v1/meters", later)
    member = tenant if role == "owner" else None
    page, adapter = visit(role, member, java_script_enabled=scripts), app.url_map.bind("localhost")
    places = {}
    for _, found in crawl(page, app, tenant):
        for action, _ in found["forms"]:
            places.setdefault(adapter.match(action, "POST")[0], page.url)

    # What takes something away comes after what uses it, and signing out comes last.
    for view in sorted(
        places, key=lambda v: (v == "auth.logout", bool(re.search("remove|suspend", v)))
    ):
        page.goto(places[view])
        actions = [action for action, _ in page.evaluate(READ_PAGE)["forms"]]
        *_, last = (n for n, to in enumerate(actions) if adapter.match(to, "POST")[0] == view)
        send_twice(portal, page, page.locator("form[method=post]").nth(last))

    assert set(places) <= set(KNOWN_FORMS)
    assert len(places) >= 12


@pytest.mark.parametrize("scripts", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_joining_two_step_and_a_reset_survive_a_double_click(portal, visit, scripts):
    tenant, email = portal.tenant(), f"{unique('twice')}@example.com"
    with portal.staff() as tx:
        token, _ = links.create(tx, "invitation", email=email, tenant=tenant.key, role="owner")
    page = visit(java_script_enabled=scripts)

    page.goto(f"/invitation/{token}")
    assert "Overview" in send_twice(portal, page, page.locator("form"))

    page.goto("/account")
    send_twice(portal, page, page.locator("form:has([name=code])"))
    codes = page.locator("pre").text_content().split()
    assert len(codes) >= 8

    page = visit(java_script_enabled=scripts)
    page.goto("/forgot")
    send_twice(portal, page, page.locator("form"), email=email)
    [(body,)] = portal.sql(
        "SELECT body FROM outbox WHERE address = %s AND subject LIKE 'Reset%%'", [email]
    )
    page.goto(re.search(r"/reset/\S+", portal.runtime.vault.decrypt(body))[0])
    assert "expired" not in send_twice(portal, page, page.locator("form").first)

    page = visit(java_script_enabled=scripts)
    sign_in(portal, page, email)
    assert "Overview" in send_twice(portal, page, page.locator("form").first, code=codes[0])
    left = "SELECT cardinality(recovery_digests) FROM users WHERE email = %s"
    assert portal.sql(left, [email]) == [(len(codes) - 1,)]


def test_revoking_asks_first_without_a_script(portal, visit):
    tenant = portal.tenant()
    page = visit("owner", tenant, java_script_enabled=False)
    page.goto(f"/t/{tenant.id}/team")
    page.get_by_label("Name of the new key").fill("Dashboard")
    page.get_by_role("button", name="Create key").dblclick()
    page.get_by_text("Copy the new key now").wait_for()
    live = "SELECT count(*) FROM api_keys WHERE tenant = %s AND revoked_at IS NULL"

    for answer, left in [("Cancel", 1), ("Yes, revoke", 0)]:
        page.get_by_role("button", name="Revoke", exact=True).click()
        page.get_by_role("alertdialog").get_by_role("button", name=answer).click()
        page.get_by_role("alertdialog").wait_for(state="hidden")
        page.wait_for_load_state()
        assert portal.sql(live, [tenant.key]) == [(left,)]
