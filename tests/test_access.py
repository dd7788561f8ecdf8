"""Every route in the URL map, as every role, on the visitor's own tenant and on another."""

import re

import pytest

from portal.api import ingest
from portal.app import create_app
from tests.callers import Api, Browser
from tests.furnished import COST, MARKUP, furnish, money, with_planted_edit
from tests.harness import Site

MEMBERS, STAFF = {"owner", "viewer"}, {"support", "operator"}
SIGNED_IN = MEMBERS | STAFF
ANYONE = SIGNED_IN | {None}

# Who gets past each view's door. A route that is missing here fails the test.
ALLOWED = {
    endpoint: roles
    for roles, endpoints in [
        (
            ANYONE,
            """static service.ready service.typeface
            service.prometheus service.brand_css service.logo
            reference.source reference.page stripe.webhook stripe.returned auth.login auth.sign_in
            auth.code auth.check_code auth.logout auth.portal_link auth.forgot auth.send_reset
            auth.reset auth.set_password auth.invitation auth.accept auth.mailbox
            sso.begin sso.finish sso.rescue sso.use_rescue""",
        ),
        (
            SIGNED_IN,
            """auth.home account.page account.change_password account.enable_two_step
            account.disable_two_step overview.page history.usage_list history.usage_csv
            history.usage_detail history.ledger_list history.ledger_csv history.ledger_detail
            documents.invoice_list documents.invoice_detail documents.pay_invoice corrections.detail
            documents.statement_list documents.invoice_pdf history.summary_csv
            documents.statement documents.statement_pdf topups.page topups.detail topups.receipt
            prices.page limits.page team.page account.renew_recovery_codes""",
        ),
        (
            {"owner"},
            """topups.start topups.enable_auto topups.disable_auto topups.remove_card
            topups.manage_plan topups.address topups.set_address limits.set_alerts
            team.create_key team.revoke_key""",
        ),
        (
            {"owner", "operator"},
            "limits.set_budget limits.remove_budget team.invite team.withdraw team.change",
        ),
        (
            STAFF,
            """staff.home staff.tenant staff.tenant_list staff.unreported_holds finance.page
            finance.export finance.month_end_page reports.reconciliation admin.prices""",
        ),
        (
            {"operator"},
            """audit.page admin.withdraw_price
            admin.new_tenant admin.create_tenant admin.change_tenant admin.suspend
            admin.key_list admin.create_key admin.revoke_key admin.add_price admin.add_meter
            admin.add_same_as admin.test_endpoint admin.resend
            admin.add_exchange_rate admin.staff_list admin.invite admin.withdraw admin.change
            admin.webhooks admin.add_endpoint admin.remove_endpoint admin.look admin.change_look
            admin.require_sso admin.allow_passwords""",
        ),
    ]
    for endpoint in endpoints.split()
}
SCOPES = {
    f"api.{name}": scope
    for scope, names in [
        (
            "read",
            """get_tenant get_wallet list_ledger list_usage summarise_usage list_topups
            get_topup list_invoices list_corrections list_corrected_usage
            list_budgets""",
        ),
        ("manage", "start_topup create_portal_link set_budget remove_budget"),
        (
            "untied",
            """get_month_end create_tenant change_tenant add_price add_meter add_exchange_rate list_tenants
            list_prices list_meters withdraw_price withdraw_meter_price""",
        ),
    ]
    for name in names.split()
}
SECRETS = re.compile(rf"{MARKUP}|{COST}|markup|provider.cost|margin", re.IGNORECASE)


@pytest.fixture(scope="module")
def world(postgres, tmp_path_factory):
    site = Site(postgres, tmp_path_factory.mktemp("access"), markup=MARKUP).serve("--no-worker")
    (site.own, site.own_values), (site.other, site.other_values) = furnish(site), furnish(site)
    yield site
    site.close()


def routes(app, values):
    adapter = app.url_map.bind("localhost")
    for rule in app.url_map.iter_rules():
        for method in sorted(rule.methods - {"HEAD", "OPTIONS"}):
            path = adapter.build(
                rule.endpoint, {name: values[name] for name in rule.arguments}, method=method
            )
            yield rule, method, path


def text_of(reply):
    return re.sub(r"<[^>]+>", "", reply.text) if "pdf" not in reply.headers["content-type"] else ""


def test_the_table_knows_every_route_and_no_other(world):
    app = create_app(world.runtime)
    assert {rule.endpoint for rule in app.url_map.iter_rules()} == ALLOWED.keys() | SCOPES.keys()


@pytest.mark.parametrize("role", [None, "viewer", "owner", "support", "operator"])
def test_each_role_reaches_just_its_own_pages(world, role):
    browser, app = (
        world.browser(role, world.own if role in MEMBERS else None),
        create_app(world.runtime),
    )
    token = browser.token()
    for own, values in [(True, world.own_values), (False, world.other_values)]:
        for rule, method, path in routes(app, values):
            if rule.endpoint in SCOPES:
                assert browser.request(method, path).status_code == 401, "a session is no API key"
                continue
            if rule.endpoint == "auth.logout" or "token" in rule.arguments:
                continue
            reply = browser.request(method, path, data={"csrf_token": token}, allow_redirects=False)
            allowed, seen = ALLOWED[rule.endpoint], (role, own, method, path, reply.status_code)
            if allowed == ANYONE:
                assert reply.status_code < 500, seen
            elif role is None:
                assert reply.headers["location"].startswith("/login"), seen
            elif role in MEMBERS and (
                path.startswith("/staff") or (not own and "tenant" in rule.arguments)
            ):
                assert reply.status_code == 404, seen
            elif role not in allowed:
                assert reply.status_code == 403, seen
            else:
                assert reply.status_code in (
                    (200, 303) if method == "GET" else (200, 303, 404, 409, 422)
                ), seen
            if role in MEMBERS and not rule.endpoint.startswith(("reference", "static")):
                assert not SECRETS.search(text_of(reply)), seen
                assert world.other.id not in text_of(reply) or rule.endpoint == "auth.mailbox", seen
    if role in STAFF:
        detail = text_of(browser.get("/t/{tenant}/usage/{usage_id}".format(**world.own_values)))
        assert (MARKUP in detail, COST in detail) == (True, True)


def test_another_tenants_ids_are_unknown_under_ones_own_path(world):
    owner, mixed = world.browser("owner", world.own), world.other_values | {"tenant": world.own.id}
    tried = 0
    for rule, method, path in routes(create_app(world.runtime), mixed):
        if path.startswith("/t/") and rule.arguments - {"tenant", "period"}:
            reply = owner.request(method, path, data={"csrf_token": owner.token(), "role": "none"})
            assert reply.status_code == 404, path
            tried += 1
    assert tried == 10


@pytest.mark.parametrize("scope", ["ingest", "read", "manage"])
def test_each_key_reaches_just_its_own_operations(world, scope):
    api = Api(world.url, world.new_key(scope, tenant=world.own))
    bodies = {"amount": "5", "role": "viewer", "period": "day"}
    for own, values in [(True, world.own_values), (False, world.other_values)]:
        for rule, method, path in routes(create_app(world.runtime), values):
            if needed := SCOPES.get(rule.endpoint):
                fields = {
                    "topups": ["amount"],
                    "portal-links": ["role"],
                    "budgets": ["amount", "period"],
                }
                body = {name: bodies[name] for name in fields.get(path.split("/")[-1], ())}
                reply = api.request(
                    method, path + ("?period=day" if method == "DELETE" else ""), body
                )
                granted = needed == scope or (needed, scope) == ("read", "manage")
                assert reply.status_code in (
                    (403,) if not granted else (200, 201) if own else (404,)
                ), path
                assert not SECRETS.search(reply.text)


def test_owning_one_tenant_gives_no_power_over_another_that_is_only_viewed(world):
    owner, other = world.browser("owner", world.own), world.other
    world.cli(
        "users",
        "create",
        "--email",
        f" {owner.email.upper()}",
        "--role",
        "viewer",
        "--tenant",
        other.id,
        "--password-stdin",
        stdin="ignored password",
    )
    assert (owner.get(f"/t/{other.id}/limits").ok, owner.get(f"/t/{world.own.id}/limits").ok) == (
        True,
        True,
    )
    before = world.sql("SELECT email, low_balance FROM tenants WHERE id = %s", [other.id])

    refused = owner.submit(f"/t/{other.id}/alerts", email="me@example.com", low_balance="1")

    assert refused.status_code == 403
    assert world.sql("SELECT email, low_balance FROM tenants WHERE id = %s", [other.id]) == before


def writes_that_move_money(site, app, url, role):
    """Send each write method to every route, with fields that ask for money in many ways."""
    browser, email, moved = Browser(url), site.user(role), []
    wishes = dict.fromkeys(["amount", "balance", "credit", "delta", "units", "refill", "cap"], "5")
    wishes |= {"tenant": site.own.id, "event_id": "x", "event_type": "page", "kind": "topup"}
    before = money(site)
    for path in sorted(
        {path for _, _, path in routes(app, site.own_values)} | ingest.ROUTES.keys()
    ):
        if browser.get("/staff/holds", allow_redirects=False).status_code != 200:
            browser.sign_in(email)
        token = browser.token()
        for method in ("POST", "PUT", "PATCH", "DELETE"):
            for body in ({"data": wishes}, {"json": wishes}):
                reply = browser.request(
                    method, path, headers={"X-CSRFToken": token}, allow_redirects=False, **body
                )
                assert reply.status_code < 500, (method, path)
        if before != (before := money(site)):
            moved.append(path)
    return moved


@pytest.mark.parametrize("role", sorted(STAFF))
@pytest.mark.slow
def test_no_write_by_staff_to_any_route_changes_a_wallet(world, role):
    topups = world.sql("SELECT count(*) FROM topups")
    assert writes_that_move_money(world, create_app(world.runtime), world.url, role) == []
    assert world.sql("SELECT count(*) FROM topups") == topups


@pytest.mark.slow
def test_that_check_finds_a_planted_balance_edit(world):
    with with_planted_edit(world, world.own) as (app, url):
        assert writes_that_move_money(world, app, url, "support") == ["/staff/goodwill"]


def test_every_form_needs_its_csrf_token(world):
    browser = world.browser("operator")
    for rule, method, path in routes(create_app(world.runtime), world.own_values):
        if method == "POST" and rule.endpoint in ALLOWED:
            assert browser.post(path).status_code == 400, path
