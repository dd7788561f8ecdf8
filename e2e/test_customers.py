"""What customers come to do, in a real browser."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.callers import PASSWORD
from tests.furnished import furnish
from tests.harness import CARD, eventually, turn, unique, usd


def follow(page, name):
    page.get_by_role("link", name=name, exact=isinstance(name, str)).first.click()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def shows(page, text):
    expect(page.locator("main")).to_contain_text(text)


def pay(page, card=CARD):
    page.get_by_label("Card number").fill(card)
    press(page, "Pay")


def top_up(page, amount, save_card=False):
    follow(page, "Top-ups")
    page.get_by_label("Amount in USD").fill(amount)
    page.get_by_label("Save this card").set_checked(save_card)
    press(page, "Continue to payment")


@pytest.mark.parametrize("script", [True, False])
def test_a_customer_tops_up_and_follows_a_turn_both_ways(portal, visit, script):
    tenant = portal.tenant()
    page = visit("owner", tenant, java_script_enabled=script)
    follow(page, "Top up")
    follow(page, "$25.00")
    press(page, "Continue to payment")
    pay(page)
    shows(page, "$25.00 was added")

    receipt = portal.api.post("/v1/turns", turn(tenant, "0.005", "chat-1")).json()
    usage, entry = (
        f"/t/{tenant.id}/{path}"
        for path in (f"usage/{receipt['usage_id']}", f"ledger/{receipt['ledger_entry_id']}")
    )
    follow(page, "Overview")
    expect(page.get_by_title("Exactly $24.9931435").first).to_have_text("$24.99")
    follow(page, "Ledger")
    follow(page, "chat-1")
    expect(page).to_have_url(usage)
    shows(page, "$0.0068565")
    follow(page, receipt["ledger_entry_id"])
    expect(page).to_have_url(entry)
    follow(page, "chat-1")
    follow(page, "← Usage")
    follow(page, receipt["ledger_entry_id"])
    expect(page).to_have_url(entry)

    other = portal.tenant("1")
    theirs = portal.api.post("/v1/turns", turn(other)).json()
    for path in (
        f"/t/{other.id}/",
        f"/t/{tenant.id}/usage/{theirs['usage_id']}",
        f"/t/{tenant.id}/ledger/{theirs['ledger_entry_id']}",
    ):
        assert page.goto(path).status == 404


def test_an_unclear_amount_a_declined_card_and_a_refund(portal, visit):
    tenant = portal.tenant()
    page = visit("owner", tenant)
    top_up(page, "1.000")
    expect(page.get_by_role("alert")).to_contain_text("as 1000 or as 1?")
    top_up(page, "20,50")
    pay(page, "4000 0000 0000 0002")
    expect(page.get_by_role("alert")).to_contain_text("declined")
    follow(page, "Go back")
    shows(page, "Your card was declined")
    assert portal.balance(tenant) == 0
    follow(page, "Continue to payment")
    pay(page)
    shows(page, "$20.50 was added")

    [topup] = portal.api.all(f"/v1/tenants/{tenant.id}/topups")
    portal.stripe_account.api.refunds.create(
        {"payment_intent": topup["payment_intent"], "amount": 550}
    )

    follow(page, "Ledger")
    shows(page, "−$5.50")
    follow(page, "Refund of a payment")
    expect(page).to_have_url(f"/t/{tenant.id}/topups/{topup['id']}")
    follow(page, "Receipt")
    shows(page, "Refunded: $5.50")


def test_a_slow_payment_shows_its_outcome_without_a_reload(portal, visit):
    tenant = portal.tenant()
    page = visit("owner", tenant)
    top_up(page, "$1,000.50")
    pay(page, "000123456789")
    shows(page, "under way")
    [topup] = portal.api.all(f"/v1/tenants/{tenant.id}/topups")
    portal.control(f"payment_intents/{topup['payment_intent']}/succeed")
    expect(page.locator("main")).to_contain_text("$1,000.50 was added", timeout=15_000)


def test_auto_top_up_refills_the_wallet(portal, visit):
    tenant = portal.tenant()
    page = visit("owner", tenant)
    top_up(page, "10", save_card=True)
    pay(page)
    follow(page, "Top-ups")
    for label, value in [("When below", "5"), ("Add", "20"), ("Monthly cap", "100")]:
        page.get_by_label(label, exact=True).fill(value)
    press(page, "Turn on")
    shows(page, "Visa ending 4242 is charged in steps of $20.00")

    portal.api.post("/v1/turns", turn(tenant, "5"))

    eventually(lambda: portal.balance(tenant) == usd("23.1435"))
    page.reload()
    expect(page.get_by_role("table")).to_contain_text("Auto top-up")
    press(page, "Turn off")
    shows(page, "Auto top-up is off")


def test_where_the_money_went_from_the_chart_to_an_export_and_a_statement(portal, visit):
    tenant = portal.tenant("100")
    portal.billing.debit(
        [turn(tenant, "1", user="ann"), turn(tenant, "2", user="bob", model="model")]
    )
    page = visit("viewer", tenant)
    expect(page.locator("dl div", has_text="Days left")).to_contain_text("9")
    today = page.locator(".chart a").last
    today.hover()
    expect(today.locator(".tip")).to_be_visible()
    expect(today).to_contain_text("$9.60")
    today.click()
    shows(page, "2 events")

    page.get_by_label("Model or meter").select_option("penny")
    page.get_by_label("End user", exact=True).fill("ann ")
    press(page, "Apply")
    expect(page).to_have_url(re.compile("model=penny.*user=ann"))
    expect(page.locator("#total")).to_have_text("$1.37")
    with page.expect_download() as download:
        follow(page, "Export CSV")
    assert len(Path(download.value.path()).read_text().splitlines()) == 2

    follow(page, "Overview")
    follow(page, "bob")
    expect(page.locator("#total")).to_have_text("$8.23")
    follow(page, "Statements")
    page.get_by_role("table").get_by_role("link").first.click()
    shows(page, "$90.4009")
    with page.expect_download() as download:
        follow(page, "Download PDF")
    assert Path(download.value.path()).read_bytes().startswith(b"%PDF")


def test_an_adjustment_line_leads_to_its_late_event_and_back(portal, visit):
    tenant, values = furnish(portal)
    page = visit("viewer", tenant)
    follow(page, "Invoices")
    page.get_by_role("table").get_by_role("link").first.click()
    page.get_by_role("row").filter(has_text="Adjustment").get_by_role("link").click()
    shows(page, "1 event")
    page.get_by_role("row").filter(has_text="straggler").get_by_role("link").first.click()
    shows(page, "100 days later, after its month had closed")
    page.locator("dd", has_text="as an adjustment").get_by_role("link").click()
    expect(page).to_have_url(f"/t/{tenant.id}/invoices/{values['invoice_id']}")


def test_an_owner_invites_a_viewer_who_then_resets_a_password(portal, visit):
    tenant, address = portal.tenant(), f"{unique('colleague')}@example.com"
    owner, guest = visit("owner", tenant), visit()

    def open_mail():
        guest.goto("/mailbox")
        guest.locator("article", has_text=address).first.get_by_role("link").click()

    follow(owner, "Team")
    owner.get_by_label("Invite by email").fill(address)
    press(owner, "Send invitation")
    owner.get_by_label("Name of the new key").fill("Spreadsheet")
    press(owner, "Create key")
    shows(owner, "Copy the new key now")
    follow(owner, "Limits")
    owner.get_by_label("Cap in USD").fill("40")
    press(owner, "Set budget")
    shows(owner, "$40.00 a month")

    open_mail()
    guest.get_by_label("Choose a password").fill(PASSWORD)
    press(guest, "Accept invitation")
    follow(guest, "Top-ups")
    shows(guest, "Only an owner can top up")
    press(guest, "Sign out")
    follow(guest, "Forgot your password?")
    guest.get_by_label("Email").fill(address)
    press(guest, "Email me a link")
    shows(guest, "on its way")
    open_mail()
    guest.get_by_label("New password").fill("another password")
    press(guest, "Change password")
    shows(guest, "Your password is changed")

    guest.goto(
        portal.api.post(f"/v1/tenants/{tenant.id}/portal-links", {"role": "owner"}).json()["url"]
    )
    expect(guest.get_by_role("link", name="Top up", exact=True)).to_be_visible()
