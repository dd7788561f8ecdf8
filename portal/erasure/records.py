"""Erasing names from the audit log, the outbox and a sandbox's stand-in for Stripe."""

import json
from collections.abc import Sequence
from typing import Any
from urllib.parse import parse_qsl, urlencode

from sqlalchemy import or_

from engine.core.database import Tx
from engine.core.plain_sql import as_json
from engine.erasure.erasure import ROWS_AT_A_TIME, Erasure
from engine.erasure.records import alert_without, terms_without_tags
from engine.stripe_api import customers
from portal.accounts.models import AuditRecord
from portal.notifications.models import Message

ERASED = "(erased)"
# Their details hold only amounts, roles and ids. When a tenant is erased, all other details go.
_NAME_NOBODY = {
    *("signed in", "invitation accepted", "portal link made", "auto top-up set", "top-up started"),
    *("balance opened", "charges corrected", "Stripe customer set", "erased"),
}
_IDENTITY_AT_STRIPE = {"name", "email", "address", "customer_name", "customer_email"}
_IDENTITY_AT_STRIPE |= {"customer_address", "customer_details", "receipt_email", "billing_details"}


def erase_audit_log(erasure: Erasure, emails: Sequence[str]) -> None:
    """Who did what, and when, stays. Staff keep their names."""
    user = erasure.user

    def reword(tx: Tx, record: AuditRecord) -> None:
        if record.action == "charges corrected":
            record.detail = terms_without_tags(erasure, tx, record.detail)
        elif user is None:
            kept = record.action in _NAME_NOBODY or not record.detail
            record.detail = record.detail if kept else ERASED
        elif record.action == "tenant viewed":
            record.detail = _address_without(erasure, tx, record.detail, user)
        else:
            record.detail = erasure.without(record.detail, user)
        if user is None and record.actor in (*emails, "portal link"):
            record.actor, record.address = erasure.without(record.actor, *emails), None

    erasure.rewrite(AuditRecord, AuditRecord.tenant_key == erasure.tenant.key, reword)


def _address_without(erasure: Erasure, tx: Tx, address: str, user: str) -> str:
    """Staff may have filtered a page by the end user, or by one of their tags."""
    path, _, query = address.partition("?")
    old = parse_qsl(query, keep_blank_values=True)
    new = [
        (name, erasure.tag(tx, value) if name == "tag" and value else erasure.without(value, user))
        for name, value in old
    ]
    return address if new == old else f"{path}?{urlencode(new)}"


def erase_outbox(erasure: Erasure, names: Sequence[str]) -> None:
    """This comes after the alerts, which are what messages are made from."""
    tenant, user = erasure.tenant, erasure.user

    def reword(tx: Tx, message: Message) -> None:
        if message.channel == "webhook":
            event = json.loads(message.body)
            if event["data"].get("tenant") in (tenant.id, None):
                data, words = alert_without(erasure, event["data"], event["data"]["message"], names)
                if (data := data | {"message": words}) != event["data"]:
                    message.body = as_json(event | {"data": data})
        elif message.tenant_key or _is_about(message, tenant.id, tenant.name, names):
            if user is None:
                tx.delete(message)
            elif not message.confidential:
                message.body = erasure.without(message.body, user)

    # Version 0.1.0 filed no message under its tenant.
    erasure.rewrite(
        Message, or_(Message.tenant_key == tenant.key, Message.tenant_key.is_(None)), reword
    )


def _is_about(email: Message, tenant_id: str, tenant_name: str, names: Sequence[str]) -> bool:
    in_subject = email.subject.endswith(f": {tenant_name}") or email.subject.startswith(
        f"Join {tenant_name} on "
    )
    quoted = (f"/t/{tenant_id}/", *(name for name in names if "@" in name))
    return in_subject or any(each in email.body for each in quoted)


def erase_stand_in(erasure: Erasure) -> None:
    """A sandbox keeps "Stripe's" records in this same database."""

    def erased(value: Any, identifying: bool = False) -> Any:
        if isinstance(value, dict):
            return {
                name: erased(
                    each, name in _IDENTITY_AT_STRIPE or (identifying and name != "country")
                )
                for name, each in value.items()
            }
        if isinstance(value, list):
            return [erased(each, identifying) for each in value]
        return erasure.pseudonym(value) if identifying and isinstance(value, str) else value

    with erasure.database.transaction(read_only=True) as tx:
        customer, after = customers.id_of(tx, erasure.tenant.key), 0
    while customer:
        with erasure.batch() as tx:
            rows = tx.plain.tuples(
                """SELECT n, body FROM sandbox_objects WHERE n > %s AND strpos(body::text, %s) > 0
                   ORDER BY n LIMIT %s FOR UPDATE""",
                [after, customer, ROWS_AT_A_TIME],
            )
            for after, body in rows:
                update = "UPDATE sandbox_objects SET body = %s WHERE n = %s"
                tx.plain.run(update, [as_json(erased(body)), after])
        if not rows:
            return
