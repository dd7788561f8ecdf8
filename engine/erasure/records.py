"""Erasing names from what is kept beside the usage rows."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from sqlalchemy import delete, update

from engine.core.database import Tx
from engine.core.models.corrections import Correction
from engine.core.models.deployment import SetAside
from engine.core.models.guard import Budget, Hold, Refusal, UnpaidTurn
from engine.core.models.invoices import Collection
from engine.core.models.payments import AutoTopup, StripeCustomer, Topup
from engine.core.models.tenants import Alert
from engine.erasure.erasure import Erasure
from engine.metering.budgets import EACH_USER, WHOLE_TENANT
from engine.tenants import alerts

_NAMED_IN_A_REFUSAL = re.compile(
    r"end user (.+?)(?:, with .{1,40} held for calls under way| is used up)?$"
)
_TAG_IN_TERMS = re.compile(r"(?<=; tag ).+?(?=; events |\)?$)")


def erase_guard(erasure: Erasure) -> None:
    """Holds, unpaid turns, budgets and refusals. This comes before the usage rows, because an
    unpaid turn can become one at any moment."""
    key, user, rewrite = erasure.tenant.key, erasure.user, erasure.rewrite

    def rename_hold(_: Tx, hold: Hold) -> None:
        hold.end_user = hold.end_user and erasure.pseudonym(hold.end_user)

    def rename_budget(tx: Tx, budget: Budget) -> None:
        if (new := erasure.pseudonym(budget.end_user)) != budget.end_user:
            if tx.get(Budget, (key, budget.set_by, budget.period, new)):
                tx.delete(budget)
            else:
                budget.end_user = new

    def reword(_: Tx, refusal: Refusal) -> None:
        named = [user] if user else _NAMED_IN_A_REFUSAL.findall(refusal.detail)
        refusal.detail = erasure.without(refusal.detail, *named)

    held = Hold.end_user == user if user else Hold.end_user.is_not(None)
    rewrite(Hold, (Hold.tenant_key == key) & held, rename_hold, debits_use_it=True)
    rewrite(UnpaidTurn, UnpaidTurn.tenant_key == key, partial(_unpaid, erasure), debits_use_it=True)
    named = Budget.end_user == user if user else Budget.end_user.not_in((WHOLE_TENANT, EACH_USER))
    rewrite(Budget, (Budget.tenant_key == key) & named, rename_budget)
    over_budget = (Refusal.tenant_key == key) & (Refusal.code == "budget_exceeded")
    rewrite(Refusal, over_budget, reword, debits_use_it=True)


def _unpaid(erasure: Erasure, tx: Tx, turn: UnpaidTurn) -> None:
    """This goes by the JSON's keys, so it also serves a turn that can no longer be collected."""
    with suppress(ValueError):
        stored = json.loads(turn.report)
        for part in (each for each in stored.values() if isinstance(each, dict)):
            name = "end_user" if "end_user" in part else "user"
            if erasure.covers(user := part.get(name)):
                part |= {name: erasure.pseudonym(user)} if user else {}
                if part.get("tags"):
                    part["tags"] = [erasure.tag(tx, tag) for tag in part["tags"]]
        turn.report = json.dumps(stored)


def terms_without_tags(erasure: Erasure, tx: Tx, terms: str) -> str:
    return _TAG_IN_TERMS.sub(lambda found: erasure.tag(tx, found[0]), terms)


def alert_without(
    erasure: Erasure, data: dict[str, object], message: str, names: Sequence[str]
) -> tuple[dict[str, object], str]:
    """An alert's data and message, less its end user and these names."""
    if isinstance(user := data.get("user"), str) and erasure.covers(user):
        data, names = data | {"user": erasure.pseudonym(user)}, [user, *names]
    return data, erasure.without(message, *names)


def erase_alerts(erasure: Erasure, names: Sequence[str]) -> None:
    """This comes after the usage rows, from which the worker raises alerts."""
    key = erasure.tenant.key

    def reword(tx: Tx, alert: Alert) -> None:
        user = alert.data.get("user")
        data, message = alert_without(erasure, alert.data, alert.message, names)
        crossing = erasure.without(alert.crossing, *names)
        if user and data["user"] != user:
            crossing = crossing.removesuffix(user) + str(data["user"])
        twin = tx.get(Alert, (alert.tenant_key, alert.kind, crossing))
        if twin not in (None, alert):
            tx.delete(alert)
        else:
            alert.crossing, alert.data, alert.message = crossing, data, message

    def drop_tag(tx: Tx, correction: Correction) -> None:
        correction.terms = terms_without_tags(erasure, tx, correction.terms)

    # What Stripe refused is filed under no tenant, and may quote an address.
    erasure.rewrite(Alert, Alert.tenant_key.in_((key, alerts.NO_TENANT)), reword)
    erasure.rewrite(Correction, Correction.tenant_key == key, drop_tag)
    with erasure.batch() as tx:
        # An error's words may quote a row. An item that still fails is set aside afresh.
        tx.execute(delete(SetAside).where(SetAside.tenant_key == key))


def erase_payment_details(erasure: Erasure, names: Sequence[str]) -> None:
    """The saved card goes too, since nobody is left who could stop it being charged."""
    key = erasure.tenant.key

    def reword(_: Tx, row: Topup | Collection) -> None:
        row.problem = row.problem and erasure.without(row.problem, *names)
        if isinstance(row, Topup):
            row.return_url = None

    with erasure.batch() as tx:
        tx.execute(delete(AutoTopup).where(AutoTopup.tenant_key == key))
        theirs = update(StripeCustomer).where(StripeCustomer.tenant_key == key)
        tx.execute(theirs.values(payment_method=None, card_label=None))
    erasure.rewrite(Topup, Topup.tenant_key == key, reword)
    erasure.rewrite(Collection, Collection.tenant_key == key, reword)
