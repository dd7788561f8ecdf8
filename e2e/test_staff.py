"""What support, operators and finance come to do, in a real browser."""

from pathlib import Path

import pyotp
from playwright.sync_api import expect

from e2e.test_customers import follow, press, shows
from tests.callers import PASSWORD, Api
from tests.harness import event, hold, turn, unique


def fill(page, values):
    for label, value in values.items():
        page.get_by_label(label, exact=True).locator("visible=true").first.fill(value)


def test_support_finds_why_a_customer_was_charged_or_refused_and_cannot_top_up(portal, visit):
    tenant, billed, refused = portal.tenant("1"), unique("billed"), unique("refused")
    portal.billing.hold(hold(tenant, event_id=refused))
    portal.billing.debit([turn(tenant, "0.20", billed), turn(tenant, "5", refused)])
    page = visit("support")

    def find(text):
        page.goto("/staff/")
        page.get_by_role("searchbox").fill(text)
        press(page, "Search")
        follow(page, text)

    find(billed)
    shows(page, "Provider cost")
    find(refused)
    shows(page, "6.8565 USD is needed and 0.72574 USD is available")
    expect(page.get_by_role("group", name="Unpaid turns")).to_contain_text(refused)
    follow(page, "Top-ups")
    shows(page, "Only an owner can top up")
    expect(page.locator("main form")).to_have_count(0)
    token = page.locator("[name=csrf_token]").first.input_value()
    assert page.request.post(page.url, form={"csrf_token": token, "amount": "5"}).status == 403


def test_an_operator_sets_up_a_tenant_and_reads_the_finances(portal, visit):
    page, name = visit("operator"), unique("initech")
    follow(page, "New tenant")
    fill(page, {"Id": name, "Name": "Initech", "Time zone": "america/new york"})
    page.get_by_label("Billing").select_option("postpaid")
    press(page, "Create tenant")
    shows(page, "postpaid · America/New_York · no email")
    press(page, "Suspend")
    press(page, "Yes, suspend")
    shows(page, "New holds are refused")
    follow(page, "Home")
    shows(page, "no email address for invoices")

    follow(page, "Prices")
    page.get_by_text("Add a price", exact=True).click()
    fill(page, {"Provider": "own", "Model": name, "Input": "$2,50", "Output": "10"})
    press(page, "Add price")
    page.get_by_text("Add a meter, or").click()
    fill(page, {"Meter": name, "Unit price": "0.25"})
    press(page, "Add meter")
    follow(page, "API keys")
    fill(page, {"Name": "App", "Only for the tenant": name})
    page.get_by_label("ingest").check()
    press(page, "Create key")
    api, tenant = (
        Api(portal.url, page.locator(".secret").inner_text()),
        type("Tenant", (), {"id": name}),
    )
    assert (
        api.post("/v1/turns", turn(tenant, "100", provider="own", model=name)).json()["charge"]
        == "342.825"
    )
    assert api.post("/v1/events", event(tenant, 4, event_type=name)).json()["charge"] == "1.00"
    page.get_by_role("row").filter(has_text=name).get_by_role("button", name="Revoke").click()
    press(page, "Yes, revoke")
    shows(page, "is revoked")

    follow(page, "Finance")
    expect(page.locator("#by-tenant tr", has_text=name)).to_contain_text("$92.83")
    with page.expect_download() as download:
        page.locator("#by-tenant").get_by_role("link", name="Export").click()
    assert f"{name},2,0,343.825,250.00,92.825" in Path(download.value.path()).read_text()

    follow(page, "People")
    fill(page, {"Invite by email": f"{name}@example.com"})
    press(page, "Send invitation")
    shows(page, "Invited")
    follow(page, "Branding")
    fill(page, {"Name": "Nimbus", "Colour": "#0b7a5c"})
    press(page, "Save")
    expect(page).to_have_title("Branding · Nimbus")
    follow(page, "Audit log")
    for action in (
        "Tenant created",
        "Tenant suspended",
        "Price added",
        "Key revoked",
        "Branding changed",
    ):
        shows(page, action)


def test_staff_turn_on_two_step_sign_in_and_use_a_recovery_code(portal, visit):
    page = visit("support")
    follow(page, "Account")
    email = page.locator("h1 + p").inner_text()
    fill(page, {"Code from the app": pyotp.TOTP(page.locator(".secret").inner_text()).now()})
    fill(page, {"Your password": PASSWORD})
    press(page, "Turn on")
    recovery = page.locator("pre.secret").inner_text().split()
    press(page, "Sign out")

    fill(page, {"Email": email, "Password": PASSWORD})
    press(page, "Sign in")
    fill(page, {"Code": recovery[3]})
    press(page, "Continue")

    expect(page).to_have_url("/staff/")
