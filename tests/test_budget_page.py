"""The Limits page: each state of a budget in words, and the form for alerts."""

import pytest

from tests.harness import hold, turn
from tests.pages import opened, table, words


def with_budget(site, amount, **which):
    tenant = site.tenant("100")
    site.api.post(f"/v1/tenants/{tenant.id}/budgets", {"amount": amount, "period": "month"} | which)
    return tenant, site.browser("owner", tenant), f"/t/{tenant.id}/limits"


@pytest.mark.parametrize(
    ("spent", "held", "shown"),
    [
        ("0.75", None, ["Everyone together", "", "$0.75", "$0.00", "$9.25"]),
        ("9.5", None, ["Everyone together Nearly used up", "", "$9.50", "$0.00", "$0.50"]),
        (None, "10", ["Everyone together The rest is held", "", "$0.00", "$10.00", "$0.00"]),
        ("11", None, ["Everyone together Used up", "", "$11.00", "$0.00", "$0.00"]),
    ],
)
def test_a_budget_shows_what_is_spent_held_and_left(site, spent, held, shown):
    tenant, owner, page = with_budget(site, "10")
    site.billing.debit([turn(tenant, spent)] if spent else [])
    # A call that is refused for its size uses nothing up.
    site.billing.hold(hold(tenant, held or "12.50"))

    assert table(owner.get(page), "Budget for") == [shown]


def test_a_budget_for_each_end_user_shows_those_nearest_their_cap(site):
    tenant, owner, page = with_budget(site, "2", user="*")
    assert "No end user has spent or holds anything this month" in words(owner.get(page))
    site.billing.debit([turn(tenant, f"0.{n}", user=f"u{n}") for n in range(1, 9)])
    site.billing.debit([turn(tenant, "5")])
    site.billing.hold(hold(tenant, "1.5", user="u1"))

    rows = table(owner.get(page), "Budget for")

    assert [row[0] for row in rows] == ["u1", "u8", "u7", "u6", "u5"]
    assert rows[0][2:] == ["$0.10", "$1.50", "$0.40"]


def alerts_form(site, **options):
    tenant = site.tenant(email="ap@example.com", **options)
    owner, action = site.browser("owner", tenant), f"/t/{tenant.id}/alerts"
    saved = "SELECT email, low_balance FROM tenants WHERE tenant = %s"
    return (
        lambda: opened(owner, f"/t/{tenant.id}/limits", action),
        lambda form, **typed: owner.post(action, data=form | typed),
        lambda: site.sql(saved, [tenant.key])[0],
    )


def test_a_form_opened_earlier_keeps_what_another_has_saved_since(site):
    open_form, send, saved = alerts_form(site)
    earlier = open_form()
    send(open_form(), email="new@example.com")

    send(earlier, low_balance="7")

    assert saved() == ("new@example.com", 7 * 10**9)


def test_two_changes_to_one_field_are_put_to_the_second_person(site):
    open_form, send, saved = alerts_form(site)
    earlier = open_form()
    send(open_form(), email="new@example.com")

    reply = send(earlier, email="mine@example.com")

    assert "“Send invoices and alerts to” was changed to “new@example.com” after" in words(reply)
    assert saved()[0] == "new@example.com"
    assert 'name="was.email" value="new@example.com"' in reply.text
    assert 'value="mine@example.com"' in reply.text


def test_a_saved_amount_is_accepted_again_and_the_email_can_be_cleared(site):
    open_form, send, saved = alerts_form(site)
    send(open_form(), low_balance="1.1250")

    assert send(open_form(), email="").ok
    assert saved() == (None, 1_125_000_000)


def test_a_postpaid_tenant_keeps_an_address_for_its_invoices(site):
    open_form, send, saved = alerts_form(site, postpaid=True)

    assert "can be changed but not cleared" in words(send(open_form(), email=""))
    assert saved()[0] == "ap@example.com"
