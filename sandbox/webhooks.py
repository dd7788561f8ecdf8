"""Events, and their signed delivery, as unreliable as the controls ask."""

import json
import random
import threading

import requests
import stripe

from sandbox import shapes
from sandbox.store import Object, Objects, Store, new_id, now

_RETRY_SECONDS = (5, 15, 60, 300)
# A delivery calls back into the stand-in, so some of its threads must always stay free.
_MAX_DELIVERING = 6

DEFAULT_CONTROLS: Object = {
    "id": "controls",
    "object": "controls",
    "duplicate": 0.0,
    "drop": 0.0,
    "shuffle": False,
    "hold": False,
    "seed": 0,
    "failures": [],
}


def controls(objects: Objects) -> Object:
    return objects.find("controls", "controls") or dict(DEFAULT_CONTROLS)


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
            with requests.Session() as session:
                session.trust_env = False
                reply = session.post(
                    endpoint, body, headers=headers, timeout=20, allow_redirects=False
                )
        except requests.RequestException:
            return False
        return 200 <= reply.status_code < 300
