"""Forms survive people: sent twice, opened earlier, or filled in wrongly."""

import re

from tests.callers import PASSWORD, Browser
from tests.harness import race
from tests.pages import opened


def twin(browser):
    """The same browser on a second connection, as in a double click."""
    other = Browser(browser.url)
    other.cookies.update(browser.cookies)
    return other


def new_key(reply):
    return re.search(r'class="secret"[^>]*>([^<]+)<', reply.text)[1]


def test_a_form_sent_four_times_at_once_acts_once_and_every_reply_has_its_result(site):
    tenant = site.tenant()
    owner, team = site.browser("owner", tenant), f"/t/{tenant.id}/team"
    form = opened(owner, team, f"{team}/keys") | {"name": "Dashboard"}

    replies = race(4, lambda _: twin(owner).post(f"{team}/keys", data=form))

    [secret] = set(map(new_key, replies))
    assert site.count("api_keys", tenant) == 1
    assert not any(
        secret.encode() in reply for (reply,) in site.sql("SELECT reply FROM sent_forms")
    )


def test_the_same_page_can_send_other_values(site):
    tenant = site.tenant()
    owner, team = site.browser("owner", tenant), f"/t/{tenant.id}/team"
    form = opened(owner, team, f"{team}/keys")

    for name in ("One", "Two"):
        owner.post(f"{team}/keys", data=form | {"name": name})

    assert site.count("api_keys", tenant) == 2


def test_a_reload_after_signing_out_does_not_show_the_secret(site):
    tenant = site.tenant()
    owner, team = site.browser("owner", tenant), f"/t/{tenant.id}/team"
    form = opened(owner, team, f"{team}/keys") | {"name": "Dashboard"}
    secret = new_key(owner.post(f"{team}/keys", data=form))
    owner.submit("/logout")

    reply = owner.post(f"{team}/keys", data=form)

    assert secret not in reply.text
    assert "had already been sent" in reply.text
    assert site.count("api_keys", tenant) == 1


def test_a_double_click_on_sign_in_leaves_both_clicks_in_one_session(site):
    tenant, browser = site.tenant(), site.browser()
    email = site.user("owner", tenant)
    form = opened(browser, "/login", "/login") | {"email": email, "password": PASSWORD}

    replies = race(2, lambda _: twin(browser).post("/login", data=form))

    assert all(f"/t/{tenant.id}" in reply.url for reply in replies)
    sessions = "SELECT count(*) FROM sessions s JOIN users u ON u.id = s.user_id WHERE email = %s"
    assert site.sql(sessions, [email]) == [(1,)]


def test_a_second_sign_in_tab_still_works(site):
    tenant, browser = site.tenant(), site.browser()
    typed = {"email": site.user("owner", tenant), "password": PASSWORD}
    tabs = [opened(browser, "/login", "/login") for _ in range(2)]

    replies = [browser.post("/login", data=tab | typed) for tab in tabs]

    assert [f"/t/{tenant.id}" in reply.url for reply in replies] == [True, True]


def test_an_error_uses_the_label_on_the_screen_and_marks_that_field(site):
    tenant = site.tenant()
    owner = site.browser("owner", tenant)

    reply = owner.submit(f"/t/{tenant.id}/budgets", cap="lots", period="day")

    assert "“Cap in USD” must be a sum in USD" in reply.text
    assert re.findall(r'name="(\w+)"[^>]* aria-invalid', reply.text) == ["cap"]


def test_an_oversized_logo_gets_a_page(site):
    operator = site.browser("operator")

    reply = operator.post(
        "/staff/branding",
        data={"csrf_token": operator.token()},
        files={"logo": ("logo.png", bytes(5 << 20))},
        headers={"Accept": "text/html"},
    )

    assert (reply.status_code, reply.headers["Content-Type"][:9]) == (413, "text/html")
    assert "too large to send" in reply.text
