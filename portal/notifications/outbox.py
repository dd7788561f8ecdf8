"""Email and the operator's webhooks: queued in the transaction that causes them, then retried."""

import base64
import hashlib
import secrets
import smtplib
import ssl
from collections.abc import Callable
from datetime import datetime
from email.message import EmailMessage
from email.utils import formatdate
from typing import Any
from urllib.parse import unquote, urlsplit

import requests
from standardwebhooks import Webhook

from engine.core.database import Tx
from engine.core.models.tenants import Tenant
from engine.core.periods import utcnow
from engine.core.plain_sql import Model, as_json
from engine.errors import Invalid
from engine.tenants import alerts, tenants
from portal.runtime import Runtime

RETRY_SECONDS = (5, 60, 300, 1800, 7200, 18_000, 36_000, 86_400)
_TIMEOUT_SECONDS = 10
_PER_RUN = 200


class Message(Model):
    table = "outbox"
    id: int
    message_id: str
    channel: str
    address: str
    subject: str
    body: str
    status: str
    attempts: int
    log: list[dict[str, str]]
    created_at: datetime


class Endpoint(Model):
    table = "webhook_endpoints"
    id: str
    url: str
    secret: str


class Undelivered(Exception):
    pass


def queue(
    tx: Tx, channel: str, address: str, subject: str, body: str, message_id: str | None = None
) -> None:
    tx.plain.run(
        "INSERT INTO outbox (message_id, channel, address, subject, body) VALUES (%s, %s, %s, %s, %s)",
        [
            message_id or f"msg_{secrets.token_hex(12)}",
            channel,
            address,
            " ".join(subject.split()),
            body,
        ],
    )


def add_endpoint(tx: Tx, url: str) -> Endpoint:
    url = url.strip()
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or len(url) > 2000 or not url.isprintable() or " " in url:
        raise Invalid("the address must be a URL such as https://app.example.com/hooks", "url")
    secret = "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
    endpoint = Endpoint(f"ep_{secrets.token_hex(8)}", url, secret)
    tx.plain.run(
        "INSERT INTO webhook_endpoints (id, url, secret) VALUES (%s, %s, %s)",
        [endpoint.id, url, secret],
    )
    return endpoint


def queue_alerts(runtime: Runtime) -> None:
    """Turn each new alert into its emails and webhooks."""
    with runtime.payments.transaction() as tx:
        endpoints = tx.plain.column("SELECT id FROM webhook_endpoints")
        for alert in tx.plain.select(
            alerts.Alert, "WHERE NOT queued ORDER BY raised_at LIMIT 1000"
        ):
            key = [alert.tenant, alert.kind, alert.crossing]
            if not tx.plain.run(
                """UPDATE alerts SET queued = true
                   WHERE tenant = %s AND kind = %s AND crossing = %s AND NOT queued""",
                key,
            ):
                continue
            tenant = tenants.by_key(tx, alert.tenant) if alert.tenant != alerts.NO_TENANT else None
            data = alert.data | {"tenant": tenant and tenant.id, "message": alert.message}
            payload = as_json({"type": alert.kind, "timestamp": alert.raised_at, "data": data})
            message_id = f"msg_{hashlib.sha256(as_json(key).encode()).hexdigest()[:24]}"
            for endpoint in endpoints:
                queue(tx, "webhook", endpoint, alert.kind, payload, message_id)

            # Drift is the operator's business, not the customer's.
            audience = None if alert.kind == alerts.DRIFT_FOUND else tenant
            page = f"/t/{audience.id}/" if audience else "/staff/reconciliation"
            subject = alerts.KINDS[alert.kind].subject + (f": {tenant.name}" if tenant else "")
            for address in _recipients(tx, audience):
                queue(
                    tx,
                    "email",
                    address,
                    subject,
                    f"{alert.message}\n\n{runtime.settings.base_url}{page}\n",
                )


def _recipients(tx: Tx, tenant: Tenant | None) -> list[str]:
    if tenant is None:
        return tx.plain.column("SELECT email FROM users WHERE staff_role = 'operator'")
    if tenant.email:
        return [tenant.email]
    return tx.plain.column(
        """SELECT email FROM users JOIN memberships ON user_id = id
           WHERE tenant = %s AND role = 'owner'""",
        [tenant.key],
    )


def deliver(runtime: Runtime, channel: str) -> None:
    send: Callable[[Runtime, Message], str] = _send_email if channel == "email" else _post_webhook
    with runtime.payments.transaction(read_only=True) as tx:
        due = tx.plain.select(
            Message,
            """WHERE status = 'pending' AND channel = %s AND next_attempt_at <= now()
               ORDER BY next_attempt_at, id LIMIT %s""",
            [channel, _PER_RUN],
        )
    failing: dict[str, str] = {}
    for message in due:
        wait = RETRY_SECONDS[min(message.attempts, len(RETRY_SECONDS) - 1)]
        with runtime.payments.transaction() as tx:
            if not tx.plain.run(
                """UPDATE outbox SET attempts = attempts + 1, next_attempt_at = now() + interval '1 minute'
                   WHERE id = %s AND attempts = %s""",
                [message.id, message.attempts],
            ):
                continue
        status, result = "pending", failing.get(message.address)
        try:
            # An address that has just failed is not waited for again in this run.
            status, result = ("pending", result) if result else ("sent", send(runtime, message))
        except Undelivered as error:
            result = failing[message.address] = str(error)
        if status == "pending" and message.attempts >= len(RETRY_SECONDS):
            status = "failed"
        # An email may hold a link that signs someone in; only a sandbox's mailbox keeps it.
        keep = status == "pending" or channel == "webhook" or runtime.deployment.sandbox
        with runtime.payments.transaction() as tx:
            tx.plain.run(
                """UPDATE outbox SET status = %s, next_attempt_at = now() + %s * interval '1 second',
                       log = log || %s::jsonb, body = CASE WHEN %s THEN body ELSE '' END
                   WHERE id = %s""",
                [status, wait, as_json([{"at": utcnow(), "result": result}]), keep, message.id],
            )


def forget_old(runtime: Runtime) -> None:
    with runtime.payments.transaction() as tx:
        tx.plain.run(
            "DELETE FROM outbox WHERE status <> 'pending' AND created_at < now() - interval '90 days'"
        )


def _post_webhook(runtime: Runtime, message: Message) -> str:
    with runtime.payments.transaction(read_only=True) as tx:
        endpoint = tx.plain.find(Endpoint, "WHERE id = %s", [message.address])
    if endpoint is None:
        return "not sent: the endpoint was removed"
    now = utcnow()
    headers = {
        "content-type": "application/json",
        "webhook-id": message.message_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(endpoint.secret).sign(message.message_id, now, message.body),
    }
    options: dict[str, Any] = {
        "timeout": _TIMEOUT_SECONDS,
        "allow_redirects": False,
        "stream": True,
    }
    try:
        with requests.post(
            endpoint.url, message.body.encode(), headers=headers, **options
        ) as reply:
            status = reply.status_code
    except (requests.RequestException, ValueError) as error:
        raise Undelivered(type(error).__name__) from None
    if not 200 <= status < 300:
        raise Undelivered(f"HTTP {status}")
    return f"HTTP {status}"


def _send_email(runtime: Runtime, message: Message) -> str:
    if runtime.deployment.sandbox:
        return "kept in the sandbox mailbox"
    return send_by_smtp(runtime.settings.smtp_url, runtime.settings.mail_from, message)


def send_by_smtp(smtp_url: str | None, sender: str | None, message: Message) -> str:
    if smtp_url is None:
        raise Undelivered("TURNLEDGER_SMTP_URL is not set")
    url = urlsplit(smtp_url)
    host, trust = url.hostname or "", ssl.create_default_context()
    try:
        mail = EmailMessage()
        mail["From"], mail["To"], mail["Subject"] = sender, message.address, message.subject
        mail["Date"], mail["Message-ID"] = formatdate(), f"<{message.message_id}@turnledger>"
        mail.set_content(message.body)
        server = (
            smtplib.SMTP_SSL(host, url.port or 465, timeout=_TIMEOUT_SECONDS, context=trust)
            if url.scheme == "smtps"
            else smtplib.SMTP(host, url.port or 587, timeout=_TIMEOUT_SECONDS)
        )
        with server:
            if url.scheme == "smtp":
                server.starttls(context=trust)
            if url.username:
                server.login(unquote(url.username), unquote(url.password or ""))
            server.send_message(mail, to_addrs=[message.address])
    except (OSError, ValueError) as error:
        raise Undelivered(f"{type(error).__name__}: {error}"[:300]) from None
    return "accepted by the mail server"
