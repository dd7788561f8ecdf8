"""Handing one email to the mail server."""

import smtplib
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.message import EmailMessage
from email.policy import SMTP
from email.utils import formatdate
from urllib.parse import unquote, urlsplit

from portal.notifications.models import Message
from portal.notifications.outbox import Rejected, Undelivered

_TIMEOUT_SECONDS = 10
# Seven-bit text passes through every server, with nothing to declare.
_POLICY = SMTP.clone(cte_type="7bit")


@contextmanager
def connected(smtp_url: str | None) -> Iterator[smtplib.SMTP]:
    """A session that is encrypted and signed in as the URL says."""
    if smtp_url is None:
        raise Undelivered("TURNLEDGER_SMTP_URL is not set")
    url = urlsplit(smtp_url)
    host, trust = url.hostname or "", ssl.create_default_context()
    try:
        server = (
            smtplib.SMTP_SSL(host, url.port or 465, timeout=_TIMEOUT_SECONDS, context=trust)
            if url.scheme == "smtps"
            else smtplib.SMTP(host, url.port or 587, timeout=_TIMEOUT_SECONDS)
        )
        try:
            if url.scheme == "smtp":
                server.starttls(context=trust)
            if url.username:
                server.login(unquote(url.username), unquote(url.password or ""))
            yield server
            # The server has the mail by now. Failing here would send it twice.
            with suppress(OSError):
                server.quit()
        finally:
            server.close()
    except smtplib.SMTPRecipientsRefused as error:
        [(code, said)] = error.recipients.values()
        reason = f"the mail server refused the address: {code} {said.decode(errors='replace')}"
        raise (Rejected if code >= 500 else Undelivered)(reason[:300]) from None
    except (OSError, ValueError) as error:
        raise Undelivered(f"{type(error).__name__}: {error}"[:300]) from None


def send(smtp_url: str | None, sender: str | None, message: Message, body: str) -> str:
    with connected(smtp_url) as server:
        mail = EmailMessage(_POLICY)
        mail["From"], mail["To"], mail["Subject"] = sender, message.address, message.subject
        mail["Date"], mail["Message-ID"] = formatdate(), f"<{message.message_id}@turnledger>"
        mail.set_content(body)
        server.send_message(mail, to_addrs=[message.address])
    return "accepted by the mail server"
