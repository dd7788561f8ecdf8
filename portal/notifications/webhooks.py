"""Posting one message to an endpoint, as a Standard Webhook."""

import asyncio
import ssl
from contextlib import suppress
from datetime import timedelta
from email.utils import parsedate_to_datetime
from functools import cache
from http import HTTPStatus

import httpx2
from standardwebhooks import Webhook

from engine.core.periods import utcnow
from portal.notifications.models import Endpoint, Message
from portal.notifications.outbox import Rejected, Undelivered

DEADLINE_SECONDS = 10
_LONGEST_WAIT = timedelta(days=1)


@cache
def _trust() -> ssl.SSLContext:
    """Loading the certificates takes longer than most deliveries."""
    return ssl.create_default_context()


def post(endpoint: Endpoint, secret: str, message: Message) -> str:
    """`Rejected` means that the endpoint answered 410 Gone, and wants no more."""
    now = utcnow()
    headers = {
        "content-type": "application/json",
        "webhook-id": message.message_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(secret).sign(message.message_id, now, message.body),
    }
    try:
        reply = asyncio.run(_post(endpoint.url, headers, message.body))
    except TimeoutError:
        raise Undelivered(f"no answer within {DEADLINE_SECONDS} seconds") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
        # The error's own words may quote the address, which can hold a secret.
        raise Undelivered(type(error).__name__) from None
    result = f"HTTP {reply.status_code}"
    if reply.status_code == HTTPStatus.GONE:
        raise Rejected(result)
    if not reply.is_success:
        raise Undelivered(result, _wait(reply.headers.get("retry-after", "")))
    return result


async def _post(url: str, headers: dict[str, str], body: str) -> httpx2.Response:
    """One deadline covers the whole request, which a socket's timeout would not."""
    async with (
        asyncio.timeout(DEADLINE_SECONDS),
        httpx2.AsyncClient(verify=_trust(), timeout=None) as client,
        client.stream("POST", url, headers=headers, content=body) as reply,
    ):
        return reply


def _wait(retry_after: str) -> timedelta | None:
    """The header holds a number of seconds, or a date."""
    with suppress(ValueError, TypeError, OverflowError):
        if retry_after.strip().isdecimal():
            return min(timedelta(seconds=int(retry_after)), _LONGEST_WAIT)
        return min(parsedate_to_datetime(retry_after) - utcnow(), _LONGEST_WAIT)
    return None
