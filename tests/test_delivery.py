"""Email and Standard Webhooks, against real servers that misbehave."""

import email
import email.policy
import re
import subprocess
import threading
from contextlib import suppress
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult
from standardwebhooks import Webhook, WebhookVerificationError

from engine.core.periods import DAY, month_of, previous_month, utcnow
from engine.errors import Misconfigured
from engine.invoicing import closing
from portal import settings
from portal.notifications import delivery, endpoints, outbox, webhooks
from portal.notifications.models import Message
from portal.worker.jobs import jobs
from tests.harness import TURNLEDGER, event, eventually, free_port

TRICKLE = "trickle"


@pytest.fixture
def receiver():
    """Starts an endpoint that gives these answers in turn, and then the last one for ever."""
    servers, done = [], threading.Event()

    def start(*answers, headers=(), tls=None):
        received = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                received.append((body, dict(self.headers)))
                answer = answers[min(len(received), len(answers)) - 1]
                if answer == TRICKLE:
                    with suppress(OSError):
                        self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
                        while not done.wait(0.05):
                            self.wfile.write(b"z")
                    return
                self.send_response(answer)
                for header in headers:
                    self.send_header(*header)
                self.end_headers()

            def log_message(self, *args):
                pass

        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        return f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}/hook", received

    yield start
    done.set()
    for server in servers:
        server.shutdown()
        server.server_close()


def endpoint_with(site, url, messages=1):
    with site.staff() as tx:
        endpoint = endpoints.add(tx, site.runtime.vault, url)
        for n in range(messages):
            outbox.queue(tx, "webhook", endpoint.id, "wallet.empty", f'{{"n": {n}}}')
    return endpoint.id


def statuses(site, address):
    rows = site.sql("SELECT status FROM outbox WHERE address = %s ORDER BY id", [address])
    return [status for (status,) in rows]


def test_two_workers_deliver_a_signed_alert_once_and_retry_it(new_site, receiver):
    site, (url, received) = new_site().serve(), receiver(500, 204)
    second = subprocess.Popen([TURNLEDGER, "worker"], env=site.environment)
    try:
        operator, tenant = (
            site.browser("operator"),
            site.tenant(postpaid=True, email="ap@example.com"),
        )
        secret = re.search(r"whsec_[^<]+", operator.submit("/staff/webhooks", url=url).text)[0]
        last = previous_month(month_of((utcnow() - DAY).date()))
        site.billing.debit([event(tenant, 250, occurred_at=utcnow() - 70 * DAY)])
        closing.close(site.runtime.payments, tenant, last, utcnow())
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


def test_an_endpoint_that_trickles_its_reply_holds_up_no_other(new_site, receiver, monkeypatch):
    site, (slow_url, begun) = new_site(), receiver(TRICKLE)
    monkeypatch.setattr(webhooks, "DEADLINE_SECONDS", 600)
    slow, quick = endpoint_with(site, slow_url), endpoint_with(site, receiver(204)[0], 3)

    next(job for job in jobs(site.runtime) if job.name == "webhooks").run(None)

    eventually(lambda: begun and statuses(site, quick) == ["sent"] * 3)
    assert statuses(site, slow) == ["pending"]
    monkeypatch.setattr(webhooks, "DEADLINE_SECONDS", 0.5)
    delivery.deliver(site.runtime, another := endpoint_with(site, slow_url))
    assert site.sql("SELECT problem FROM outbox WHERE address = %s", [another]) == [
        ("no answer within 0.5 seconds",)
    ]


def test_each_state_of_a_delivery_has_its_words(new_site, receiver):
    site = new_site().serve("--no-worker")
    operator, (gone_url, at_gone) = site.browser("operator"), receiver(410, 204)
    busy_url, at_busy = receiver(429, headers=[("Retry-After", "3600")])
    gone, busy = endpoint_with(site, gone_url, 2), endpoint_with(site, busy_url, 2)
    for endpoint in (gone, busy, busy):
        delivery.deliver(site.runtime, endpoint)

    assert (statuses(site, gone), len(at_gone), len(at_busy)) == (["failed", "cancelled"], 1, 1)
    [(next_try,)] = site.sql("SELECT max(next_attempt_at) FROM outbox WHERE address = %s", [busy])
    assert next_try > utcnow() + timedelta(minutes=55)
    page = operator.get("/staff/webhooks").text
    for words in ("410 Gone", "asked for a pause", "Failed", "Retrying", "Pending", "Next try"):
        assert words in page

    page = operator.submit(f"/staff/webhooks/{busy}/remove").text
    assert (statuses(site, busy), ">Sent<" in page) == (["cancelled"] * 2, False)
    assert "Cancelled: the endpoint was removed" in page
    operator.submit(f"/staff/webhooks/{gone}/test")
    operator.submit("/staff/webhooks/deliveries/1/resend")
    delivery.deliver(site.runtime, gone)
    assert statuses(site, gone) == ["sent", "cancelled", "sent"]
    assert at_gone[0][1]["webhook-id"] == at_gone[2][1]["webhook-id"]
    assert b"webhook.test" in at_gone[1][0]
    assert ">Sent<" in operator.get("/staff/webhooks").text


def test_tenants_take_turns_and_a_backlog_is_not_read_to_find_the_next(new_site):
    site, served, after = new_site(), [], delivery.BEFORE_ALL
    with site.staff() as tx:
        drafts = (
            outbox.Draft(f"m{n}", 1, "email", "a@example.com", "Busy", "") for n in range(2000)
        )
        outbox.queue_all(tx, drafts)
        outbox.queue(tx, "email", "quiet@example.com", "Quiet", "", tenant_key=2)
        outbox.queue(tx, "email", "staff@example.com", "Staff", "")
    fetched = (
        "SELECT idx_tup_fetch + seq_tup_read FROM pg_stat_xact_all_tables WHERE relname = 'outbox'"
    )

    with site.staff() as tx:
        before = tx.plain.value(fetched)
        for _ in range(4):
            served.append(message := outbox.next_due(tx, Message.channel == "email", after))
            after = message.tenant_key or delivery.BEFORE_ALL
        read = tx.plain.value(fetched) - before

    assert [message.subject for message in served] == ["Busy", "Quiet", "Staff", "Busy"]
    assert 4 <= read < 20


def test_one_tenants_failing_emails_do_not_keep_back_anothers(new_site, monkeypatch):
    def send(runtime, message):
        if message.subject == "Busy":
            raise outbox.Undelivered("452 mailbox full")
        return "accepted"

    site = new_site()
    monkeypatch.setattr(delivery, "_email", send)
    with site.staff() as tx:
        for _ in range(50):
            outbox.queue(tx, "email", "full@example.com", "Busy", "", tenant_key=1)
    with site.staff() as tx:
        outbox.queue(tx, "email", "quiet@example.com", "Quiet", "", tenant_key=2)
    job = next(job for job in jobs(site.runtime) if job.name == "email")

    job.run(None)
    job.run(None)

    assert statuses(site, "quiet@example.com") == ["sent"]


def test_a_webhook_goes_over_https_only_to_a_certificate_that_is_trusted(
    new_site, receiver, certificate, monkeypatch
):
    site, (url, received) = new_site(), receiver(204, tls=certificate.server)
    webhooks._trust.cache_clear()
    delivery.deliver(site.runtime, untrusted := endpoint_with(site, url))
    monkeypatch.setenv("SSL_CERT_FILE", certificate.file)
    webhooks._trust.cache_clear()
    delivery.deliver(site.runtime, trusted := endpoint_with(site, url))
    webhooks._trust.cache_clear()

    assert statuses(site, untrusted) + statuses(site, trusted) == ["pending", "sent"]
    assert len(received) == 1


class Mailbox:
    """A mail server's handler that knows no `nobody`, and fails at the very end of a session."""

    def __init__(self):
        self.envelopes = []

    async def handle_RCPT(self, server, session, envelope, address, options):
        envelope.rcpt_tos.append(address)
        return "550 no such user" if address.startswith("nobody") else "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.envelopes.append(envelope)
        return "250 OK"

    async def handle_QUIT(self, server, session, envelope):
        return "451 not now"


@pytest.mark.filterwarnings("ignore:Session.login_data", "ignore:Requiring AUTH")
@pytest.mark.parametrize("scheme", ["smtp", "smtps", "smtp+plain"])
def test_email_goes_once_by_smtp_and_is_then_forgotten(new_site, certificate, monkeypatch, scheme):
    mailbox, port = Mailbox(), free_port()
    url = f"{scheme}://billing:p%2Fss@127.0.0.1:{port}"
    site = new_site(payments="stripe-test", smtp_url=url, mail_from="Billing <b@example.com>")
    with site.staff() as tx:
        for address in ("nobody@example.com", "ann@example.com"):
            outbox.queue(tx, "email", address, "Join Café\r\nBcc: eve@example.com", "A secret lïnk")
    delivery.deliver(site.runtime, "email")
    assert site.sql("SELECT status, sum(attempts) FROM outbox GROUP BY 1") == [("pending", 1)]

    server = Controller(
        mailbox,
        "127.0.0.1",
        port,
        ready_timeout=60,
        ssl_context=certificate.server if scheme == "smtps" else None,
        tls_context=certificate.server if scheme == "smtp" else None,
        auth_required=True,
        auth_require_tls=scheme == "smtp",
        authenticator=lambda *given: AuthResult(success=given[-1].password == b"p/ss"),
    )
    monkeypatch.setenv("SSL_CERT_FILE", certificate.file)
    server.start()
    for _ in range(2):
        site.sql("UPDATE outbox SET next_attempt_at = now()")
        delivery.deliver(site.runtime, "email")
    server.stop()

    [envelope] = mailbox.envelopes
    message = email.message_from_bytes(envelope.content, policy=email.policy.default)
    assert (envelope.rcpt_tos, message["Bcc"]) == (["ann@example.com"], None)
    assert envelope.content.isascii()
    assert (message["Subject"], message.get_content().strip()) == (
        "Join Café Bcc: eve@example.com",
        "A secret lïnk",
    )
    assert site.sql("SELECT status, body FROM outbox ORDER BY id") == [("failed", ""), ("sent", "")]


@pytest.mark.parametrize("password", ["se/cret", "12/cret", "se#cret", "se?cret", "se[cret"])
def test_an_smtp_password_that_breaks_its_url_is_refused_at_start_and_never_quoted(password):
    given = {"TURNLEDGER_SMTP_URL": f"smtp://me:{password}@mail", "TURNLEDGER_MAIL_FROM": "a@b"}
    with pytest.raises(Misconfigured, match="write / as %2F") as refusal:
        settings.load(given)
    assert "cret" not in str(refusal.value)
