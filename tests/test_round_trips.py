"""A call's requests each cross the network to PostgreSQL three times at most."""

from psycopg.conninfo import make_conninfo

from bench.relay import Relay
from engine.billing import Billing
from engine.outcomes import Billed, Held
from tests.harness import hold, turn


def test_a_hold_its_turn_and_a_plain_turn(new_site):
    site = new_site().serve("--no-worker")
    tenant, budgeted = site.tenant("50"), site.tenant("50")
    cap = {"amount": "9", "period": "day", "user": "*"}
    site.api.post(f"/v1/tenants/{budgeted.id}/budgets", cap)
    # With a delay, all that was sent without waiting for an answer arrives before that answer.
    with Relay(site.owner_url, delay_seconds=0.1) as relay:
        billing = Billing(make_conninfo(site.urls["ingest"], **relay.address))

        def trips(send, request, outcome):
            before = relay.round_trips
            assert isinstance(send(request), outcome)
            return relay.round_trips - before

        def debit(report):
            return billing.debit([report])[0]

        for name in ("to warm the caches", "counted"):
            counts = [
                trips(billing.hold, hold(tenant, event_id=name), Held),
                trips(debit, turn(tenant, event_id=name, tags=["a"]), Billed),
                trips(debit, turn(tenant), Billed),
                trips(billing.hold, hold(budgeted, user="ann"), Held),
            ]
        billing.database.close()
    assert counts == [2, 3, 3, 3]
