"""Turning each new alert into its emails and webhooks."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

from sqlalchemy import select

from engine.core import set_aside
from engine.core.database import Tx
from engine.core.models.tenants import Alert, Tenant
from engine.core.plain_sql import as_json
from engine.tenants import alerts, tenants
from portal.accounts import users
from portal.notifications import endpoints, outbox
from portal.notifications.outbox import Draft
from portal.runtime import Runtime

JOB = "alerts"
_PER_TENANT = 1000


def queue_alerts(runtime: Runtime) -> bool:
    """Take a bounded share of each tenant's alerts. True if more are left."""
    with runtime.portal.transaction(staff=True, read_only=True) as tx:
        keys = tx.scalars(select(Alert.tenant_key).where(~Alert.queued).distinct()).all()
        resting = set_aside.resting(tx, JOB)
    more = False
    for key in keys:
        skipped = [subject for tenant_key, subject in resting if tenant_key == key]
        with runtime.portal.transaction(staff=True) as tx:
            more |= _queue(tx, runtime.settings.base_url, key, skipped) == _PER_TENANT
    return more


def _queue(tx: Tx, base_url: str, tenant_key: int, skipped: list[str]) -> int:
    found = tx.scalars(
        select(Alert)
        .where(Alert.tenant_key == tenant_key, ~Alert.queued)
        .where((Alert.kind + " " + Alert.crossing).not_in(skipped))
        .order_by(Alert.raised_at)
        .limit(_PER_TENANT)
        .with_for_update()
    ).all()
    tenant = tenants.by_keys(tx, [tenant_key]).get(tenant_key)
    audience = _Audience(
        base_url,
        tenant,
        [endpoint.id for endpoint in endpoints.listed(tx) if not endpoint.gone_at],
        _addresses(tx, tenant) if tenant else [],
        [user.email for user, role in users.people(tx, None) if role == "operator"],
    )
    drafts: dict[tuple[str, str], Draft] = {}
    for alert in found:
        try:
            made = list(audience.drafts(alert))
        except Exception as error:
            set_aside.note(tx, JOB, tenant_key, _subject(alert), error)
        else:
            drafts |= {(draft.message_id, draft.address): draft for draft in made}
            alert.queued = True
    outbox.queue_all(tx, drafts.values())
    set_aside.clear(tx, JOB, tenant_key, [_subject(alert) for alert in found if alert.queued])
    return len(found)


def _subject(alert: Alert) -> str:
    return f"{alert.kind} {alert.crossing}"


def _addresses(tx: Tx, tenant: Tenant) -> list[str]:
    if tenant.email:
        return [tenant.email]
    return [user.email for user, role in users.people(tx, tenant.key) if role == "owner"]


def _message_id(*parts: object) -> str:
    return f"msg_{hashlib.sha256(as_json(parts).encode()).hexdigest()[:24]}"


@dataclass(frozen=True, slots=True)
class _Audience:
    """Who hears of one tenant's alerts. `tenant` is None for those about the whole deployment."""

    base_url: str
    tenant: Tenant | None
    endpoints: list[str]
    customers: list[str]
    operators: list[str]

    def drafts(self, alert: Alert) -> Iterator[Draft]:
        if (kind := alerts.KINDS.get(alert.kind)) is None:
            raise ValueError(f"this version does not know the kind {alert.kind}")
        key = self.tenant.key if self.tenant else None
        data = alert.data | {"tenant": self.tenant and self.tenant.id, "message": alert.message}
        payload = as_json({"type": alert.kind, "timestamp": alert.raised_at, "data": data})
        own_id = _message_id(alert.tenant_key, alert.kind, alert.crossing)
        for endpoint in self.endpoints:
            yield Draft(own_id, key, "webhook", endpoint, alert.kind, payload)

        # Alerts with the same digest share an id, so each address gets one email for them all.
        email_id = _message_id(alert.tenant_key, alert.kind, alert.digest or alert.crossing)
        subject = kind.subject + (f": {self.tenant.name}" if self.tenant else "")
        body = f"{alert.digest or alert.message}\n\n{self.base_url}{self._page(alert, kind)}\n"
        for address in self.operators if kind.for_staff else self.customers:
            yield Draft(email_id, key, "email", address, subject, body)

    def _page(self, alert: Alert, kind: alerts.Kind) -> str:
        if self.tenant is not None:
            for thing in ("topup", "invoice", "correction"):
                if its_id := alert.data.get(f"{thing}_id"):
                    return f"/t/{self.tenant.id}/{thing}s/{its_id}"
            if not kind.for_staff:
                return f"/t/{self.tenant.id}/{kind.page}"
        return f"/staff/{kind.page}"
