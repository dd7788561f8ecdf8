"""Events, and their signed delivery, as unreliable as the controls ask."""

import json
import random
import threading

import httpx2
import stripe

from sandbox import shapes
from sandbox.settings import controls
from sandbox.store import Object, Objects, Store, new_id, now

_RETRY_SECONDS = (5, 15, 60, 300)
# A delivery takes one of the portal's threads, which may be waiting on the stand-in in turn.
_MAX_DELIVERING = 6


def emit(objects: Objects, kind: str, about: Object) -> None:
    """Store the object, and an event about it."""
    objects.put(about)
    event = shapes.make(
        stripe.Event,
        "evt",
        type=kind,
        data={"object": public(about)},
        api_version=stripe.api_version,
        request={"id": None, "idempotency_key": None},
    )
    objects.put(event)
    delivery = {"id": new_id("dl"), "object": "delivery", "event": event["id"], "attempts": 0}
    objects.put(delivery | {"due": now() + _RETRY_SECONDS[0]})
    objects.events.append(str(delivery["id"]))


def public(item: Object) -> Object:
    """Without the stand-in's private notes."""
    return {name: value for name, value in item.items() if not name.startswith("_")}


class Courier:
    def __init__(self, store: Store, endpoint: str | None, secret: str) -> None:
        self._store, self.endpoint, self._secret = store, endpoint, secret
        self._slots = threading.Semaphore(_MAX_DELIVERING)
        # A new connection each time, since `serve` may have restarted.
        self._client = httpx2.Client(trust_env=False, timeout=20, headers={"Connection": "close"})
        self._random: dict[int, random.Random] = {}

    def deliver_soon(self, delivery_ids: list[str]) -> None:
        """At once if there is room, else with the next retries."""
        if delivery_ids and self._slots.acquire(blocking=False):
            try:
                self.deliver(delivery_ids)
            finally:
                self._slots.release()

    def deliver(self, delivery_ids: list[str] | None = None, *, flush: bool = False) -> None:
        """These deliveries, or those that are due; `flush` sends all, also while held."""
        if self.endpoint is None:
            return
        with self._store.open() as objects:
            rules = controls(objects)
            if rules["hold"] and not flush:
                return
            if delivery_ids is None:
                due = [d for d in objects.list("delivery")[::-1] if flush or d["due"] <= now()]
            else:
                due = [d for each in delivery_ids if (d := objects.find("delivery", each))]
            posts = [(delivery, objects.get("event", delivery["event"])) for delivery in due]

        chance = self._random.setdefault(rules["seed"], random.Random(rules["seed"]))
        posts += [
            (delivery, event | {"id": chance.choice([event["id"], new_id("evt")])})
            for delivery, event in list(posts)
            if chance.random() < rules["duplicate"]
        ]
        if rules["shuffle"]:
            chance.shuffle(posts)
        for delivery, event in posts:
            done = chance.random() < rules["drop"] or self._post(self.endpoint, event)
            with self._store.open() as objects:
                attempts = delivery["attempts"] + 1
                if done or attempts >= len(_RETRY_SECONDS):
                    objects.delete("delivery", delivery["id"])
                else:
                    objects.put(
                        delivery | {"attempts": attempts, "due": now() + _RETRY_SECONDS[attempts]}
                    )

    def _post(self, endpoint: str, event: Object) -> bool:
        body = json.dumps(event)
        headers = {
            "Content-Type": "application/json",
            "Stripe-Signature": stripe.WebhookSignature.generate_signature_header(
                body, self._secret
            ),
        }
        try:
            reply = self._client.post(endpoint, content=body, headers=headers)
        except httpx2.HTTPError:
            return False
        return 200 <= reply.status_code < 300
