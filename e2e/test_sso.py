"""Single sign-on in Chromium, against a real OpenID provider."""

import re
from urllib.parse import urlsplit

import pyotp
import pytest
from playwright.sync_api import expect

from engine.errors import Misconfigured
from portal import settings
from tests.callers import PASSWORD
from tests.harness import Site, unique
from tests.oidc import Provider

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def provider():
    provider = Provider()
    yield provider
    provider.stop()


@pytest.fixture(scope="module")
def portal(postgres, tmp_path_factory, provider):
    site = Site(postgres, tmp_path_factory.mktemp("sso"), **provider.settings)
    yield site.serve("--no-worker")
    site.close()


@pytest.fixture
def sign_on(visit):
    """Signs in as a subject. `alter` changes the address that leads to the provider."""

    def through_provider(subject, start="/login", alter=None):
        page = visit()
        # The provider's page names a stylesheet on the web.
        page.route(lambda url: urlsplit(url).hostname != "127.0.0.1", lambda route: route.abort())
        page.goto(start)
        page.get_by_role("link", name="single sign-on").click()
        page.wait_for_url(re.compile("/oauth2/authorize"))
        assert "code_challenge_method=S256" in page.url
        if alter:
            page.goto(alter(page.url))
        page.get_by_placeholder("sub").fill(subject)
        page.get_by_role("button", name="Authorize", exact=True).click()
        page.wait_for_url(lambda url: "/oauth2/" not in url)
        return page

    return through_provider


def is_in(page):
    return "/login" not in page.request.get("/staff").url


def assert_refused(page, words):
    expect(page.get_by_role("alert")).to_contain_text(words)
    assert not is_in(page)


def invited(portal, operator=None):
    email = f"{unique('new')}@example.com"
    operator = operator or portal.browser("operator")
    assert operator.submit("/staff/people/invitations", email=email, role="support").ok
    return email


def test_an_invited_person_gets_in_by_email_and_from_then_on_by_subject(portal, provider, sign_on):
    email = invited(portal)
    subject = provider.person(email.upper())

    page = sign_on(subject, start="/account")

    assert page.url.endswith("/account")
    expect(page.get_by_text("You have no password here")).to_be_visible()
    account = "SELECT staff_role, password_hash FROM users WHERE email = %s"
    assert portal.sql(account, [email]) == [("support", None)]
    assert portal.browser().sign_in(email, "no such user").status_code == 401

    provider.person("renamed@example.com", subject, email_verified=False)
    assert is_in(sign_on(subject))

    successor = provider.person(email)
    assert_refused(sign_on(successor), "linked to another account")
    assert portal.cli("sso", "unlink", "--email", email).returncode == 0
    assert (is_in(page), is_in(sign_on(successor))) == (False, True)


def test_strangers_customers_and_former_staff_stay_out(portal, provider, sign_on):
    late, former = invited(portal), portal.user("support")
    portal.sql("UPDATE one_time_links SET expires_at = now() WHERE email = %s", [late])
    subject = provider.person(former)
    assert is_in(sign_on(subject))
    [(user_id,)] = portal.sql("SELECT id FROM users WHERE email = %s", [former])
    portal.browser("operator").submit(f"/staff/people/{user_id}", role="none")

    others = "stranger@example.com", portal.user("owner", portal.tenant()), late
    for outsider in (subject, *map(provider.person, others)):
        assert_refused(sign_on(outsider), "ask an operator for an invitation")


@pytest.mark.parametrize(
    ("claims", "words"),
    [
        ({"iss": "https://elsewhere.example"}, "iss"),
        ({"aud": "another-app"}, "aud"),
        ({"exp": 1}, "expired"),
        ({"email_verified": False}, "verified email"),
        ({"email_verified": "false"}, "verified email"),
        ({"email_verified": None}, "verified email"),
        ({"email_verified": None, "xms_edov": False}, "verified email"),
    ],
)
def test_a_token_with_a_wrong_claim_is_refused(portal, provider, sign_on, claims, words):
    assert_refused(sign_on(provider.person(portal.user("operator"), **claims)), words)
    [(action, detail)] = portal.sql("SELECT action, detail FROM audit_log ORDER BY id DESC LIMIT 1")
    assert (action, words in detail) == ("sign-in failed", True)


@pytest.mark.parametrize(("name", "words"), [("nonce", "nonce"), ("state", "another browser")])
def test_an_answer_to_another_request_is_refused(portal, provider, sign_on, name, words):
    subject = provider.person(portal.user("operator"))
    page = sign_on(subject, alter=lambda url: url.replace(f"{name}=", f"{name}=other"))
    assert_refused(page, words)


def test_entra_vouches_for_an_address_in_its_own_claim(portal, provider, sign_on):
    assert is_in(sign_on(provider.person(invited(portal), email_verified=None, xms_edov=True)))


def test_someone_who_turned_on_two_step_still_gives_a_code(portal, provider, sign_on):
    browser = portal.browser("support")
    totp = pyotp.TOTP(re.search(r'class="secret">(\w+)<', browser.get("/account").text)[1])
    codes = browser.submit("/account/two-step", code=totp.now(), current=PASSWORD).text

    page = sign_on(provider.person(browser.email))

    assert not is_in(page)
    page.get_by_role("textbox").fill(re.search(r"(\w{4}-){4}\w{4}", codes)[0])
    page.get_by_role("textbox").press("Enter")
    page.wait_for_url(lambda url: "/login" not in url)
    methods = "SELECT method FROM sessions JOIN users u ON u.id = user_id WHERE email = %s"
    assert sorted(portal.sql(methods, [browser.email])) == [("password",), ("sso",)]


def test_once_required_it_is_the_only_way_in_for_staff(portal, provider, sign_on):
    colleague, customer = portal.browser("operator"), portal.browser("owner", portal.tenant())
    newcomer = invited(portal, colleague)
    invitation = re.search(r"/invitation/[\w-]+", colleague.get("/mailbox").text)[0]
    portal.browser().submit("/forgot", email=colleague.email)
    reset = re.search(r"/reset/[\w-]+", colleague.get("/mailbox").text)[0]
    assert colleague.submit("/staff/people/sso/require").status_code == 409
    page = sign_on(provider.person(portal.user("operator")), start="/staff/people")

    page.get_by_role("button", name="Require it for all staff").first.click()
    page.get_by_role("button", name="Yes, require").click()

    expect(page.get_by_text("Staff must now use single sign-on")).to_be_visible()
    assert "/login" in colleague.get("/staff").url
    for refused in (
        colleague.sign_in(colleague.email),
        colleague.submit(reset, password="another password"),
        colleague.submit(invitation, password=PASSWORD),
    ):
        assert (refused.status_code, "must use single sign-on" in refused.text) == (401, True)
    assert "/t/" in customer.sign_in(customer.email).url
    assert is_in(sign_on(provider.person(newcomer), start=invitation))

    assert portal.cli("sso", "optional").returncode == 0
    assert "/staff" in colleague.sign_in(colleague.email).url


def test_a_command_gets_one_person_in_while_the_provider_is_down(new_site, visit):
    gone = Provider()
    try:
        site = new_site(**gone.settings).serve("--no-worker")
        assert "ok   Single sign-on" in site.cli("doctor").stdout
    finally:
        gone.stop()
    email, page = site.user("operator"), visit(url=site.url)
    site.sql("INSERT INTO sso_requirement DEFAULT VALUES")
    page.goto("/login/sso")
    assert_refused(page, "did not answer")
    assert "FIX  Single sign-on" in site.cli("doctor").stdout

    link = urlsplit(site.cli("sso", "rescue", "--email", email).stdout.strip()).path
    page.goto(link)
    page.get_by_role("button", name="Sign in").click()
    page.wait_for_url(lambda url: "/login" not in url)

    assert is_in(page)
    assert "has been used" in site.browser().get(link).text
    assert site.browser().sign_in(email).status_code == 401
    customer = site.user("owner", site.tenant())
    assert "not on the staff" in site.cli("sso", "rescue", "--email", customer).stderr


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"ISSUER": "https://id.example"}, "all three"),
        ({"ISSUER": "http://id.example", "CLIENT_ID": "a", "CLIENT_SECRET": "b"}, "https://"),
    ],
)
def test_settings_that_cannot_work_are_refused(given, words):
    with pytest.raises(Misconfigured, match=words):
        settings.load({f"TURNLEDGER_OIDC_{name}": value for name, value in given.items()})
