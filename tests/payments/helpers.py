"""The stand-in's test cards, and what several payment tests do."""

import html
import re

from engine.payments import topups

DECLINED, DISPUTED, INQUIRY = "4000000000000002", "4000000000000259", "4000000000001976"
NEEDS_AUTHENTICATION, BANK = "4000002760003184", "000123456789"
SECRET = "whsec_for_tests"


def refund(site, topup, cents=None):
    amount = {"amount": cents} if cents else {}
    return site.stripe_account.api.refunds.create(
        {"payment_intent": topup.payment_intent} | amount
    ).id


def fresh(site, topup):
    with site.staff() as tx:
        return topups.find(tx, topup.id)


def kinds(site, tenant):
    entries = site.api.all(f"/v1/tenants/{tenant.id}/ledger")
    return [(entry["kind"], entry["amount"]) for entry in reversed(entries)]


def told(site, tenant, kind):
    """The messages of a tenant's alerts of one kind or, without a tenant, the staff's."""
    found = "SELECT message FROM alerts WHERE tenant = %s AND kind = %s ORDER BY raised_at"
    return [message for (message,) in site.sql(found, [tenant.key if tenant else 0, kind])]


def fail(site, call, status=500, times=1, **more):
    site.control("controls", failures=[{"call": call, "status": status, "times": times} | more])


def time_passes(site):
    """Whatever is waiting to be tried again is due."""
    for table in ("topups", "invoice_collections", "stripe_reads"):
        site.sql(f"UPDATE {table} SET next_attempt_at = now() WHERE next_attempt_at IS NOT NULL")


def words(reply):
    """A page's own text, without its markup."""
    main = reply.text.partition("<main")[2].partition(">")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]+>", "", main)).split())


def ask(site, tenant, amount, key=None, **fields):
    headers = {"Idempotency-Key": key} if key else None
    body = {"amount": amount} | fields
    return site.api.post(f"/v1/tenants/{tenant.id}/topups", body, headers=headers)


def subscribe(site, customer, cents=2000, credit="25", quantity=1, **price):
    api = site.stripe_account.api
    terms = {"currency": "usd", "unit_amount": cents, "recurring": {"interval": "month"}}
    metadata = {"metadata": {"turnledger_credit": credit}} if credit else {}
    made = api.prices.create(terms | metadata | {"product_data": {"name": "Pro"}} | price)
    items = [{"price": made.id, "quantity": quantity}]
    return api.subscriptions.create({"customer": customer, "items": items})
