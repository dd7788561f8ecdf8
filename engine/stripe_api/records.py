"""Reading what Stripe holds about payments: one at a time, or everything at once for an audit."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from engine.errors import Problem
from engine.money import Nanos
from engine.stripe_api.account import StripeAccount
from engine.stripe_api.objects import Object, every, find, since

_REFUND_HAS_LEFT = {"pending", "requires_action", "succeeded"}
_DISPUTE_IS_OPEN = {
    "needs_response",
    "under_review",
    "appeal_needs_response",
    "appeal_under_review",
}
# What each kind of object is listed under.
_PARENTS = {
    "refunds": "payment_intent",
    "disputes": "payment_intent",
    "invoice_payments": "invoice",
    "credit_notes": "invoice",
}
# An audit holds every object in memory, so it keeps only the fields that are read.
_FIELDS = """id status metadata livemode currency mode payment_status payment_intent amount
    amount_received amount_subtotal amount_total total_details balance_transactions subtotal total
    total_taxes total_discount_amounts amount_due amount_paid amount_paid_off_stripe
    amount_remaining ending_balance attempt_count due_date latest_revision customer parent
    status_transitions pre_payment_credit_notes_amount post_payment_credit_notes_amount payment
    invoice post_payment_amount refunds"""


class Records:
    """Asks Stripe each time. Use it inside `account.calling()`."""

    def __init__(self, account: StripeAccount) -> None:
        self.account = account

    def session(self, session_id: str) -> Object | None:
        return find(self.account.api.checkout.sessions, session_id)

    def intent(self, intent_id: str) -> Object | None:
        return find(self.account.api.payment_intents, intent_id, expand=["latest_charge"])

    def invoice(self, invoice_id: str) -> Object | None:
        return find(self.account.api.invoices, invoice_id, expand=["amount_paid_off_stripe"])

    def under(self, parent_id: str, kind: str) -> list[Object]:
        """A payment's refunds or disputes, or an invoice's payments or credit notes."""
        return list(every(getattr(self.account.api, kind), **{_PARENTS[kind]: parent_id}))


class AllRecords(Records):
    """Lists everything made since `start` once, which takes one call for each hundred objects."""

    def __init__(self, account: StripeAccount, start: datetime) -> None:
        super().__init__(account)
        api, wanted = account.api, _FIELDS.split()

        def listed(service: object, **params: object) -> dict[str, Object]:
            items = every(service, created=since(start), **params)
            return {i["id"]: {name: i[name] for name in wanted if name in i} for i in items}

        self.sessions, self.intents = listed(api.checkout.sessions), listed(api.payment_intents)
        self.invoices = listed(api.invoices, expand=["data.amount_paid_off_stripe"])
        self._children: dict[tuple[str, str], list[Object]] = defaultdict(list)
        for kind, parent in _PARENTS.items():
            for item in listed(getattr(api, kind)).values():
                self._children[item[parent], kind].append(item)

    def session(self, session_id: str) -> Object | None:
        return self.sessions.get(session_id)

    def intent(self, intent_id: str) -> Object | None:
        return self.intents.get(intent_id)

    def invoice(self, invoice_id: str) -> Object | None:
        # A plan's invoice can be older than the deployment that credits it.
        return self.invoices.get(invoice_id) or super().invoice(invoice_id)

    def under(self, parent_id: str, kind: str) -> list[Object]:
        return self._children.get((parent_id, kind), [])


@dataclass(frozen=True, slots=True)
class Reversals:
    """The money that has left the operator again. A disputed amount returns if the dispute is won."""

    refunded: Nanos = 0
    disputed: Nanos = 0
    dispute_open: bool = False


def reversals(records: Records, intent_ids: Iterable[str]) -> Reversals:
    refunds: list[Object] = []
    disputes: list[Object] = []
    for intent_id in intent_ids:
        refunds += records.under(intent_id, "refunds")
        disputes += records.under(intent_id, "disputes")
    minor = records.account.currency.minor
    return Reversals(
        sum(r["amount"] for r in refunds if r["status"] in _REFUND_HAS_LEFT) * minor,
        sum(d["amount"] for d in disputes if _withdrawn(d)) * minor,
        any(d["status"] in _DISPUTE_IS_OPEN for d in disputes),
    )


def _withdrawn(dispute: Object) -> bool:
    if dispute["status"] == "prevented":
        return bool(sum(each["amount"] for each in dispute["balance_transactions"]) < 0)
    return dispute["status"] in {*_DISPUTE_IS_OPEN, "lost"}


def payment_behind(account: StripeAccount, text: str) -> str:
    """For a refund's or a dispute's id, the payment that we know it by. Other text is returned."""
    if re.fullmatch(r"(re|pyr|dp|du)_\w+", text, re.ASCII):
        service = account.api.disputes if text[0] == "d" else account.api.refunds
        with suppress(Problem), account.calling():
            return str((find(service, text) or {}).get("payment_intent") or text)
    return text
