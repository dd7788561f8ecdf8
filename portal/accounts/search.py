"""Support's one search box: a tenant, an email, an event id, one of our ids, or Stripe's."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from engine.core import ids
from engine.core.database import Tx
from engine.payments import topups as topup_rows

LIMIT = 20

_ROWS = {
    ids.USAGE: ("usage_events", "Usage", "history.usage_detail", "usage_id"),
    ids.ENTRY: ("ledger_entries", "Ledger entry", "history.ledger_detail", "entry_id"),
}
_STRIPE_COLUMNS = {"pi": "payment_intent", "cs": "session", "ch": "charge", "py": "charge"}


@dataclass(frozen=True, slots=True)
class Hit:
    tenant: int
    kind: str
    label: str
    endpoint: str = "staff.tenant"
    segments: dict[str, str] = field(default_factory=dict)


def search(tx: Tx, text: str) -> list[Hit]:
    return [
        *_by_our_id(tx, text.lower()),
        *_by_stripe_id(tx, text),
        *_by_event_id(tx, text),
        *_by_name(tx, text),
    ]


def _topup(topup: topup_rows.Topup) -> Hit:
    return Hit(topup.tenant, "Top-up", topup.id, "topups.detail", {"topup_id": topup.id})


def _invoice(tenant: int, invoice_id: str) -> Hit:
    return Hit(
        tenant, "Invoice", invoice_id, "documents.invoice_detail", {"invoice_id": invoice_id}
    )


def _by_our_id(tx: Tx, text: str) -> Iterator[Hit]:
    prefix, tenant, number = ids.split(text) or ("", 0, 0)
    if prefix in _ROWS:
        table, kind, endpoint, segment = _ROWS[prefix]
        if tx.plain.value(f"SELECT 1 FROM {table} WHERE tenant = %s AND id = %s", [tenant, number]):
            yield Hit(tenant, kind, text, endpoint, {segment: text})
    elif prefix == ids.TOPUP and (topup := topup_rows.find(tx, text)):
        yield _topup(topup)
    elif prefix == ids.INVOICE:
        periods = tx.plain.column("SELECT period FROM invoices WHERE tenant = %s", [tenant])
        yield from (_invoice(tenant, text) for p in periods if ids.invoice(tenant, p) == text)


def _by_stripe_id(tx: Tx, text: str) -> Iterator[Hit]:
    prefix = text.partition("_")[0]
    if column := _STRIPE_COLUMNS.get(prefix):
        yield from map(_topup, tx.plain.select(topup_rows.Topup, f"WHERE {column} = %s", [text]))
    elif prefix == "in":
        sql = "SELECT tenant, period FROM invoice_collections WHERE stripe_id = %s"
        yield from (
            _invoice(key, ids.invoice(key, period)) for key, period in tx.plain.tuples(sql, [text])
        )
    elif prefix == "cus":
        for key in tx.plain.column(
            "SELECT tenant FROM stripe_customers WHERE stripe_id = %s", [text]
        ):
            yield Hit(key, "Stripe customer", text)


def _by_event_id(tx: Tx, text: str) -> Iterator[Hit]:
    matching = f"WHERE event_id = %s LIMIT {LIMIT}"
    for key, number in tx.plain.tuples(f"SELECT tenant, id FROM usage_events {matching}", [text]):
        usage_id = ids.public(ids.USAGE, key, number)
        yield Hit(key, "Usage", text, "history.usage_detail", {"usage_id": usage_id})
    for table, kind in [
        ("holds", "Hold"),
        ("unpaid_turns", "Unpaid turn"),
        ("refusals", "Refusal"),
    ]:
        for key in tx.plain.column(f"SELECT DISTINCT tenant FROM {table} {matching}", [text]):
            yield Hit(key, kind, text, segments={"event_id": text})


def _by_name(tx: Tx, text: str) -> Iterator[Hit]:
    if "@" in text:
        for key, role in tx.plain.tuples(
            "SELECT tenant, role FROM memberships JOIN users ON id = user_id WHERE email = %s",
            [text.lower()],
        ):
            yield Hit(key, role.capitalize(), text.lower())
    # In the C locale lower() knows only ASCII, so the query's other letters are mapped by hand.
    accented = "".join(c for c in set(text.lower()) if not c.isascii() and len(c.upper()) == 1)
    for key, name in tx.plain.tuples(
        f"""SELECT tenant, name FROM tenants
            WHERE strpos(translate(lower(concat(id, ' ', name, ' ', email)), %(upper)s, %(lower)s),
                         %(text)s) > 0
            ORDER BY lower(id) <> %(text)s, id LIMIT {LIMIT}""",
        {"text": text.lower(), "upper": accented.upper(), "lower": accented},
    ):
        yield Hit(key, "Tenant", name)
