"""`turnledger doctor` names each thing that would fail for the first customer."""

from datetime import timedelta

import pytest

from engine.core.periods import utcnow
from engine.errors import Misconfigured
from engine.payments import rehearsal
from engine.payments.stripe_events import EVENT_TYPES
from portal import doctor
from tests.harness import free_port


def fixes(site, **variables):
    """What the command says to fix, by check."""
    before = dict(site.environment)
    site.environment |= {f"TURNLEDGER_{name.upper()}": value for name, value in variables.items()}
    ran = site.cli("doctor")
    site.environment = before
    found = dict(line[5:].split(": ", 1) for line in ran.stdout.splitlines() if line[:3] == "FIX")
    assert ran.returncode == bool(found)
    return found


def test_a_sound_deployment_has_nothing_to_fix_and_nothing_payable_is_left(new_site, own_cluster):
    site = new_site(own_cluster.url("owner")).serve("--no-worker")
    assert fixes(site, public_url=site.url) == {}
    assert [s.status for s in site.stripe_account.api.checkout.sessions.list().data] == ["expired"]


def test_each_fault_is_named_with_its_fix(shop, monkeypatch):
    denied = ["GET /v1/disputes", "/detach", "POST /v1/checkout/sessions"]
    shop.control("controls", failures=[{"call": c, "status": 403, "times": 9} for c in denied])
    for module in (doctor, rehearsal):
        monkeypatch.setattr(module, "utcnow", lambda: utcnow() + timedelta(minutes=10))
    nobody = f"127.0.0.1:{free_port()}"

    found = fixes(
        shop,
        public_url=f"http://{nobody}",
        smtp_url=f"smtp+plain://ann:secret@{nobody}",
        mail_from="a@example.com",
        promotion_codes="TRIAL5 TYPO",
    )

    for check, said in {
        "Durability": "turn on fsync",
        "Database clock": "seconds ahead of the database",
        "Key's permissions": "write Checkout Sessions, write PaymentMethods, read Disputes",
        "Checkout": "lacks a permission",
        "Promotion codes": "make TYPO an active promotion code",
        "Clock against Stripe": "seconds ahead of Stripe",
        "Public URL": "start `serve`",
        "Mail": "ConnectionRefusedError",
    }.items():
        assert said in found.pop(check)
    assert found == {}


def test_a_server_that_holds_another_webhook_secret_is_noticed(shop):
    found = fixes(shop, public_url=shop.url, stripe_webhook_secret="whsec_newer")
    assert "with this TURNLEDGER_STRIPE_WEBHOOK_SECRET" in found["Public URL"]


def test_with_the_other_modes_key_stripe_is_not_called(new_site, monkeypatch):
    monkeypatch.setattr("stripe.RequestsClient.request", lambda *_: pytest.fail("called Stripe"))
    site = new_site(payments="stripe-live", stripe_key="sk_test_x", stripe_webhook_secret="whsec_x")

    found = fixes(site)

    assert "must be a live key" in found["Stripe key"]
    assert ("https://" in found["Public URL"], "TURNLEDGER_SMTP_URL" in found["Mail"]) == (
        True,
        True,
    )


def test_the_webhook_endpoint_must_exist_and_get_every_event(shop):
    account, url = shop.stripe_account, f"{shop.url}/webhooks/stripe"
    with pytest.raises(Misconfigured, match="add a webhook endpoint"):
        rehearsal.check_endpoint(account, url)
    account.api.webhook_endpoints.create({"url": url, "enabled_events": list(EVENT_TYPES[:-2])})
    with pytest.raises(Misconfigured, match=r"endpoint: credit_note.created, credit_note.voided$"):
        rehearsal.check_endpoint(account, url)
    account.api.webhook_endpoints.create({"url": url, "enabled_events": list(EVENT_TYPES[-2:])})
    assert rehearsal.check_endpoint(account, url)
