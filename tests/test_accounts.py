"""Signing in, teams, portal links, two-step sign-in and the audit log."""

import io
import re
import time

import pyotp
from PIL import Image

from tests.callers import PASSWORD, Api, Browser
from tests.harness import turn, unique


def mailed_link(site, address):
    [(body,)] = site.sql(
        "SELECT body FROM outbox WHERE address = %s ORDER BY id DESC LIMIT 1", [address]
    )
    return re.search(r"http\S+", site.runtime.vault.decrypt(body))[0]


def signed_in(browser):
    return "/login" not in browser.get("/").url


def test_sign_in_ignores_case_and_spaces_and_sets_safe_headers(site):
    tenant, browser = site.tenant(), Browser(site.url)
    email = f"{unique('Ann')}@Example.com"
    made = site.cli(
        "users",
        "create",
        "--email",
        email,
        "--role",
        "owner",
        "--tenant",
        tenant.id,
        "--password-stdin",
        stdin=PASSWORD + "\r\n",
    )
    assert made.returncode == 0

    reply = browser.submit(
        "/login?next=//evil.example", follow=False, email=f" {email.upper()} ", password=PASSWORD
    )

    assert reply.headers["location"] == "/"
    assert all(flag in reply.headers["set-cookie"] for flag in ("HttpOnly", "SameSite=Lax"))
    page = browser.get("/")
    assert page.url.endswith(f"/t/{tenant.id}/")
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert "unsafe" not in page.headers["content-security-policy"]
    assert site.sql("SELECT password_hash FROM users WHERE email = %s", [email.lower()])[0][
        0
    ].startswith("$argon2id$")
    assert browser.get("/login", headers={"Host": "evil.example"}).status_code == 400


def test_guessing_is_throttled_for_that_account_alone(site):
    email, browser = site.user("support"), Browser(site.url)

    assert [browser.sign_in(email, "wrong").status_code for _ in range(9)] == [401] * 8 + [429]

    assert browser.sign_in(email).headers["retry-after"]
    assert not signed_in(browser)
    assert signed_in(site.browser("support"))


def test_signing_out_ends_the_session_for_a_stolen_cookie_too(site):
    browser, thief = site.browser("support"), Browser(site.url)
    thief.cookies.update(browser.cookies)
    assert signed_in(thief)
    browser.submit("/logout")
    assert not signed_in(thief)


def test_an_invitation_works_once_and_removal_ends_the_persons_sessions(site):
    tenant, address = site.tenant(), f"{unique('new')}@example.com"
    owner, guest, team = site.browser("owner", tenant), Browser(site.url), f"/t/{tenant.id}/team"
    owner.submit(f"{team}/invitations", email=f" {address.title()} ", role="viewer")
    link = mailed_link(site, address)

    assert guest.submit(link, password="short").status_code == 422
    assert guest.submit(link, password=PASSWORD).url.endswith(f"/t/{tenant.id}/")
    assert Browser(site.url).submit(link, password=PASSWORD).status_code == 404

    ids = dict(site.sql("SELECT email, id FROM users"))
    assert owner.submit(f"{team}/members/{ids[owner.email]}", role="none").status_code == 409
    assert owner.submit(f"{team}/members/{ids[address]}", role="operator").status_code == 422
    owner.submit(f"{team}/members/{ids[address]}", role="none")
    assert not signed_in(guest)


def test_inviting_an_existing_account_never_signs_in_or_changes_its_password(site):
    first, second = site.tenant(), site.tenant()
    address, staff = site.user("viewer", first), site.user("support")
    owner, guest = site.browser("owner", second), Browser(site.url)
    invited = [
        owner.submit(f"/t/{second.id}/team/invitations", email=email, role="owner").status_code
        for email in (address, staff)
    ]

    guest.submit(mailed_link(site, address), password="taken over")

    assert not signed_in(guest)
    assert all(tenant.id in guest.sign_in(address).text for tenant in (first, second))
    assert invited == [200, 409], "an invitation that staff could never accept is refused"


def test_resetting_or_changing_a_password_ends_other_sessions(site):
    browser, stranger = site.browser("owner", site.tenant()), Browser(site.url)
    answers = [
        stranger.submit("/forgot", email=email).text for email in (browser.email, "no@example.com")
    ]
    assert all("If that address has an account" in answer for answer in answers)
    link = mailed_link(site, browser.email)

    stranger.submit(link, password="a new password")

    assert (signed_in(browser), stranger.submit(link, password="yet another").status_code) == (
        False,
        404,
    )
    for each in (browser, stranger):
        each.sign_in(browser.email, "a new password")
    assert (
        browser.submit("/account/password", current="wrong", password=PASSWORD).status_code == 422
    )
    browser.submit("/account/password", current="a new password", password=PASSWORD)
    assert (signed_in(browser), signed_in(stranger)) == (True, False)


def test_a_portal_link_signs_in_once_briefly_and_to_one_tenant(site):
    tenant, other, browser = site.tenant(), site.tenant(), Browser(site.url)
    url, stale = (
        site.api.post(f"/v1/tenants/{t.id}/portal-links", {"role": "viewer"}).json()["url"]
        for t in (tenant, other)
    )
    site.sql(
        "UPDATE one_time_links SET expires_at = expires_at - interval '5 minutes' WHERE tenant = %s",
        [other.key],
    )
    Browser(site.url).head(url)

    assert browser.get(url).url.endswith(f"/t/{tenant.id}/")

    assert [
        browser.get(path).status_code for path in (f"/t/{other.id}/", "/account", url, stale)
    ] == [404, 403, 404, 404]
    assert browser.submit(f"/t/{tenant.id}/topup", amount="5").status_code == 403


def test_a_customers_key_only_reads_and_is_theirs_to_revoke(site):
    tenant = site.tenant("1")
    owner, operators = site.browser("owner", tenant), site.new_key("ingest", tenant=tenant)
    page = owner.submit(f"/t/{tenant.id}/team/keys", name="Mine", scope="ingest").text
    api = Api(site.url, re.search(r'"secret">([^<]+)', page)[1])

    assert api.get(f"/v1/tenants/{tenant.id}/wallet").ok
    assert api.post("/v1/turns", turn(tenant)).status_code == 403
    revoked = [
        owner.submit(f"/t/{tenant.id}/team/keys/{key[:15]}/revoke").status_code
        for key in (api.key, operators)
    ]
    assert revoked == [200, 404]


def test_outside_a_sandbox_staff_need_a_code_and_each_code_works_once(new_site):
    site = new_site(
        payments="stripe-test", stripe_key="sk_test_x", stripe_webhook_secret="whsec_x"
    ).serve("--no-worker")
    browser = site.browser("support")
    page = browser.get("/staff/")
    assert (page.url, browser.get("/mailbox").status_code) == (f"{site.url}/account", 404)
    totp = pyotp.TOTP(re.search(r'"secret">(\w+)', page.text)[1])
    assert browser.submit("/account/two-step", code="000000x", current=PASSWORD).status_code == 422
    used = totp.now()
    assert browser.submit("/account/two-step", code=used, current="wrong").status_code == 422
    recovery = re.findall(
        r"(?:\w{4}-){4}\w{4}", browser.submit("/account/two-step", code=used, current=PASSWORD).text
    )
    assert (len(recovery), browser.get("/staff/").url) == (10, f"{site.url}/staff/")

    def passes(code):
        fresh = Browser(site.url)
        fresh.sign_in(browser.email)
        assert "/login/code" in fresh.get("/staff/").url
        return fresh.submit("/login/code", code=code).url == f"{site.url}/staff/"

    following = totp.at(int(time.time()) + 30)
    codes = [used, f"{following[:3]} {following[3:]}", following, recovery[0].upper(), recovery[0]]
    assert [passes(code) for code in codes] == [False, True, False, True, False]
    assert "9 recovery codes are left" in browser.get("/account").text
    renewed = browser.submit("/account/two-step/recovery-codes", current=PASSWORD).text
    assert [passes(recovery[1]), passes(re.search(r"(?:\w{4}-){4}\w{4}(?=\n)", renewed)[0])] == [
        False,
        True,
    ]


def test_the_audit_log_has_sign_ins_changes_and_staff_views(site):
    tenant = site.tenant()
    support, operator = site.browser("support"), site.browser("operator")
    support.get(f"/t/{tenant.id}/usage?user=ann")
    operator.submit(f"/staff/tenants/{tenant.id}/suspension", follow=False, suspended="yes")
    site.api.post(f"/v1/tenants/{tenant.id}/budgets", {"amount": "1", "period": "day"})

    logged = site.sql(
        "SELECT actor, action FROM audit_log WHERE tenant = %s ORDER BY id", [tenant.key]
    )

    assert logged == [
        (support.email, "tenant viewed"),
        (operator.email, "tenant suspended"),
        (f"key {site.key[:15]}", "budget set"),
    ]
    assert "Signed in" in operator.get("/staff/audit", params={"actor": support.email}).text


def test_one_search_box_finds_every_kind_of_id(site):
    tenant, event_id = site.tenant(name="Ünique Widgets 100%"), unique("chat:é")
    topup, email = site.top_up(tenant, "5"), site.user("viewer", tenant)
    receipt = site.api.post("/v1/turns", turn(tenant, event_id=event_id)).json()
    site.api.post("/v1/turns", turn(tenant, "99", refused := unique("refused")))
    refund = site.stripe_account.api.refunds.create(
        {"payment_intent": topup.payment_intent, "amount": 100}
    )
    support = site.browser("support")

    for query, found in [
        *(
            (text, f"/staff/tenants/{tenant.id}")
            for text in (tenant.id.upper(), "üNIQUE widgets 100%", f" {email.upper()}")
        ),
        (site.customer(tenant), f"/staff/tenants/{tenant.id}"),
        *((text, f"/usage/{receipt['usage_id']}") for text in (event_id, receipt["usage_id"])),
        (receipt["ledger_entry_id"], f"/ledger/{receipt['ledger_entry_id']}"),
        *(
            (text, f"/topups/{topup.id}")
            for text in (topup.id, topup.session, topup.payment_intent, topup.charge, refund.id)
        ),
        (refused, f"?event_id={refused}"),
        ("%%'", "Nothing matches"),
    ]:
        assert found in support.get("/staff/", params={"q": query}).text, query


def test_a_logo_is_redrawn_and_a_pale_colour_is_made_readable(new_site):
    site = new_site().serve("--no-worker")
    operator = site.browser("operator")
    Image.new("RGB", (900, 300), "red").save(photo := io.BytesIO(), "JPEG")

    def upload(content):
        form = {"csrf_token": operator.token(), "name": "Nimbus <AI>", "colour": "FF0"}
        return operator.post("/staff/branding", data=form, files={"logo": content}).status_code

    assert [upload(b"<svg onload='x'/>"), upload(photo.getvalue())] == [422, 200]
    assert Image.open(io.BytesIO(operator.get("/logo.png").content)).size == (360, 120)
    assert "Nimbus &lt;AI&gt;" in Browser(site.url).get("/login").text
    assert re.findall(r"#\w+", operator.get("/brand.css").text) == ["#707000", "#ffff00"]
