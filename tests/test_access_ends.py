"""Access lasts no longer than its grant, and the pages about it say what is so."""

import re

import pytest

from tests.callers import PASSWORD, Api, Browser
from tests.harness import unique
from tests.test_accounts import mailed_link, signed_in


def address():
    return f"{unique('guest')}@example.com"


def user_id(site, email):
    return site.sql("SELECT id FROM users WHERE email = %s", [email])[0][0]


@pytest.fixture
def team(site):
    """The team page's path, and an owner's browser."""
    tenant = site.tenant()
    owner = site.browser("owner", tenant)
    owner.tenant = tenant
    return f"/t/{tenant.id}/team", owner


def test_a_portal_link_hands_out_no_lasting_access(site, team):
    path, owner = team
    viewer, guest = site.user("viewer", owner.tenant), Browser(site.url)
    link = site.api.post(f"/v1/tenants/{owner.tenant.id}/portal-links", {"role": "owner"})
    guest.get(link.json()["url"])

    attempts = [
        guest.submit(f"{path}/invitations", email=address(), role="owner"),
        guest.submit(f"{path}/keys", name="Mine"),
        guest.submit(f"{path}/members/{user_id(site, viewer)}", role="owner"),
    ]

    assert [reply.status_code for reply in attempts] == [403] * 3
    page = guest.get(path).text
    assert ("cannot invite people" in page, "Send invitation" in page) == (True, False)


@pytest.mark.parametrize("role", ["none", "viewer"])
def test_an_owner_who_is_removed_or_demoted_leaves_no_way_back(site, team, role):
    path, owner = team
    leaving, second = site.browser("owner", owner.tenant), address()
    leaving.submit(f"{path}/invitations", email=second, role="owner")
    key = re.search(r'"secret">([^<]+)', leaving.submit(f"{path}/keys", name="Kept").text)[1]
    assert f"Invited by {leaving.email}" in owner.get(path).text

    page = owner.submit(f"{path}/members/{user_id(site, leaving.email)}", role=role).text

    assert Browser(site.url).submit(mailed_link(site, second), password=PASSWORD).status_code == 404
    for words in ("they sent are cancelled", "still work: Kept", "No longer an owner"):
        assert words in page
    owner.submit(f"{path}/keys/{key[:15]}/revoke")
    assert Api(site.url, key).get(f"/v1/tenants/{owner.tenant.id}").status_code == 401


def test_a_removed_operators_invitations_to_any_team_are_cancelled(site, team):
    (path, _), staying, leaving = team, site.browser("operator"), site.browser("operator")
    guests = address(), address()
    leaving.submit(f"{path}/invitations", email=guests[0], role="owner")
    leaving.submit("/staff/people/invitations", email=guests[1], role="operator")

    staying.submit(f"/staff/people/{user_id(site, leaving.email)}", role="none")

    assert [Browser(site.url).get(mailed_link(site, g)).status_code for g in guests] == [404, 404]


def test_each_state_of_an_invitation_has_its_words(site, team):
    (path, owner), guest = team, Browser(site.url)
    joined, lapsed, withdrawn = emails = address(), address(), address()
    for email in emails:
        owner.submit(f"{path}/invitations", email=email, role="viewer")
    assert "The link works until" in owner.get(path).text
    guest.submit(mailed_link(site, joined), password=PASSWORD)
    site.sql("UPDATE one_time_links SET expires_at = now() WHERE email = %s", [lapsed])

    assert "is withdrawn" in owner.submit(f"{path}/invitations/withdraw", email=withdrawn).text
    assert "has already joined" in owner.submit(f"{path}/invitations/withdraw", email=joined).text
    assert "The link expired on" in owner.get(path).text
    for email, words in zip(emails, ["been accepted", "has expired", "was cancelled"], strict=True):
        assert words in guest.get(mailed_link(site, email)).text


def test_accepting_while_signed_in_as_another_says_who_joined(site, team):
    (path, owner), known = team, site.user("viewer", site.tenant())
    owner.submit(f"{path}/invitations", email=known, role="viewer")

    page = owner.submit(mailed_link(site, known)).text

    assert f"{known} has joined {owner.tenant.name}" in page
    assert f"still signed in as {owner.email}" in page


def test_a_reset_after_nine_wrong_passwords_signs_in_and_a_used_link_offers_another(site):
    email, browser = site.user("owner", site.tenant()), Browser(site.url)
    assert [browser.sign_in(email, "wrong").status_code for _ in range(9)][-1] == 429
    browser.submit("/forgot", email=email)

    browser.submit(mailed_link(site, email), password="a new password")

    assert signed_in(browser)
    assert Browser(site.url).sign_in(email, "a new password").ok
    assert "Get a new link" in browser.get(mailed_link(site, email)).text
