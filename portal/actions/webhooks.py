"""The operator's webhook endpoints, and sending to them by hand."""

from engine.core.periods import utcnow
from engine.core.plain_sql import as_json
from portal.actions.actor import Actor
from portal.notifications import endpoints, outbox
from portal.notifications.models import Endpoint

TEST_EVENT = "webhook.test"


def add(actor: Actor, url: str) -> Endpoint:
    with actor.within(None) as tx:
        endpoint = endpoints.add(tx, actor.runtime.vault, url)
        actor.record(tx, "webhook endpoint added", detail=endpoints.label(endpoint))
    return endpoint


def remove(actor: Actor, endpoint_id: str) -> None:
    with actor.within(None) as tx:
        endpoint = endpoints.get(tx, endpoint_id)
        outbox.cancel_all(tx, endpoint.id, "the endpoint was removed")
        tx.delete(endpoint)
        actor.record(tx, "webhook endpoint removed", detail=endpoints.label(endpoint))


def send_test(actor: Actor, endpoint_id: str) -> None:
    """It also turns on an endpoint that had answered 410 Gone."""
    data = {"tenant": None, "message": "This is a test."}
    body = as_json({"type": TEST_EVENT, "timestamp": utcnow(), "data": data})
    with actor.within(None) as tx:
        endpoint = endpoints.get(tx, endpoint_id)
        endpoint.gone_at = endpoint.not_before = None
        outbox.queue(tx, "webhook", endpoint.id, TEST_EVENT, body)
        actor.record(tx, "test webhook queued", detail=endpoints.label(endpoint))


def resend(actor: Actor, number: int) -> None:
    with actor.within(None) as tx:
        message = outbox.send_again(tx, number)
        # An email's subject names a tenant, which this record would keep through an erasure.
        what = message.subject if message.channel == "webhook" else "An email"
        actor.record(tx, "delivery queued again", detail=f"{what} ({message.message_id})")
