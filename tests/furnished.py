"""A site with something on every page, and a way to plant a balance edit in it."""

import threading
from contextlib import contextmanager
from datetime import timedelta

from flask import request
from flask_wtf.csrf import generate_csrf
from werkzeug.serving import make_server

from engine.audit.reconcile import reconcile
from engine.billing import Billing
from engine.core.periods import DAY, month_of, previous_month, utcnow
from engine.invoicing import closing
from engine.invoicing import collection as invoicing
from engine.pricing import changes
from engine.tenants import tenants
from portal.accounts import keys, links
from portal.app import create_app
from portal.notifications import endpoints, fan_out
from tests.harness import event, hold, turn, unique

# With this markup, the cost of the first turn appears nowhere by chance.
MARKUP, COST = "1.3713", "0.370371"


def furnish(site, long=False):
    """A tenant with one of everything. Returns it, and a value for each variable of a route."""

    def name(text):
        return (text + "-Wolfeschlegelsteinhausenbergerdorff" * 8)[:255] if long else text

    with site.staff() as tx:
        tenant, _ = tenants.create(tx, name(unique("full")), name("Globex"), email="ap@example.com")
        changes.add_meter(tx, meter := name(unique("scan")).lower(), "0.015")
        key = keys.create(tx, name("Dashboard"), ["read"], tenant, by_customer=True)
        endpoint = endpoints.add(tx, site.runtime.vault, "http://127.0.0.1:9/" + name("hook"))
        token, _ = links.create(
            tx, "invitation", email="new@example.com", tenant=tenant.key, role="viewer"
        )
    topup = site.top_up(tenant, "900000" if long else "50", save_card=True, promotion_code="TRIAL5")
    site.stripe_account.api.refunds.create({"payment_intent": topup.payment_intent, "amount": 900})
    site.start_topup(tenant, "7")
    last = previous_month(month_of((utcnow() - DAY).date()))
    long_ago = utcnow() - 100 * DAY
    labels = {"user": name("ann"), "tags": [name("chat"), "beta"]}
    [billed, *_] = site.billing.debit(
        [
            turn(tenant, "0.123457", name("first"), model="model", **labels),
            turn(tenant, model="model", tokens=None, prompt_bytes=9000),
            event(tenant, 4, event_type=meter, **labels),
            turn(tenant, event_id=name("refused"), model=name("unpriced")),
        ]
    )
    site.billing.hold(hold(tenant, event_id=name("live")))
    Billing(site.runtime.ingest, lambda: utcnow() - timedelta(hours=1)).hold(hold(tenant))
    site.api.post(
        f"/v1/tenants/{tenant.id}/budgets", {"amount": "20", "period": "day", "user": name("ann")}
    )
    with site.staff() as tx:
        tenants.set_postpaid(tx, tenant, True)
    for month, event_id in [(previous_month(last), "on-time"), (last, "straggler")]:
        site.billing.debit([event(tenant, 101, event_id, event_type=meter, occurred_at=long_ago)])
        invoice = closing.close(site.runtime.payments, tenant, month, utcnow())[-1]
    with site.staff() as tx:
        tenants.set_postpaid(tx, tenant, False)
    reason = "--reason", name("Counted twice"), "--from", "2025-01-01", "--to", "2099-01-01"
    chosen = "--tenant", tenant.id, "--event-id", name("first"), "--reduce", "10", "--apply"
    assert site.cli("correct", "--name", unique("twice"), *reason, *chosen).returncode == 0
    [(correction_id,)] = site.sql("SELECT id FROM corrections WHERE tenant = %s", [tenant.key])
    invoicing.send_due(site.stripe_account)
    site.roll_up()
    fan_out.queue_alerts(site.runtime)
    reconcile(site.stripe_account, utcnow())
    [(user_id,)] = site.sql("SELECT id FROM users WHERE email = %s", [site.user("viewer", tenant)])
    return tenant, {
        "tenant": tenant.id,
        "id": topup.id,
        "topup_id": topup.id,
        "usage_id": billed.receipt.usage_id,
        "entry_id": billed.receipt.ledger_entry_id,
        "invoice_id": invoice.id,
        "correction_id": correction_id,
        "period": f"{last:%Y-%m}",
        "key_id": keys.id_of(key),
        "endpoint_id": endpoint.id,
        "user_id": user_id,
        "number": site.sql("SELECT max(id) FROM outbox")[0][0],
        "token": token,
        "report": "model",
        "table": "prices",
        "price_id": 1,
        "filename": "app.css",
    }


def money(site):
    """Everything that a balance edit would have to change."""
    return site.sql(
        "SELECT tenant, balance, accrued, last_seq FROM wallets WHERE last_id > 0 ORDER BY 1"
    )


@contextmanager
def with_planted_edit(site, tenant):
    """The portal, plus an innocently named form that sets a balance. Yields the app and its URL."""
    app = create_app(site.runtime)

    @app.post("/staff/goodwill")
    def goodwill():
        site.tamper("UPDATE wallets SET balance = balance + 1 WHERE tenant = %s", [tenant.key])
        return "done"

    @app.after_request
    def show(response):
        if request.path == "/staff/holds":
            token = f'<input type="hidden" name="csrf_token" value="{generate_csrf()}">'
            form = f'<form method="post" action="/staff/goodwill">{token}<button>Say sorry</button></form>'
            response.set_data(response.get_data(as_text=True).replace("</main>", f"{form}</main>"))
        return response

    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    [(before,)] = site.sql("SELECT balance FROM wallets WHERE tenant = %s", [tenant.key])
    try:
        yield app, f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        site.tamper("UPDATE wallets SET balance = %s WHERE tenant = %s", [before, tenant.key])
