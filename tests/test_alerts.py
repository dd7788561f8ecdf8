"""One alert for each crossing, delivered by email and as Standard Webhooks."""

import email
import email.policy
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from aiosmtpd.controller import Controller
from standardwebhooks import Webhook, WebhookVerificationError

from engine.core.periods import DAY, month_of, previous_month, utcnow
from engine.invoicing import invoices
from portal.notifications import outbox
from tests.harness import TURNLEDGER, event, eventually, free_port, turn


def raised(site, tenant):
    site.roll_up()
    rows = site.sql(
        "SELECT kind FROM alerts WHERE tenant = %s ORDER BY raised_at, kind DESC", [tenant.key]
    )
    return [kind.partition(".")[2] for (kind,) in rows]


def test_low_and_empty_are_raised_once_for_each_crossing(site):
    tenant = site.tenant("10")

    def spend(*costs):
        for cost in costs:
            site.billing.debit([turn(tenant, cost)])
            found = raised(site, tenant)
        return found

    assert spend("8", "1") == []
    assert spend("0.10", "0.10", "0.10") == ["low_balance"]
    assert spend("5", "5", "0.70") == ["low_balance", "empty"]
    site.top_up(tenant, "10")
    assert spend("1") == ["low_balance", "empty"]
    assert spend("9") == ["low_balance", "empty"] * 2


def test_spending_through_a_budget_raises_one_alert_for_each_user(site):
    tenant = site.tenant(postpaid=True)
    site.api.post(
        f"/v1/tenants/{tenant.id}/budgets", {"amount": "1", "period": "month", "user": "*"}
    )
    for user in ("ann", "ann", "ann", "bob", "cy", "cy"):
        site.billing.debit([turn(tenant, "0.60", user=user)])
        found = raised(site, tenant)
    assert found == ["reached", "reached"]


@pytest.fixture
def receiver():
    """An endpoint that fails its first request."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(
                (self.rfile.read(int(self.headers["content-length"])), dict(self.headers))
            )
            self.send_response(500 if len(received) == 1 else 204)
            self.end_headers()

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/hook", received
        server.shutdown()


def test_two_workers_deliver_a_signed_alert_once_and_retry_it(new_site, receiver):
    site, (url, received) = new_site().serve(), receiver
    second = subprocess.Popen([TURNLEDGER, "worker"], env=site.environment)
    try:
        operator, tenant = (
            site.browser("operator"),
            site.tenant(postpaid=True, email="ap@example.com"),
        )
        secret = re.search(r"whsec_[^<]+", operator.submit("/staff/webhooks", url=url).text)[0]
        last = previous_month(month_of((utcnow() - DAY).date()))
        site.billing.debit([event(tenant, 250, occurred_at=utcnow() - 70 * DAY)])
        invoices.close(site.runtime.payments, tenant, last, utcnow())
        eventually(lambda: site.sql("SELECT count(*) FROM outbox WHERE status = 'sent'") == [(2,)])
    finally:
        second.terminate()

    assert second.wait(30) == 0
    first, retry = (Webhook(secret).verify(*delivery) for delivery in received)
    assert first == retry
    assert (retry["type"], retry["data"]["tenant"], retry["data"]["amount_due"]) == (
        "invoice.closed",
        tenant.id,
        "2.50",
    )
    assert received[0][1]["webhook-id"] == received[1][1]["webhook-id"]
    with pytest.raises(WebhookVerificationError):
        Webhook(secret).verify(received[1][0] + b" ", received[1][1])
    log = operator.get("/staff/webhooks").text
    assert ("HTTP 500" in log, "HTTP 204" in log, secret in log) == (True, True, False)
    assert "ap@example.com" in operator.get("/mailbox").text


def test_outside_a_sandbox_email_goes_by_smtp_and_is_then_forgotten(new_site):
    envelopes = []

    class Handler:
        async def handle_DATA(self, server, session, envelope):
            envelopes.append(envelope)
            return "250 OK"

    port = free_port()
    site = new_site(
        payments="stripe-test",
        smtp_url=f"smtp+plain://127.0.0.1:{port}",
        mail_from="Billing <b@example.com>",
    )
    with site.staff() as tx:
        outbox.queue(
            tx, "email", "ann@example.com", "Join Café\r\nBcc: eve@example.com", "A secret link"
        )
    outbox.deliver(site.runtime, "email")
    assert site.sql("SELECT status, attempts FROM outbox") == [("pending", 1)]

    server = Controller(Handler(), "127.0.0.1", port)
    server.start()
    site.sql("UPDATE outbox SET next_attempt_at = now()")
    outbox.deliver(site.runtime, "email")
    server.stop()

    [envelope] = envelopes
    message = email.message_from_bytes(envelope.content, policy=email.policy.default)
    assert (envelope.rcpt_tos, message["Bcc"]) == (["ann@example.com"], None)
    assert (message["Subject"], message.get_content().strip()) == (
        "Join Café Bcc: eve@example.com",
        "A secret link",
    )
    assert site.sql("SELECT status, body FROM outbox") == [("sent", "")]
